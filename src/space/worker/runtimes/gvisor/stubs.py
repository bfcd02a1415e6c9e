"""Keeps the stub processes of older gVisor releases from preempting its kernel.

A stub is the host process that holds a guest process's memory. To map some, gVisor's kernel wakes the stub
and then sleeps. The stub does the work, and spins until it finds the kernel asleep. If it has preempted the
kernel, it spins for the rest of its time slice, and a program's start maps memory dozens of times.
"""

import os
from contextlib import suppress
from pathlib import Path

from space.linux.cgroups import Cgroup

FIXED_IN = "20250625"
"""From this release on, the kernel wakes a stub through seccomp, and nothing spins."""
NICE = 19

_PASSES = 2


def lower_priority(cgroup: Cgroup) -> None:
    """Later stubs inherit it from the first. All get the same, or a busy one would starve the others."""
    # A stub that starts meanwhile may still inherit the old priority.
    for _ in range(_PASSES):
        for pid in find(cgroup):
            with suppress(ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, pid, NICE)


def find(cgroup: Cgroup) -> list[int]:
    return [pid for pid in sorted(cgroup.pids()) if _is_stub(pid)]


def _is_stub(pid: int) -> bool:
    with suppress(FileNotFoundError, ProcessLookupError):
        return not Path(f"/proc/{pid}/cmdline").read_bytes()  # It has unmapped its arguments.
    return False
