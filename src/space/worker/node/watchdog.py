"""Freezes a node's machines once its lease has run out: `python -m space.worker.node.watchdog DIRECTORY`.

A process of its own, since the controller goes on without this node whether or not its worker is alive.
"""

import sys
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from space.linux import files
from space.linux.cgroups import Cgroup

_POLL_INTERVAL_S = 0.25
_LINGER_S = 60


def now_s() -> float:
    """Reads a monotonic clock that also counts the time that the host sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class LeaseFiles:
    """What the worker and the watchdog share: when the lease ends, and the cgroup of every machine."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._lease = directory / "lease"

    def locked(self) -> AbstractContextManager[None]:
        return files.locked(self.directory / "lock")

    def until_s(self) -> float:
        with suppress(FileNotFoundError, ValueError):
            return float(self._lease.read_text())
        return 0

    def extend(self, until_s: float) -> None:
        files.write_atomically(self._lease, str(until_s).encode(), durable=False)

    def freeze(self) -> bool:
        """Freezes the machines, unless the lease was just extended. Returns False if there are none."""
        with self.locked():
            return now_s() < self.until_s() or sum(cgroup.freeze() for cgroup in self.cgroups()) > 0

    def add(self, cgroup: Cgroup) -> None:
        files.write_record(self.directory / f"{cgroup.name}.json", cgroup, durable=False)

    def remove(self, cgroup: Cgroup) -> None:
        (self.directory / f"{cgroup.name}.json").unlink(missing_ok=True)

    def cgroups(self) -> list[Cgroup]:
        found = []
        for path in self.directory.glob("[!.]*.json"):
            with suppress(FileNotFoundError, files.DamagedRecord):
                found.append(files.read_record(path, Cgroup))
        return found


def watch(lease: LeaseFiles) -> None:
    """Returns when the lease is over and no machine is left."""
    needed_at_s = now_s()
    while now_s() < needed_at_s + _LINGER_S:
        time.sleep(_POLL_INTERVAL_S)
        # Repeatedly, to catch a machine that was just starting.
        if now_s() < lease.until_s() or lease.freeze():
            needed_at_s = now_s()


if __name__ == "__main__":
    watch(LeaseFiles(Path(sys.argv[1])))
