"""Samples CPU, memory and disk use. Sampling has a cost, so it starts at the first request."""

import asyncio
import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from space.guest.protocol import MAX_SAMPLES, Message

_INTERVAL_S = 5


class UsageSampler:
    def __init__(self) -> None:
        self._samples: deque[Message] = deque(maxlen=MAX_SAMPLES)
        self._last: tuple[float, float] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def samples(self) -> list[Message]:
        if not self._timer:
            self._sample()
        return list(self._samples)

    def reset(self) -> None:
        """Drops the samples that a new sandbox has inherited from its snapshot."""
        if self._timer:
            self._timer.cancel()
        self._samples.clear()
        self._last = self._timer = None

    def _sample(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_INTERVAL_S, self._sample)
        now, used_s = time.monotonic(), _cpu_s()
        then, used_then_s = self._last or (now - 1, used_s)
        self._last = now, used_s
        lines = map(str.split, Path("/proc/meminfo").read_text().splitlines())
        memory, disk = {words[0]: int(words[1]) * 1024 for words in lines}, os.statvfs("/")
        self._samples.append(
            {
                "type": "sample",
                "at": time.time(),
                "busy_cpus": max(used_s - used_then_s, 0) / (now - then),
                "memory_bytes": memory["MemTotal:"],
                "used_memory_bytes": max(memory["MemTotal:"] - memory["MemAvailable:"], 0),
                "cache_bytes": memory["Cached:"],
                "used_disk_bytes": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
            }
        )


def _cpu_s() -> float:
    """CPU time of all processes and their reaped children. gVisor's /proc/stat holds only zeros."""
    ticks = 0
    for entry in Path("/proc").iterdir():
        if entry.name.isdecimal():
            with suppress(OSError, ValueError):
                ticks += sum(map(int, (entry / "stat").read_bytes().rpartition(b")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")
