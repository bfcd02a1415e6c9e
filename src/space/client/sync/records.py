"""A sandbox's synced directories, on this machine's disk, so that any later process can go on with them.

SQLite gives the atomic write and the lock between processes, on every system.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field

from space.client.sync.location import record_file
from space.client.transport import Transport
from space.model.errors import HostError

_VERSION = 1
_RETRY_LOCK_EVERY_S = 0.05


@dataclass
class SyncedDirectory:
    local_path: str
    path: str
    is_read_only: bool
    user: str | None
    inode: int
    """Of the local directory. Another one at its path says nothing about what was deleted."""
    has_begun: bool = False
    count: int = 0
    """The syncs that have changed `agreed`. The sandbox has a count too."""
    agreed: dict[str, str] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)


@asynccontextmanager
async def locked(transport: Transport, sandbox_id: str) -> AsyncIterator[list[SyncedDirectory]]:
    """Yields the list, and stores it afterwards, even after an error."""
    import sqlite3  # Here, since few programs sync, and some builds of Python lack it.

    def try_to_lock() -> bool:
        try:
            database.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            return False
        return True

    path = record_file(sandbox_id)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            while not try_to_lock():
                await transport.sleep(_RETRY_LOCK_EVERY_S)
            database.execute("CREATE TABLE IF NOT EXISTS record (version INTEGER, directories TEXT)")
            version, stored = database.execute("SELECT * FROM record").fetchone() or (_VERSION, "[]")
            if version != _VERSION:
                raise HostError(f"{path} was written by a later release", hint="Upgrade Space.")
            directories = [SyncedDirectory(**each) for each in json.loads(stored)]
            try:
                yield directories
            finally:
                if (changed := json.dumps([vars(each) for each in directories])) != stored:
                    database.execute("DELETE FROM record")
                    database.execute("INSERT INTO record VALUES (?, ?)", (_VERSION, changed))
                    database.execute("COMMIT")
    except sqlite3.Error as error:
        raise HostError(f"cannot use {path}: {error}") from None


def forget(sandbox_id: str) -> None:
    record_file(sandbox_id).unlink(missing_ok=True)
