"""Starts dockerd at the first connection to its socket, in a template that asks for that.

So a sandbox pays for Docker only once it uses it, and no base snapshot has a daemon's identity or networks.
"""

import asyncio
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from space.guest import protocol
from space.guest.accounts import find_account
from space.guest.docker import CGROUP_PARENT, data
from space.guest.docker.refusal import refuse_clients
from space.guest.kernels import old_gvisor, seccomp
from space.guest.kernels.interface import CGROUPS, GuestKernel, members_of, memory_bytes
from space.guest.process.spawn import Spawner
from space.guest.protocol import CallError

_SOCKET = Path("/run/docker.sock")
_LOG = data.DIRECTORY / "dockerd.log"
_SCRIPTS = Path("/.space/docker")
_STOP_TIMEOUT_S = 30
_LOG_TAIL_BYTES = 16 * 1024
_PASSING_FAILURES = (
    "timeout waiting for containerd",  # It waits 15 s, which a guest on a saturated host can miss.
    # Older gVisor releases do not tell a link's kind. By then dockerd has dropped its stored default network.
    "docker0 is not a bridge",
)
_MAX_RETRIES = 4


class DockerService:
    """As a container of pids, it holds those whose work is only Docker's housekeeping."""

    def __init__(self, is_gvisor: bool) -> None:
        """Must come before `GvisorKernel`, which takes capabilities that dockerd needs from this thread."""
        self._is_gvisor = is_gvisor
        self._privileged = ThreadPoolExecutor(1)
        self._privileged.submit(self._filter_calls).result()
        self._cgroup = Path(f"{CGROUPS / 'cpu' if is_gvisor else CGROUPS}{CGROUP_PARENT}")
        self._pid: int | None = None
        self._is_wanted, self._is_thawed, self._is_down = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._is_thawed.set()
        self._is_down.set()
        self._idle_pids: tuple[int, set[int]] = (0, set())

    def listen(
        self, tasks: asyncio.TaskGroup, kernel: GuestKernel, spawner: Spawner, on_start: Callable[[], None]
    ) -> None:
        self._kernel, self._spawner, self._on_start = kernel, spawner, on_start
        # gVisor keeps each command's group at the top of a hierarchy, and Linux in the workload's.
        self._group = kernel.group(Path(CGROUP_PARENT).parts[1 if self._is_gvisor else 2])
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        with suppress(OSError):  # A sandbox whose disk is full must still start.
            _SOCKET.unlink(missing_ok=True)
            self._listener.bind(str(_SOCKET))
            _SOCKET.chmod(0o660)
            with suppress(CallError):
                os.chown(_SOCKET, 0, find_account("root:docker").gid)
            self._listener.listen(1024)
            tasks.create_task(self._serve())
            data.mount()

    async def freeze(self) -> bool:
        """Returns whether the guest can be saved. gVisor cannot save Docker's networks, so dockerd ends."""
        self._is_thawed.clear()
        if not self._is_gvisor:
            return True
        if self._pid:
            if self._has_clients() or self._members(".") - self._members("daemon"):
                return False
            self._group.wake()
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGTERM)
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOP_TIMEOUT_S):
                await self._is_down.wait()
        return self._is_down.is_set()

    def thaw(self, is_sandbox: bool) -> None:
        """A machine that is only read or saved as a base must not run the containers on its disk."""
        self._is_thawed.set()
        if is_sandbox and not self._pid and data.has_restart_policies():
            self._is_wanted.set()

    def __contains__(self, pid: object) -> bool:
        """The daemon's timers, logs and health checks are no work. What it does for a client is."""
        if self._idle_pids[0] != (second := int(time.monotonic())):
            is_idle = self._pid and not self._has_clients()
            self._idle_pids = second, self._members("daemon") if is_idle else set()
        return pid in self._idle_pids[1]

    async def _serve(self) -> None:
        retries = 0
        while True:
            await self._wait_wanted()
            while not self._is_thawed.is_set():
                await self._is_thawed.wait()
            self._is_down.clear()
            try:
                failure = await self._run_daemon()
            except OSError as error:
                failure = str(error)
            is_refused = (
                failure and self._is_thawed.is_set() and select.select([self._listener], [], [], 0)[0]
            )
            await self._clean_up()
            self._is_down.set()
            if any(each in (failure or "") for each in _PASSING_FAILURES) and retries < _MAX_RETRIES:
                retries += 1
                self._is_wanted.set()
                continue
            retries = 0
            if is_refused:
                await refuse_clients(self._listener, f"Docker could not start: {failure}")

    async def _wait_wanted(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(self._listener.fileno(), self._is_wanted.set)
        await self._is_wanted.wait()
        loop.remove_reader(self._listener.fileno())

    async def _run_daemon(self) -> str | None:
        """Returns why it failed, if it did."""
        self._is_wanted.clear()
        data.mount()
        self._kernel.expect_work()
        self._pid = self._spawn("start", _LOG, (os.POSIX_SPAWN_DUP2, self._listener.fileno(), 3))
        self._on_start()
        code = os.waitstatus_to_exitcode(await self._spawner.exit_status(self._pid))
        self._pid = None
        if code <= 0:
            return "dockerd was killed, perhaps for lack of memory" if code else None
        with _LOG.open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
            return f"{error_in(log.read().decode(errors='replace'))} (see {_LOG})"

    async def _clean_up(self) -> None:
        """Nothing could reach a container that outlived its daemon."""
        await self._group.kill()
        if self._is_gvisor:
            with suppress(OSError):
                await self._spawner.exit_status(self._spawn("clean-up", Path(os.devnull)))

    def _spawn(self, script: str, output: Path, *actions: tuple[int, int, int]) -> int:
        env = {
            "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": "/root",
            "kernel": "gvisor" if self._is_gvisor else "linux",
            "cgroup_parent": CGROUP_PARENT,
            "daemon_group": str(self._cgroup / "daemon"),
            "host_address": protocol.HOST_ADDRESS,
            "guest_address": protocol.GUEST_ADDRESS,
            "agent_port": str(protocol.PORT),
        }
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND | os.O_NONBLOCK
        streams = [(os.POSIX_SPAWN_OPEN, 1, str(output), flags, 0o600), (os.POSIX_SPAWN_DUP2, 1, 2)]
        # It blocks, so that the child's exit cannot be reaped before it is expected.
        return self._privileged.submit(
            os.posix_spawn,
            "/bin/sh",
            ["sh", str(_SCRIPTS / script)],
            env,
            file_actions=[*streams, *actions],
            setsid=True,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        ).result()

    def _filter_calls(self) -> None:
        if self._is_gvisor:
            seccomp.limit_populate(memory_bytes("MemTotal"))
            seccomp.refuse_huge_descriptors()
            seccomp.deny_file_capabilities()
            if old_gvisor.cannot_read_link_attributes(data.BESIDE_ROOT):
                seccomp.hide_attributes_from_docker()

    def _members(self, group: str) -> set[int]:
        with suppress(OSError):
            return set(members_of(self._cgroup / group))
        return set()

    def _has_clients(self) -> bool:
        """The listener is listed under its path, and so is each connection that it has accepted."""
        with suppress(OSError):
            return Path("/proc/net/unix").read_bytes().count(b" %b\n" % bytes(_SOCKET)) > 1
        return True


def error_in(log: str) -> str:
    """dockerd's last words are a plain line. containerd's records can follow it."""
    lines = log.strip().split("\n")
    return next((line for line in reversed(lines) if not line.startswith("time=")), lines[-1])[:1000]
