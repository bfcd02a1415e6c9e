"""A virtual machine's kernel, with cgroup v2."""

import asyncio
import fcntl
import os
import signal
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from space.guest.kernels.interface import (
    CGROUPS,
    KILL_WAIT_S,
    make_group,
    members_of,
    memory_bytes,
    signal_all,
    write_setting,
)
from space.guest.kernels.page_cache import PageCacheReclaimer

_WORKLOAD = CGROUPS / "workload"
_FREEZE_WAIT_S = 5
_OOM_SCORE = "/proc/self/oom_score_adj"
_AGENT_GROWTH_BYTES = 6 * 1024 * 1024
# The commands' share of the kernel's tasks, and the share up to which a new command still starts.
_TASKS_SHARE, _START_TASKS_SHARE = 0.5, 0.6
# From <linux/random.h>.
_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207


class LinuxKernel:
    writes_in_order = False

    agent_may_enter_groups = False  # In one, it could be frozen, or killed for the commands' memory.

    def __init__(self, tasks: asyncio.TaskGroup, reserved_bytes: int) -> None:
        self._page_cache = PageCacheReclaimer(tasks, _WORKLOAD)
        self.launcher_pids: set[int] = set()
        if not _WORKLOAD.exists():  # It does when the agent has been restarted.
            (CGROUPS / "cgroup.subtree_control").write_text("+cpu +memory +pids")
            _WORKLOAD.mkdir()
            room = memory_bytes("MemAvailable") - reserved_bytes - _AGENT_GROWTH_BYTES
            (_WORKLOAD / "memory.max").write_text(str(room))
            (_WORKLOAD / "cpu.weight").write_text("20")
            _limit_tasks(_TASKS_SHARE)
        write_setting(_OOM_SCORE, b"-1000")

    def new_group(self) -> "_Group":
        self.expect_work()
        return _Group(make_group(_WORKLOAD, 0o755), _oom_kills())

    def group(self, name: str) -> "_Group":
        return _Group(_WORKLOAD / name)

    def expect_work(self) -> None:
        self._page_cache.note_use()

    def note_restore(self) -> None:
        self._page_cache.note_restore()

    def on_low_memory(self, release: Callable[[], None]) -> None:
        pass

    def groups(self) -> list["_Group"]:
        return [_Group(path) for path in _WORKLOAD.iterdir() if path.is_dir()]

    def is_empty(self) -> bool:
        return "populated 0" in (_WORKLOAD / "cgroup.events").read_text()

    def can_save_network(self) -> bool:
        return True

    async def freeze(self) -> None:
        (_WORKLOAD / "cgroup.freeze").write_text("1")
        # A process that waits for a frozen one, such as a FUSE server, never counts as frozen. It cannot
        # leave the kernel without freezing either.
        with suppress(TimeoutError):
            async with asyncio.timeout(_FREEZE_WAIT_S):
                await _wait_event(_WORKLOAD, "frozen 1")

    def thaw(self) -> None:
        (_WORKLOAD / "cgroup.freeze").write_text("0")

    def reseed(self, entropy: bytes) -> None:
        fd = os.open("/dev/urandom", os.O_WRONLY)
        try:
            fcntl.ioctl(fd, _RNDADDENTROPY, struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy)
            # Otherwise the generator would go on from the snapshot's key for up to a minute.
            fcntl.ioctl(fd, _RNDRESEEDCRNG)
        finally:
            os.close(fd)

    def set_clock(self, now_ns: int, tolerance_ns: int = 0) -> None:
        if abs(time.time_ns() - now_ns) > tolerance_ns:
            time.clock_settime_ns(time.CLOCK_REALTIME, now_ns)


class _Group:
    def __init__(self, path: Path, oom_kills_before: int = 0) -> None:
        self.name = path.name
        self._path = path
        self._oom_kills_before = oom_kills_before

    def enter(self) -> None:
        write_setting(f"{self._path}/cgroup.procs", b"0")
        write_setting(_OOM_SCORE, b"0")

    def leave(self) -> None:
        write_setting(_OOM_SCORE, b"-1000")
        write_setting(f"{CGROUPS}/cgroup.procs", b"0")

    def spawn_in(self, spawn: Callable[[], int]) -> int:
        try:
            self.enter()
            # So the caller is root again, and out of the group, before the child's program runs.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(1))
            try:
                return spawn()
            except BlockingIOError:  # The other commands have all the tasks, and this one may free them.
                _limit_tasks(_START_TASKS_SHARE)
                try:
                    return spawn()
                finally:
                    _limit_tasks(_TASKS_SHARE)
        finally:
            self.leave()
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))

    def adopt(self, pid: int) -> None:
        write_setting(f"{self._path}/cgroup.procs", b"%d" % pid)

    def members(self) -> list[int]:
        with suppress(OSError):
            return members_of(self._path)
        return []

    def wake(self) -> None:
        self.set_paused(False)
        with suppress(FileNotFoundError):
            signal_all(members_of(self._path), signal.SIGCONT)

    async def kill(self) -> None:
        with suppress(FileNotFoundError, TimeoutError):
            (self._path / "cgroup.kill").write_text("1")
            async with asyncio.timeout(KILL_WAIT_S):
                await _wait_event(self._path, "populated 0")

    def set_paused(self, is_paused: bool) -> None:
        with suppress(FileNotFoundError):
            (self._path / "cgroup.freeze").write_text(str(int(is_paused)))

    def notify_resize(self) -> None:
        pass

    def ran_out_of_memory(self) -> bool:
        return _oom_kills() > self._oom_kills_before

    def release(self) -> None:
        with suppress(OSError):  # Busy while a background process lives on.
            self._path.rmdir()


def _limit_tasks(share: float) -> None:
    threads_max = int(Path("/proc/sys/kernel/threads-max").read_text())
    (_WORKLOAD / "pids.max").write_text(str(int(threads_max * share)))


def _oom_kills() -> int:
    words = (_WORKLOAD / "memory.events").read_bytes().split()
    return int(words[words.index(b"oom_kill") + 1])


async def _wait_event(cgroup: Path, event: str) -> None:
    while event not in (cgroup / "cgroup.events").read_text():  # noqa: ASYNC110
        await asyncio.sleep(0.005)
