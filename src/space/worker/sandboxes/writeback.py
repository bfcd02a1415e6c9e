"""Writes out, every second, what the host's page cache holds of a sandbox's files.

gVisor turns its guest's sync() and syncfs() into an fsync of each file that it still has open. That commits
the journal, and with it all new data. It leaves out what was written over old data in any other file, and
the host's kernel would keep that for 30 s. Nothing lets the host learn of such a call, or answer it.
"""

import asyncio
from contextlib import suppress

from space.model.errors import SpaceError
from space.worker.sandboxes.sandbox_machine import SandboxMachine

_INTERVAL_S = 1
# Each takes a thread until the disk has answered, and the worker has other uses for most of them.
_MAX_CONCURRENT = 16


class Writeback:
    def __init__(self) -> None:
        self._threads = asyncio.Semaphore(_MAX_CONCURRENT)

    async def run(self, sandbox: SandboxMachine) -> None:
        """Runs until the machine ends, and also while it is paused, since it may have synced just before."""
        while sandbox.record.has_overlay and not sandbox.record.ended:
            await sandbox.machine.is_awake.wait()
            await asyncio.sleep(_INTERVAL_S)
            with suppress(SpaceError, OSError):  # It has just ended.
                if sandbox.machine.slot.cgroup.dirty_bytes():
                    async with self._threads:
                        await sandbox.sync_disk()
