"""Keeps commands apart from the agent and from each other, with one cgroup each."""

import asyncio
import os
import tempfile
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_WORKLOAD = _ROOT / "workload"
_AGENT_GROWTH_BYTES = 6 * 1024 * 1024
_KILL_WAIT_S = 10


def memory_bytes(field: str) -> int:
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


class Workload:
    """Every command together."""

    def __init__(self, reserved_bytes: int) -> None:
        if not _WORKLOAD.exists():  # It does when the agent has been restarted.
            (_ROOT / "cgroup.subtree_control").write_text("+cpu +memory +pids")
            _WORKLOAD.mkdir()
            room = memory_bytes("MemAvailable") - reserved_bytes - _AGENT_GROWTH_BYTES
            (_WORKLOAD / "memory.max").write_text(str(room))
            (_WORKLOAD / "cpu.weight").write_text("20")
            threads_max = int(Path("/proc/sys/kernel/threads-max").read_text())
            (_WORKLOAD / "pids.max").write_text(str(threads_max // 2))
        Path("/proc/self/oom_score_adj").write_text("-1000")

    def new_group(self) -> "Group":
        return Group()

    async def freeze(self) -> None:
        (_WORKLOAD / "cgroup.freeze").write_text("1")
        await _wait_event(_WORKLOAD, "frozen 1")

    def thaw(self) -> None:
        (_WORKLOAD / "cgroup.freeze").write_text("0")


class Group:
    """One command and all its descendants, even those that left its session."""

    def __init__(self) -> None:
        self._path = Path(tempfile.mkdtemp(prefix="", dir=_WORKLOAD))
        self._path.chmod(0o755)
        self._settings = ((f"{self._path}/cgroup.procs", b"0"), ("/proc/self/oom_score_adj", b"0"))
        self._oom_kills_before = _oom_kills()

    def enter(self) -> None:
        """Called between fork and exec, where every page touched is a page copied."""
        for path, value in self._settings:
            os.write(os.open(path, os.O_WRONLY), value)

    async def kill(self) -> None:
        """Returns once they are gone, so that their ports and locks are free."""
        with suppress(FileNotFoundError, TimeoutError):
            (self._path / "cgroup.kill").write_text("1")
            async with asyncio.timeout(_KILL_WAIT_S):
                await _wait_event(self._path, "populated 0")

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
