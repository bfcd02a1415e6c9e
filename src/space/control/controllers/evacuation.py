"""Suspends the sandboxes of a node that is being drained, or of Pods that are being evicted."""

from contextlib import suppress

from space.control.db import operations, sandboxes
from space.control.db.database import Database
from space.control.records.operations import NewOperation, OperationArguments, OperationCause
from space.model.errors import Conflict
from space.model.lifecycle import OperationKind


async def request(database: Database, sandbox_ids: list[str], cause: OperationCause) -> list[str]:
    """Queues suspends, and returns their sandboxes' ids. A sandbox that is busy or has just failed is
    skipped.
    """
    requested = []
    async with database.transaction() as connection:
        evacuable = await sandboxes.filter_evacuable(connection, sandbox_ids)
        for sandbox in await sandboxes.lock_all(connection, evacuable):
            with suppress(Conflict):
                suspend = NewOperation(OperationKind.SUSPEND, OperationArguments(cause))
                await operations.enqueue(connection, sandbox, suspend)
                requested.append(sandbox.id)
    return requested
