"""Writes out, every second, what the host's page cache holds of a sandbox's files.

gVisor turns its guest's sync() and syncfs() into an fsync of each file that it still has open. That commits
the journal, and with it all new data. It leaves out what was written over old data in any other file, and
the host's kernel would keep that for 30 s. Nothing lets the host learn of such a call, or answer it.
"""

import asyncio
from contextlib import suppress

from space.model.errors import SpaceError
from space.worker.sandboxes.sandbox_machine import SandboxMachine

_EVERY_S = 1
# Each takes a thread until the disk has answered, and the worker has other uses for most of them.
_MAX_AT_ONCE = 16


class Writeback:
    def __init__(self) -> None:
        self._threads = asyncio.Semaphore(_MAX_AT_ONCE)

    async def run(self, resident: SandboxMachine) -> None:
        """Until its machine ends. A paused one may have synced just before."""
        while resident.record.has_overlay and not resident.record.ended:
            await asyncio.sleep(_EVERY_S)
            with suppress(SpaceError, OSError):  # It has just ended.
                if resident.machine.slot.cgroup.dirty_bytes():
                    async with self._threads:
                        await resident.sync_disk()
