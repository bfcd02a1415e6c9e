"""The timers and the processor time of other processes."""

import ctypes
import os
import signal
import time
from contextlib import suppress

from space.linux.hardware import architecture

_KCMP = {"x86_64": 312, "aarch64": 272}
_KCMP_VM = 1
_CPUCLOCK_SCHED = 2
_PASSES = 2

_libc = ctypes.CDLL(None)


def processor_ns(pid: int) -> int | None:
    """Returns the time for which all of a process's threads have run, or None if it is gone."""
    try:
        return time.clock_gettime_ns(~pid << 3 | _CPUCLOCK_SCHED)  # As clock_getcpuclockid(3) makes it.
    except OSError:
        return None


def share_memory(pid: int, other: int) -> bool:
    """Whether two processes have one address space. False if the kernel cannot tell."""
    return pid == other or _libc.syscall(_KCMP[architecture()], pid, other, _KCMP_VM, 0, 0) == 0


def set_timer_slack(pid: int, slack_ns: int, *, interrupt_above_ns: int) -> None:
    """Sets how late the timers of each thread may fire.

    A sleep that has begun keeps its slack. So a thread whose slack falls from more than `interrupt_above_ns`
    gets SIGURG, which ends the sleep in a Go program and is ignored by default.
    """
    done: set[str] = set()
    # A thread that starts meanwhile inherits its parent's slack, which may still be the old one.
    for _ in range(_PASSES):
        with suppress(OSError):  # The process has ended.
            for thread in set(os.listdir(f"/proc/{pid}/task")) - done:  # noqa: PTH208
                done.add(thread)
                with suppress(OSError):  # The thread has ended.
                    if _swap_slack(thread, slack_ns) > max(slack_ns, interrupt_above_ns):
                        _libc.tgkill(pid, int(thread), signal.SIGURG)


def _swap_slack(thread: str, slack_ns: int) -> int:
    fd = os.open(f"/proc/{thread}/timerslack_ns", os.O_RDWR)
    try:
        if (before_ns := int(os.read(fd, 32))) != slack_ns:
            os.write(fd, b"%d" % slack_ns)
        return before_ns
    finally:
        os.close(fd)
