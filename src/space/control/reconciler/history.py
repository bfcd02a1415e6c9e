"""Copies a guest's history of commands to the database, before an operation puts the guest out of reach."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime

from space.control.db import saved_commands
from space.control.db.database import Database
from space.control.fleet import Fleet
from space.control.loops import logging_failure
from space.control.records.leases import OperationLease
from space.control.records.operations import OperationCause
from space.model import limits
from space.model.errors import SpaceError
from space.model.lifecycle import OperationKind, State
from space.rpc.agent.history import CommandReport, HistoryClient, HistoryQuery

_KINDS = (OperationKind.PAUSE, OperationKind.SUSPEND, OperationKind.STOP, OperationKind.ROLLBACK)
_CLOCK_MARGIN_S = 10
# With the output, and once both are encoded, this fits in MAX_SAVED_HISTORY_BYTES.
_MAX_ENTRIES_BYTES = 3 * limits.MIB


async def save_history(database: Database, fleet: Fleet, lease: OperationLease) -> None:
    """Never fails the operation. The commands that it misses are still in the guest, for a later save."""
    with logging_failure(f"cannot save the history of {lease.sandbox.id}"):
        if lease.kind == OperationKind.START:
            await database.run(saved_commands.close_all, lease.sandbox.id)
        elif within_s := _time_allowed_s(lease):
            await _copy(database, HistoryClient(fleet.agent(lease.sandbox.id)), lease, within_s)


def _time_allowed_s(lease: OperationLease) -> float:
    # On a retry, the first attempt may have paused the machine.
    if lease.kind not in _KINDS or lease.from_state != State.RUNNING or lease.is_retry:
        return 0
    # Others wait for the memory of a sandbox that is suspended for it. A read of its history wakes it.
    if lease.sandbox.helper_for or lease.cause is OperationCause.MEMORY_PRESSURE:
        return 0
    is_urgent = lease.kind == OperationKind.PAUSE or lease.cause is OperationCause.EVICTION
    may_be_frozen = lease.sandbox.memory_pressure
    return limits.MAX_QUICK_HISTORY_SAVE_S if is_urgent or may_be_frozen else limits.MAX_HISTORY_SAVE_S


async def _copy(database: Database, guest: HistoryClient, lease: OperationLease, within_s: float) -> None:
    """Takes the entries first, which are quick to get. The rest of the time goes to output, newest first."""
    now, last = datetime.now(UTC), await database.run(saved_commands.last_saved_at, lease.sandbox.id)
    since = last.timestamp() - _CLOCK_MARGIN_S if last else None
    query = HistoryQuery(limits.MAX_SAVED_COMMANDS, since=since)
    reports: dict[str, CommandReport] = {}
    has_all = None
    with suppress(SpaceError, TimeoutError):
        async with asyncio.timeout(within_s):
            has_all = await guest.collect(query, reports, _MAX_ENTRIES_BYTES) and len(reports) < query.limit
            if any(report.entry.output_bytes for report in reports.values()):
                await guest.collect(query, reports, limits.MAX_OUTPUT_PER_SAVE_BYTES, with_tails=True)
    if has_all is None or not (reports or last):
        return
    async with database.transaction() as connection:
        if await saved_commands.may_save(connection, lease.sandbox):
            if has_all:
                await saved_commands.close_all(connection, lease.sandbox.id)
            await saved_commands.save(connection, lease.sandbox, list(reports.values()), now)
