"""Detects work outside any running command: a server's, or a background job's."""

import asyncio
import os
import time
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_INTERVAL_S = 10
# A server that waits for requests still wakes for its timers.
_IDLE_SHARE_OF_A_CORE = 0.02
_IDLE_TICKS = 2
# It also wakes its own threads, by writes of these sizes to a pipe or an eventfd.
_WAKE_UP_BYTES = (1, 8)
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PF_KTHREAD = 0x200000  # From <linux/sched.h>.


class Counters(NamedTuple):
    """Totals for a process and the children that it has reaped."""

    ticks: int = 0
    written_bytes: int = 0
    writes: int = 0


class WorkDetector:
    """Samples the processes' counters, but only while there are processes."""

    def __init__(self, is_empty: Callable[[], bool], *helpers: Container[int]) -> None:
        """`helpers` have the pids of the agent's own processes, whose work is the host's calls."""
        self._helpers = helpers
        self._is_empty = is_empty
        self._timer: asyncio.TimerHandle | None = None
        self._counters: dict[str, Counters] = {}
        self._sampled_at = 0.0
        self._worked_at: float | None = None

    def start_sampling(self) -> None:
        if not self._timer:
            self._sampled_at = time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(_INTERVAL_S, self._sample)

    def quiet_s(self) -> float | None:
        """Seconds since a process was last seen working, or None if none has been."""
        if self._timer:
            self._timer.cancel()
            self._sample()
        return None if self._worked_at is None else time.monotonic() - self._worked_at

    def _sample(self) -> None:
        self._timer, before = None, self._counters
        self._counters = _read_counters(has_workload := not self._is_empty(), *self._helpers)
        if has_worked(before, self._counters, time.monotonic() - self._sampled_at):
            self._worked_at = time.monotonic()
        if has_workload:
            self.start_sampling()


def has_worked(before: dict[str, Counters], after: dict[str, Counters], elapsed_s: float) -> bool:
    ticks = 0
    for pid, now in after.items():
        then = before.get(pid, Counters())
        ticks += max(now.ticks - then.ticks, 0)
        written, writes = now.written_bytes - then.written_bytes, now.writes - then.writes
        if written > 0 and all(written != writes * size for size in _WAKE_UP_BYTES):
            return True
    return ticks > _IDLE_TICKS + _IDLE_SHARE_OF_A_CORE * elapsed_s * _TICKS_PER_S


def _read_counters(has_workload: bool, *helpers: Container[int]) -> dict[str, Counters]:
    """Always includes process 1, which reaps orphans and so has the totals of a job that has ended."""
    found = {}
    for pid in os.listdir("/proc") if has_workload else ["1"]:  # noqa: PTH208
        if pid.isdecimal() and int(pid) != os.getpid() and not any(int(pid) in each for each in helpers):
            with suppress(OSError, ValueError, LookupError):  # It has ended.
                fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                if not int(fields[6]) & _PF_KTHREAD:
                    found[pid] = Counters(sum(map(int, fields[11:15])))
                    io = dict(line.split(b":") for line in Path(f"/proc/{pid}/io").read_bytes().splitlines())
                    found[pid] = Counters(found[pid].ticks, int(io[b"wchar"]), int(io[b"syscw"]))
    return found
