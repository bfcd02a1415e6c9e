"""gVisor's kernel, which has a little of cgroup v1 and no OOM killer."""

import asyncio
import ctypes
import os
import resource
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from space.guest import protocol
from space.guest.kernels import gvisor_random, old_gvisor, seccomp
from space.guest.kernels.interface import (
    CGROUPS,
    KILL_WAIT_S,
    make_group,
    members_of,
    memory_bytes,
    own_members_of,
    signal_all,
    write_setting,
)

# Two hierarchies: one lists the processes of all commands, and the other those of each.
_WORKLOAD = CGROUPS / "pids/workload"
_COMMANDS = CGROUPS / "cpu"

# From <linux/prctl.h> and <linux/capability.h>.
_PR_CAPBSET_DROP, _CAP_NET_RAW, _CAP_IPC_LOCK, _CAP_SYS_ADMIN, _CAP_SYS_RESOURCE = 24, 13, 14, 21, 24

_MIN_FREE_BYTES = 4 * 1024 * 1024
_LOW_MEMORY_BYTES = 48 * 1024 * 1024
_MAX_ALLOCATION_BYTES_PER_S = 2 * 1024**3
_START_GRACE_S = 5
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class GvisorKernel:
    # A group is only a list here, and the agent that would act on it is busy while it is in one.
    agent_may_enter_groups = True

    writes_in_order = True  # See the mount options in `space.worker.storage.overlay`.

    def __init__(self, tasks: asyncio.TaskGroup) -> None:
        self.oom_kills = 0
        self.launcher_pids: set[int] = set()
        self._busy = asyncio.Event()
        self._last_start = 0.0
        self._release_memory: Callable[[], None] = lambda: None
        _WORKLOAD.mkdir(exist_ok=True)
        _shared_procs(os.getpid())  # Now, so that the agent can leave a group with no descriptor to spare.
        _limit_commands(memory_bytes("MemTotal"))
        seccomp.limit_populate(memory_bytes("MemTotal"))
        seccomp.refuse_huge_descriptors()
        if "space_has_user_namespaces" not in os.environ:
            seccomp.deny_user_namespaces()
        # gVisor's sync() reaches only open files. With a directory among them, the host commits its journal.
        for top in (Path("/"), *Path("/dev/.space").glob("volume*")):
            os.open(top, os.O_RDONLY | os.O_DIRECTORY)
        gvisor_random.mount()
        old_gvisor.link_dev_tty()
        tasks.create_task(self._guard_memory())
        if "space_has_setuid" not in os.environ:
            tasks.create_task(_serve_sudo())

    def new_group(self) -> "_Group":
        self.expect_work()
        return _Group(self, make_group(_COMMANDS, 0o700))

    def group(self, name: str) -> "_Group":
        return _Group(self, _COMMANDS / name)

    def expect_work(self) -> None:
        self._last_start = time.monotonic()
        self._busy.set()

    def note_restore(self) -> None:
        pass

    def on_low_memory(self, release: Callable[[], None]) -> None:
        self._release_memory = release

    def groups(self) -> list["_Group"]:
        return [_Group(self, path) for path in _COMMANDS.iterdir() if path.is_dir()]

    def is_empty(self) -> bool:
        return not own_members_of(_WORKLOAD)  # While there is a container, dockerd is one of them.

    def can_save_network(self) -> bool:
        """A checkpoint would lose a bridge or a tunnel, and may break the guest that it is taken of."""
        lines = Path("/proc/net/dev").read_bytes().splitlines()[2:]
        return {line.partition(b":")[0].strip() for line in lines} <= {b"lo", b"eth0"}

    # A clone's time and randomness come straight from the host, so it is its own from its first instruction.

    async def freeze(self) -> None:
        pass

    def thaw(self) -> None:
        pass

    def reseed(self, entropy: bytes) -> None:
        with suppress(OSError):  # Root can remove it.
            gvisor_random.renew_boot_id()

    def set_clock(self, now_ns: int, tolerance_ns: int = 0) -> None:
        pass

    async def _guard_memory(self) -> None:
        """Kills the largest process before the host would kill the whole sandbox."""
        while await self._busy.wait():
            spare_bytes = os.sysconf("SC_AVPHYS_PAGES") * _PAGE_BYTES - _MIN_FREE_BYTES
            with suppress(OSError):  # At the host's limit, any call can fail.
                if spare_bytes < _LOW_MEMORY_BYTES:
                    self._release_memory()
                await self._check_memory(spare_bytes)
            # The nearer the limit, the more often it looks; and not at all while nothing runs.
            await asyncio.sleep(min(max(spare_bytes / _MAX_ALLOCATION_BYTES_PER_S, 0.005), 0.25))

    async def _check_memory(self, spare_bytes: int) -> None:
        find = members_of if spare_bytes < 0 else own_members_of
        if not (members := set(find(_WORKLOAD)) - self.launcher_pids):
            if time.monotonic() > self._last_start + _START_GRACE_S:
                self._busy.clear()
        elif spare_bytes < 0:
            self.oom_kills += 1
            pages, victim = max((_resident_pages(pid), pid) for pid in members)
            signal_all([victim], signal.SIGKILL)
            await _wait_freed(victim, pages * _PAGE_BYTES // 2**20)


class _Group:
    def __init__(self, kernel: GvisorKernel, path: Path) -> None:
        self.name = path.name
        self._kernel = kernel
        self._path = path
        self._oom_kills_before = kernel.oom_kills

    def enter(self) -> None:
        write_setting(f"{self._path}/cgroup.procs", b"0")
        os.pwrite(_shared_procs(os.getpid()).workload_fd, b"0", 0)

    def leave(self) -> None:
        for fd in _shared_procs(os.getpid()).root_fds:
            os.pwrite(fd, b"0", 0)

    def spawn_in(self, spawn: Callable[[], int]) -> int:
        try:
            self.enter()
            return spawn()
        finally:
            self.leave()

    def adopt(self, pid: int) -> None:
        write_setting(f"{self._path}/cgroup.procs", b"%d" % pid)

    def members(self) -> list[int]:
        with suppress(OSError):
            return members_of(self._path)
        return []

    def wake(self) -> None:
        self.set_paused(False)

    async def kill(self) -> None:
        with suppress(FileNotFoundError, TimeoutError):
            async with asyncio.timeout(KILL_WAIT_S):
                while members := members_of(self._path):
                    # Stopped first, or a fork bomb would refill each place as it came free.
                    signal_all(members, signal.SIGSTOP)
                    signal_all(members_of(self._path), signal.SIGKILL)
                    await asyncio.sleep(0.005)

    def set_paused(self, is_paused: bool) -> None:
        with suppress(FileNotFoundError):
            for _ in range(2):  # The second pass catches any process that was being forked.
                signal_all(members_of(self._path), signal.SIGSTOP if is_paused else signal.SIGCONT)

    def notify_resize(self) -> None:
        with suppress(FileNotFoundError):  # Older releases send no signal of their own.
            signal_all(members_of(self._path), signal.SIGWINCH)

    def ran_out_of_memory(self) -> bool:
        return self._kernel.oom_kills > self._oom_kills_before

    def release(self) -> None:
        with suppress(OSError):  # Busy while a background process lives on.
            self._path.rmdir()


class _SharedProcs(NamedTuple):
    workload_fd: int
    root_fds: list[int]


@cache
def _shared_procs(pid: int) -> _SharedProcs:
    """Opens the lists that every command passes through. A fork closes the agent's, and opens its own."""
    groups = (_WORKLOAD, _WORKLOAD.parent, _COMMANDS)
    workload_fd, *root_fds = (os.open(group / "cgroup.procs", os.O_WRONLY) for group in groups)
    return _SharedProcs(workload_fd, root_fds)


def _limit_commands(memory: int) -> None:
    """Limits tasks and locked memory by rlimits, since gVisor consults pids.max for only some forks.

    The agent keeps the capabilities that lift these limits, and no command has them. Nor has one raw sockets.
    """
    tasks = protocol.max_tasks(memory // 2**20)
    resource.setrlimit(resource.RLIMIT_NPROC, (tasks, tasks))
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (memory, memory))
    for capability in (_CAP_NET_RAW, _CAP_IPC_LOCK, _CAP_SYS_ADMIN, _CAP_SYS_RESOURCE):
        if ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0):
            raise PermissionError("cannot drop a capability")


