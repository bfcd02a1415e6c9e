"""Copies a guest's history of commands to the database, before an operation puts the guest out of reach."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime

from space.control.db import saved_commands
from space.control.db.database import Database
from space.control.fleet import Fleet
from space.control.records.leases import OperationLease
from space.model import limits
from space.model.errors import SpaceError
from space.model.lifecycle import OperationKind, State
from space.rpc.agent.history import HistoryClient, HistoryQuery

_KINDS = (OperationKind.PAUSE, OperationKind.SUSPEND, OperationKind.STOP, OperationKind.ROLLBACK)
_WITHIN_S = 15
_UNDER_PRESSURE_WITHIN_S = 0.5  # The guest may be frozen, and others wait for its memory.
_CLOCK_MARGIN_S = 10


async def save_history(database: Database, fleet: Fleet, lease: OperationLease) -> None:
    """Never fails the operation. What it misses is still in the guest, and a later save takes it."""
    sandbox = lease.sandbox
    # On a retry, the first attempt may have paused the machine.
    if lease.kind not in _KINDS or lease.from_state != State.RUNNING or lease.is_retry or sandbox.helper_for:
        return
    with suppress(SpaceError, TimeoutError):
        now, last = datetime.now(UTC), await database.run(saved_commands.last_saved_at, sandbox.id)
        since = last.timestamp() - _CLOCK_MARGIN_S if last else None
        query = HistoryQuery(limits.MAX_SAVED_COMMANDS, since=since)
        async with asyncio.timeout(_UNDER_PRESSURE_WITHIN_S if sandbox.memory_pressure else _WITHIN_S):
            reports = await HistoryClient(fleet.agent(sandbox.id)).list_commands(query, with_tails=True)
        if reports or last:
            async with database.transaction() as connection:
                await saved_commands.save(connection, sandbox, reports, now)
