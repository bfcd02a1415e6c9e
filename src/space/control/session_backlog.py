"""Changes to sessions that are not durable yet. Requests record them in memory; one statement writes many.

A command's own statements commit without waiting for the disk. Every API server sees them at once, and they
outlive this process, but a crash of the database can lose them. So each is written again from here.
"""

import asyncio
from dataclasses import dataclass

from space.control.db import sessions
from space.control.db.database import Connection, Database
from space.control.loops import write_behind
from space.control.records.sessions import NewCommandSession, SessionState
from space.model import limits


@dataclass(frozen=True)
class _Entry:
    state: SessionState
    new: NewCommandSession | None
    """What to insert again, if the session's row may not be durable either."""


class SessionBacklog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._entries: dict[str, _Entry] = {}
        self._has_entries = asyncio.Event()
        self._writing = asyncio.Lock()

    async def wait_room(self) -> None:
        while len(self._entries) >= limits.MAX_UNWRITTEN_SESSIONS:
            await self.flush()

    def record_new(self, new: NewCommandSession) -> None:
        self._entries[new.id] = _Entry(SessionState.PENDING, new)
        self._has_entries.set()

    def record_state(self, session_id: str, state: SessionState) -> None:
        earlier = self._entries.get(session_id, _Entry(state, None))
        self._entries[session_id] = (
            earlier if earlier.state is SessionState.CLOSED else _Entry(state, earlier.new)
        )
        self._has_entries.set()

    def is_new(self, session_id: str) -> bool:
        return session_id in self._entries and bool(self._entries[session_id].new)

    async def flush(self) -> None:
        """Makes all that has been recorded durable. After a failure it is kept for the next attempt."""
        async with self._writing:
            if not (batch := dict(self._entries)):
                return
            await self._database.run(_write, batch)
            for session_id, entry in batch.items():
                if self._entries[session_id] is entry:
                    del self._entries[session_id]

    async def run(self) -> None:
        await write_behind(self._has_entries, self.flush, "cannot write the sessions")


async def _write(connection: Connection, batch: dict[str, _Entry]) -> None:
    written = await sessions.advance_unlocked(connection, {each: batch[each].state for each in batch})
    # The others are locked, have gone with their sandboxes, or were lost in a crash.
    for session_id in batch.keys() - set(written):
        entry = batch[session_id]
        if entry.new:
            await sessions.restore(connection, entry.new)
        await sessions.advance(connection, session_id, entry.state)
