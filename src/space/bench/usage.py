"""Measures the memory and processor time of processes."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from space.host import services
from space.installation import Installation
from space.linux import threads
from space.linux.processes import parent_of
from space.worker.node import reservations


def pids_of(installation: Installation) -> set[int]:
    """Returns the processes of every service and every machine."""
    pids = [int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdecimal()]
    parents = {pid: parent_of(pid) for pid in pids}
    top, worker = (services.running(installation, name) for name in ("supervisor", "worker"))
    assert top
    assert worker
    found = {top.pid}
    while more := {pid for pid in pids if parents[pid] in found - {worker.pid}} - found:
        found |= more
    return found.union(*(group.pids() for group in reservations.reserve(installation).cgroup.children()))


def memory_mib(pids: Iterable[int]) -> float:
    """Returns the proportional set size, so pages that the processes share count once."""
    total_kib = 0
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
            total_kib += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return total_kib / 1024


async def percent_of_a_core(installation: Installation, seconds: float) -> float:
    """Returns what the services and the machines use over the next `seconds`."""
    pids = pids_of(installation)
    started_ns, before = time.monotonic_ns(), {pid: threads.processor_ns(pid) or 0 for pid in pids}
    await asyncio.sleep(seconds)
    elapsed_ns = time.monotonic_ns() - started_ns
    return 100 * sum((threads.processor_ns(pid) or ns) - ns for pid, ns in before.items()) / elapsed_ns
