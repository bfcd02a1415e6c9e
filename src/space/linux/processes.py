"""Processes that are remembered across restarts, and never confused with a later one of the same pid."""

import os
import select
import signal
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class ProcessId:
    pid: int
    start_ticks: int
    boot_id: str

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(pid, int(_stat(pid)[19]), boot_id())

    def open(self) -> int | None:
        """Returns a pidfd, which becomes readable when the process ends, or None if it is gone."""
        try:
            pidfd = os.pidfd_open(self.pid)
        except OSError:
            return None
        with suppress(FileNotFoundError, ProcessLookupError):
            if self.of(self.pid) == self:
                return pidfd
        os.close(pidfd)
        return None

    def is_alive(self) -> bool:
        if (pidfd := self.open()) is None:
            return False
        try:
            return not _wait_ended(pidfd, 0)
        finally:
            os.close(pidfd)

    def send(self, number: signal.Signals) -> bool:
        """Sends a signal, and returns whether the process still existed."""
        if (pidfd := self.open()) is not None:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, number)
            os.close(pidfd)
        return pidfd is not None

    def stop(self, stop_signal: signal.Signals, grace_s: int) -> None:
        if (pidfd := self.open()) is None:
            return
        try:
            with suppress(ProcessLookupError):
                # Repeated, since a jail's process 1 misses a signal that comes before its handler.
                for number in (*[stop_signal] * grace_s, *[signal.SIGKILL] * grace_s):
                    signal.pidfd_send_signal(pidfd, number)
                    if _wait_ended(pidfd, 1):
                        return
        finally:
            os.close(pidfd)


def parent_of(pid: int) -> int | None:
    with suppress(FileNotFoundError, ProcessLookupError):
        return int(_stat(pid)[1])
    return None


def _stat(pid: int) -> list[bytes]:
    """Returns the fields of /proc/PID/stat that follow the name."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _wait_ended(pidfd: int, timeout_s: float) -> bool:
    poller = select.poll()
    poller.register(pidfd, select.POLLIN)
    return bool(poller.poll(timeout_s * 1000))


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
