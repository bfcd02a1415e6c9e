"""Tracks when each sandbox was last used. Requests record that in memory, and one statement writes it."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from space.control.db import sandboxes
from space.control.db.database import Connection, Database
from space.control.loops import logging_failure
from space.control.records.sandboxes import SandboxRecord
from space.model.idle import ActivitySource
from space.rpc.agent.replies import Activity

_WRITE_EVERY_S = 2
_REMEMBERED = timedelta(minutes=1)
_NEVER = datetime.fromtimestamp(0, UTC)


class ActivityTracker:
    def __init__(self, *, is_shared: bool) -> None:
        """`is_shared` means that other apis judge idleness too, and cannot see this one's streams."""
        self._is_shared = is_shared
        self._times: dict[str, dict[ActivitySource, datetime]] = {}
        self._unwritten: set[str] = set()
        self._streams: Counter[str] = Counter()

    def record(self, sandbox_id: str, source: ActivitySource, at: datetime | None = None) -> None:
        times = self._times.setdefault(sandbox_id, dict.fromkeys(ActivitySource, _NEVER))
        for counted in (source, ActivitySource.ACCESS):
            times[counted] = max(times[counted], at or datetime.now(UTC))
        self._unwritten.add(sandbox_id)

    def record_report(self, sandbox: SandboxRecord, report: Activity) -> datetime:
        """Records the work that a guest reports, which no client follows. Returns its latest time."""
        quiet_s = None if sandbox.effective_idle_policy.ignores_background_work else report.quiet_s
        now, latest = datetime.now(UTC), _NEVER
        for source, ago_s in ((ActivitySource.COMMAND, report.idle_s), (ActivitySource.ACCESS, quiet_s)):
            if ago_s is not None:
                self.record(sandbox.id, source, at := now - timedelta(seconds=ago_s))
                latest = max(latest, at)
        return latest

    @contextmanager
    def streaming(self, sandbox_id: str) -> Iterator[None]:
        self._streams[sandbox_id] += 1
        try:
            yield
        finally:
            self._streams[sandbox_id] -= 1
            if not self._streams[sandbox_id]:
                del self._streams[sandbox_id]
            self.record(sandbox_id, ActivitySource.ACCESS)

    def streams_of(self, sandbox_id: str) -> int:
        return self._streams[sandbox_id]

    def latest(
        self, sandbox_id: str, stored: dict[ActivitySource, datetime]
    ) -> dict[ActivitySource, datetime]:
        if sandbox_id in self._streams:
            self.record(sandbox_id, ActivitySource.ACCESS)
        times = self._times.get(sandbox_id, stored)
        return {source: max(at, times[source]) for source, at in stored.items()}

    def was_commanded_since(self, sandbox_id: str, start: datetime) -> bool:
        return sandbox_id in self._times and self._times[sandbox_id][ActivitySource.COMMAND] >= start

    async def run(self, database: Database) -> None:
        while True:
            await asyncio.sleep(_WRITE_EVERY_S)
            for sandbox_id in self._streams if self._is_shared else ():
                self.record(sandbox_id, ActivitySource.ACCESS)
            with logging_failure("cannot write the sandboxes' activity"):
                await database.run(self._write)

    async def _write(self, connection: Connection) -> None:
        """Writes the recorded times. Those of a locked row are kept for the next write."""
        pending = {sandbox_id: dict(self._times[sandbox_id]) for sandbox_id in self._unwritten}
        if pending:
            skipped = await sandboxes.update_activity(connection, pending)
            written = {
                sandbox_id for sandbox_id, times in pending.items() if self._times[sandbox_id] == times
            }
            self._unwritten -= written - set(skipped)
        long_ago = datetime.now(UTC) - _REMEMBERED
        self._times = {
            sandbox_id: times
            for sandbox_id, times in self._times.items()
            if sandbox_id in self._unwritten or times[ActivitySource.ACCESS] > long_ago
        }
