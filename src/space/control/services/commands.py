"""A sandbox's history of commands. Reading it is no activity.

A running guest reports its own. The database has a copy of what it reported before its last pause, suspend,
stop or rollback. A suspension for memory makes no copy: that sandbox counts as running, and a read wakes it.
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
from space.model import lifecycle, limits
from space.model.errors import NOT_SAVED, Conflict, NotFound, ServiceUnavailable, SpaceError
from space.model.lifecycle import DORMANT, State
from space.rpc.agent.history import HistoryClient, HistoryQuery, OutputPiece

T = TypeVar("T")

_WITH_FROZEN_PROCESSES = (*DORMANT, State.RESUMING, State.RESTORING, State.STOPPING)
_CHANGING = (State.PAUSING, State.SUSPENDING, State.STOPPING, State.RESUMING, State.RESTORING)
_CHANGE_WITHIN_S = limits.MAX_HISTORY_SAVE_S + 5
_REREAD_EVERY_S = 5
_MIN_ASK_EVERY_S = 0.1


@dataclass
class CommandService(Service):
    """Its methods take a sandbox that the caller has been authorized for."""

    _guests: GuestService

    async def list_page(self, sandbox: SandboxRecord, query: HistoryQuery) -> list[CommandRecord]:
        """Returns commands newest first."""
        sandbox, entries = await self._ask(sandbox, lambda guest: guest.list_commands(query))
        saved = await self._database.run(
            saved_commands.list_page, sandbox, query, are_frozen=sandbox.state in _WITH_FROZEN_PROCESSES
        )
        live = list(map(CommandRecord, entries or ()))
        by_id = {record.entry.process_id: record for record in (*saved, *live)}
        return [by_id[process_id] for process_id in sorted(by_id, reverse=True)[: query.limit]]

    async def get(
        self, sandbox: SandboxRecord, process_id: str, offset: int | None, wait_s: float
    ) -> CommandRecord:
        """Waits for the command's end. With an offset, it waits for output from there on, and reads it."""
        began = time.monotonic()
        with self._guests.subscribe(sandbox.id) as subscription:
            while True:
                left_s = max(began + wait_s - time.monotonic(), 0)
                sandbox, record = await self._read(sandbox, process_id, offset, left_s)
                waited_s = time.monotonic() - began
                if record and (_has_news(record, offset) or waited_s >= wait_s):
                    return record
                # During a change, the copy is about to be written, or the guest about to run.
                if not record and (sandbox.state not in _CHANGING or waited_s > _CHANGE_WITHIN_S):
                    raise _missing(sandbox, process_id)
                if record and record.saved_at:
                    await subscription.wait(min(wait_s - waited_s, _REREAD_EVERY_S))
                else:
                    await asyncio.sleep(_MIN_ASK_EVERY_S)  # A guest may not wait at all.
                sandbox = await self._guests.reload(sandbox)

    async def _read(
        self, sandbox: SandboxRecord, process_id: str, offset: int | None, wait_s: float
    ) -> tuple[SandboxRecord, CommandRecord | None]:
        try:
            sandbox, report = await self._ask(
                sandbox, lambda guest: guest.get_command(process_id, offset, wait_s)
            )
        except NotFound:
            sandbox, report = await self._guests.reload(sandbox), None  # It may be the sandbox that is gone.
        if report:
            return sandbox, CommandRecord(report.entry, output=report.output)
        record = await self._database.run(
            saved_commands.find, sandbox, process_id, are_frozen=sandbox.state in _WITH_FROZEN_PROCESSES
        )
        if record:
            output = [] if offset is None else _from(record.output, record.start_of(offset))
            record = replace(record, output=output)
        return sandbox, record

    async def _ask(
        self, sandbox: SandboxRecord, call: Callable[[HistoryClient], Awaitable[T]]
    ) -> tuple[SandboxRecord, T | None]:
        """Returns no answer if the sandbox does not run, or has just stopped running."""
        if _answers(sandbox):
            try:
                return sandbox, await call(HistoryClient(self._guests.agent(sandbox.id)))
            except (Conflict, ServiceUnavailable):
                if _answers(sandbox := await self._guests.reload(sandbox)):
                    raise
        return sandbox, None


def _answers(sandbox: SandboxRecord) -> bool:
    return sandbox.state == State.RUNNING or sandbox.is_away_for_memory


def _missing(sandbox: SandboxRecord, process_id: str) -> SpaceError:
    if _answers(sandbox):
        why = "it has not started, or ended long ago"
        return NotFound(f"the sandbox's history has no command {process_id}: {why}")
    message = f"the sandbox is {sandbox.state}, and its saved history has no command {process_id}"
    if sandbox.state in _WITH_FROZEN_PROCESSES:  # The save may have missed it.
        return lifecycle.conflict(message, NOT_SAVED, sandbox.state, sandbox.id)
    return NotFound(message)


def _has_news(record: CommandRecord, offset: int | None) -> bool:
    if offset is None:
        return record.state != "running"
    if record.may_be_behind:
        return record.entry.output_bytes > max(offset, 0)
    return record.is_output_complete or record.entry.output_bytes != max(offset, 0)


def _from(output: list[OutputPiece], start: int) -> list[OutputPiece]:
    return [
        OutputPiece(stream, max(at, start), data[max(start - at, 0) :])
        for stream, at, data in output
        if at + len(data) > start
    ]
