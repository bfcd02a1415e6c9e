"""A virtual machine's kernel, with cgroup v2."""

import asyncio
import fcntl
import os
import struct
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from space.guest.kernels.interface import CGROUPS, KILL_WAIT_S, memory_bytes, write_setting

_WORKLOAD = CGROUPS / "workload"
_AGENT_GROWTH_BYTES = 6 * 1024 * 1024
# From <linux/random.h>.
_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207


class LinuxKernel:
    writes_in_order = False

    def __init__(self, reserved_bytes: int) -> None:
        if not _WORKLOAD.exists():  # It does when the agent has been restarted.
            (CGROUPS / "cgroup.subtree_control").write_text("+cpu +memory +pids")
            _WORKLOAD.mkdir()
            room = memory_bytes("MemAvailable") - reserved_bytes - _AGENT_GROWTH_BYTES
            (_WORKLOAD / "memory.max").write_text(str(room))
            (_WORKLOAD / "cpu.weight").write_text("20")
            threads_max = int(Path("/proc/sys/kernel/threads-max").read_text())
            (_WORKLOAD / "pids.max").write_text(str(threads_max // 2))
        Path("/proc/self/oom_score_adj").write_text("-1000")

    def new_group(self) -> "_Group":
        path = Path(tempfile.mkdtemp(prefix="", dir=_WORKLOAD))
        path.chmod(0o755)
        return _Group(path)

    def expect_work(self) -> None:
        pass

    def groups(self) -> list["_Group"]:
        return [_Group(path) for path in _WORKLOAD.iterdir() if path.is_dir()]

    def is_empty(self) -> bool:
        return "populated 0" in (_WORKLOAD / "cgroup.events").read_text()

    async def freeze(self) -> None:
        (_WORKLOAD / "cgroup.freeze").write_text("1")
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
    def __init__(self, path: Path) -> None:
        self._path = path
        self._settings = ((f"{self._path}/cgroup.procs", b"0"), ("/proc/self/oom_score_adj", b"0"))
        self._oom_kills_before = _oom_kills()

    def enter(self) -> None:
        for path, value in self._settings:
            write_setting(path, value)

    def leave(self) -> None:
        write_setting(f"{CGROUPS}/cgroup.procs", b"0")

    def spawn_in(self, spawn: Callable[[], int]) -> int | None:
        return None  # In the group, the agent could be frozen, or killed for the commands' memory.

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


def _oom_kills() -> int:
    words = (_WORKLOAD / "memory.events").read_bytes().split()
    return int(words[words.index(b"oom_kill") + 1])


async def _wait_event(cgroup: Path, event: str) -> None:
    while event not in (cgroup / "cgroup.events").read_text():  # noqa: ASYNC110
        await asyncio.sleep(0.005)