def _resident_pages(pid: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/statm").read_bytes().split()[1])
    except (OSError, IndexError):
        return 0


async def _wait_freed(pid: int, size_mib: int) -> None:
    """gVisor hands a dead process's memory back a little later, and no second one should die meanwhile."""
    while pid in members_of(_WORKLOAD):  # noqa: ASYNC110 - It first ends the system call that it is in.
        await asyncio.sleep(0.005)
    # Half a second, and 5 ms more for each MiB. Free memory stays at 0 until the whole overrun is gone.
    for look in range(1, 100 + size_mib):
        await asyncio.sleep(0.005)
        if os.sysconf("SC_AVPHYS_PAGES") * _PAGE_BYTES > _MIN_FREE_BYTES:
            return
        if look % 100 == 0 and sum(map(_resident_pages, members_of(_WORKLOAD))) > os.sysconf("SC_PHYS_PAGES"):
            return  # Those that are left do not fit either.


async def _serve_sudo() -> None:
    """Hands each call of the stand-in to a process of its own; see `space.guest.sudo`."""
    path = Path(protocol.SUDO_SOCKET)
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as listener:
        listener.bind(str(path))
        path.chmod(0o666)
        listener.listen(128)
        while True:
            with suppress(OSError), (await asyncio.get_running_loop().sock_accept(listener))[0] as caller:
                _spawn_sudo(caller)
            await asyncio.sleep(0.01)


def _spawn_sudo(caller: socket.socket) -> None:
    actions = [(os.POSIX_SPAWN_DUP2, caller.fileno(), 0)]
    os.posix_spawn("/.space/bin/sudo", ["sudo"], {"SPACE_SUDO_SERVE": "1"}, file_actions=actions)
