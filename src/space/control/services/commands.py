"""A sandbox's history of commands. Reading it is no activity, and wakes nothing.

A running guest reports its own. The database has a copy of what it reported before its last pause, suspend,
stop or rollback.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from space.control.db import saved_commands
from space.control.records.commands import CommandRecord
from space.control.records.sandboxes import SandboxRecord
from space.control.services.base import Service
from space.control.services.guests import GuestService
from space.model.errors import Conflict, NotFound, ServiceUnavailable
from space.model.lifecycle import DORMANT, State
from space.rpc.agent.history import HistoryClient, HistoryQuery, OutputPiece

T = TypeVar("T")

_WITH_FROZEN_PROCESSES = (*DORMANT, State.RESUMING, State.RESTORING, State.STOPPING)
_REREAD_EVERY_S = 5
_MIN_ASK_EVERY_S = 0.1


@dataclass
class CommandService(Service):
    """Its methods take a sandbox that the caller has been authorized for."""

    _guests: GuestService

    async def list_page(self, sandbox: SandboxRecord, query: HistoryQuery) -> list[CommandRecord]:
        """Returns commands newest first."""
        sandbox, reports = await self._ask(sandbox, lambda guest: guest.list_commands(query))
        saved = await self._database.run(
            saved_commands.list_page, sandbox, query, are_frozen=sandbox.state in _WITH_FROZEN_PROCESSES
        )
        live = [CommandRecord(report.entry) for report in reports or ()]
        by_id = {record.entry.process_id: record for record in (*saved, *live)}
        return [by_id[process_id] for process_id in sorted(by_id, reverse=True)[: query.limit]]

    async def get(
        self, sandbox: SandboxRecord, process_id: str, offset: int | None, wait_s: float
    ) -> CommandRecord:
        """Waits for the command's end. With an offset, it waits for output from there on, and reads it."""
        deadline = time.monotonic() + wait_s
        with self._guests.subscribe(sandbox.id) as subscription:
            while True:
                record = await self._read(sandbox, process_id, offset, max(deadline - time.monotonic(), 0))
                if _has_news(record, offset) or (left_s := deadline - time.monotonic()) <= 0:
                    return record
                if record.saved_at:
                    await subscription.wait(min(left_s, _REREAD_EVERY_S))
                else:
                    await asyncio.sleep(min(left_s, _MIN_ASK_EVERY_S))  # A guest may not wait at all.
                sandbox = await self._guests.reload(sandbox)

    async def _read(
        self, sandbox: SandboxRecord, process_id: str, offset: int | None, wait_s: float
    ) -> CommandRecord:
        try:
            sandbox, report = await self._ask(
                sandbox, lambda guest: guest.get_command(process_id, offset, wait_s)
            )
        except NotFound:
            sandbox, report = await self._guests.reload(sandbox), None  # It may be the sandbox that is gone.
        if report:
            return CommandRecord(report.entry, output=report.output)
        record = await self._database.run(
            saved_commands.find, sandbox, process_id, are_frozen=sandbox.state in _WITH_FROZEN_PROCESSES
        )
        if not record:
            raise NotFound(
                f"the sandbox's history has no command {process_id}: it has not started, or ended long ago"
                if sandbox.state == State.RUNNING
                else f"the sandbox is {sandbox.state}, and its saved history has no command {process_id}"
            )
        return replace(record, output=[] if offset is None else _from(record.output, record.start_of(offset)))

    async def _ask(
        self, sandbox: SandboxRecord, call: Callable[[HistoryClient], Awaitable[T]]
    ) -> tuple[SandboxRecord, T | None]:
        """Returns no answer if the sandbox does not run, or has just stopped running."""
        if sandbox.state == State.RUNNING:
            try:
                return sandbox, await call(HistoryClient(self._guests.agent(sandbox.id)))
            except (Conflict, ServiceUnavailable):
                if (sandbox := await self._guests.reload(sandbox)).state == State.RUNNING:
                    raise
        return sandbox, None


def _has_news(record: CommandRecord, offset: int | None) -> bool:
    if offset is None:
        return record.state != "running"
    return record.is_output_complete or record.entry.output_bytes != max(offset, 0)


def _from(output: list[OutputPiece], start: int) -> list[OutputPiece]:
    return [
        OutputPiece(stream, max(at, start), data[max(start - at, 0) :])
        for stream, at, data in output
        if at + len(data) > start
    ]
