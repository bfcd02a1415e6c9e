"""A worker's lease in a cluster. Without one it starts nothing, and the warden freezes what it has."""

import asyncio
import math
import signal
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress

from space.installation import Installation
from space.linux import files
from space.linux.cgroups import Cgroup
from space.linux.processes import ProcessId
from space.model.errors import ServiceUnavailable
from space.worker.node.watchdog import LeaseFiles, now_s


class NodeLease:
    """On a host of its own, a worker needs no lease."""

    thawed_at_s = -math.inf

    @property
    def is_closed(self) -> bool:
        return False

    async def run(self) -> None:
        await asyncio.Event().wait()

    def require_open(self) -> None:
        if self.is_closed:
            raise ServiceUnavailable("the node has lost touch with the controller, and is frozen")

    async def extend(self, until_s: float, purge: Callable[[], Awaitable[None]] | None) -> bool:
        """Whether it has thawed the machines."""
        return False

    def add(self, cgroup: Cgroup) -> None:
        return

    def remove(self, cgroup: Cgroup) -> None:
        return

    def cgroups(self) -> list[Cgroup]:
        return []


class ClusterNodeLease(NodeLease):
    def __init__(self, installation: Installation, warden_cgroup: Cgroup) -> None:
        self._ledger = LeaseFiles(installation.runtime_dir / "fence")
        self._ledger.directory.mkdir(mode=0o700, exist_ok=True)
        self._until_s = self._ledger.until_s()
        self._warden_cgroup = warden_cgroup
        self._warden: subprocess.Popen[bytes] | None = None
        self._extending = asyncio.Lock()

    @property
    def is_closed(self) -> bool:
        return now_s() >= self._until_s

    async def run(self) -> None:
        """Stands in for a warden that has died, and starts another."""
        while True:
            with suppress(OSError):
                if self.is_closed:
                    self._ledger.freeze()
                else:
                    self._keep_warden(anew=False)
            await asyncio.sleep(0.5)

    async def extend(self, until_s: float, purge: Callable[[], Awaitable[None]] | None) -> bool:
        async with self._extending:
            # What is frozen may have been woken elsewhere, and only the controller's list can tell.
            is_purged = False
            if self.is_closed and purge and now_s() < until_s:
                await purge()
                is_purged = True
            with self._ledger.locked():
                was_closed = self.is_closed
                if (was_closed and not is_purged) or until_s <= max(now_s(), self._until_s):
                    return False
                self._keep_warden(anew=was_closed)  # The last may be just ending.
                self._ledger.extend(until_s)
                self._until_s = until_s
                if was_closed:
                    for cgroup in self.cgroups():
                        cgroup.thaw()
                    self.thawed_at_s = now_s()
            return was_closed

    def add(self, cgroup: Cgroup) -> None:
        self._ledger.add(cgroup)

    def remove(self, cgroup: Cgroup) -> None:
        self._ledger.remove(cgroup)

    def cgroups(self) -> list[Cgroup]:
        return self._ledger.cgroups()

    def _keep_warden(self, *, anew: bool) -> None:
        """In a cgroup of its own, so that it outlives the worker's Pod as the machines do."""
        if self._warden and self._warden.poll() is None and not anew:
            return
        self._warden_cgroup.create()
        argv = [sys.executable, "-P", "-m", "space.worker.node.watchdog", str(self._ledger.directory)]
        self._warden = subprocess.Popen(
            self._warden_cgroup.joined_by(argv),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        record = self._ledger.directory / "warden"
        with suppress(FileNotFoundError, files.DamagedRecord):
            files.read_record(record, ProcessId).stop(signal.SIGKILL, 1)  # The last worker's.
        files.write_record(record, ProcessId.of(self._warden.pid), durable=False)
