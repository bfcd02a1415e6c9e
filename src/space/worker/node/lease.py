"""A worker's lease in a cluster. Without one it starts nothing, and the watchdog freezes its machines."""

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
    """The lease of a host that is in no cluster. It never expires."""

    thawed_at_s = -math.inf

    @property
    def is_expired(self) -> bool:
        return False

    async def run(self) -> None:
        await asyncio.Event().wait()

    def require_valid(self) -> None:
        if self.is_expired:
            raise ServiceUnavailable("the node has lost touch with the controller, and is frozen")

    async def extend(self, until_s: float, purge: Callable[[], Awaitable[None]] | None) -> bool:
        """Returns whether it thawed the machines."""
        return False

    def thaw(self, cgroup: Cgroup) -> None:
        """Thaws a machine, unless the lease has expired. Then its extension does."""
        cgroup.thaw()

    def add(self, cgroup: Cgroup) -> None:
        return

    def remove(self, cgroup: Cgroup) -> None:
        return

    def cgroups(self) -> list[Cgroup]:
        return []


class ClusterNodeLease(NodeLease):
    def __init__(self, installation: Installation, watchdog_cgroup: Cgroup) -> None:
        # The names of these files stay, since the last release's watchdog runs on through an upgrade.
        self._files = LeaseFiles(installation.runtime_dir / "fence")
        self._files.directory.mkdir(mode=0o700, exist_ok=True)
        self._until_s = self._files.until_s()
        self._watchdog_cgroup = watchdog_cgroup
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._extending = asyncio.Lock()

    @property
    def is_expired(self) -> bool:
        return now_s() >= self._until_s

    async def run(self) -> None:
        """Restarts a watchdog that has died, and freezes the machines itself once the lease expires."""
        while True:
            with suppress(OSError):
                if self.is_expired:
                    self._files.freeze()
                else:
                    self._ensure_watchdog(restart=False)
            await asyncio.sleep(0.5)

    async def extend(self, until_s: float, purge: Callable[[], Awaitable[None]] | None) -> bool:
        async with self._extending:
            # What is frozen may have been woken elsewhere, and only the controller's list can tell.
            is_purged = False
            if self.is_expired and purge and now_s() < until_s:
                await purge()
                is_purged = True
            with self._files.locked():
                was_expired = self.is_expired
                if (was_expired and not is_purged) or until_s <= max(now_s(), self._until_s):
                    return False
                self._ensure_watchdog(restart=was_expired)  # The last one may be about to exit.
                self._files.extend(until_s)
                self._until_s = until_s
                if was_expired:
                    for cgroup in self.cgroups():
                        cgroup.thaw()
                    self.thawed_at_s = now_s()
            return was_expired

    def thaw(self, cgroup: Cgroup) -> None:
        with self._files.locked():
            if not self.is_expired:
                cgroup.thaw()

    def add(self, cgroup: Cgroup) -> None:
        self._files.add(cgroup)

    def remove(self, cgroup: Cgroup) -> None:
        self._files.remove(cgroup)

    def cgroups(self) -> list[Cgroup]:
        return self._files.cgroups()

    def _ensure_watchdog(self, *, restart: bool) -> None:
        """Runs the watchdog in its own cgroup, so that it outlives the worker's Pod as the machines do."""
        if self._watchdog and self._watchdog.poll() is None and not restart:
            return
        self._watchdog_cgroup.create()
        argv = [sys.executable, "-P", "-m", "space.worker.node.watchdog", str(self._files.directory)]
        self._watchdog = subprocess.Popen(
            self._watchdog_cgroup.joined_by(argv),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        record = self._files.directory / "warden"
        with suppress(FileNotFoundError, files.DamagedRecord):
            files.read_record(record, ProcessId).stop(signal.SIGKILL, 1)  # The last worker's.
        files.write_record(record, ProcessId.of(self._watchdog.pid), durable=False)
