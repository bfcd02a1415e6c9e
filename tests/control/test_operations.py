import asyncio

from space.control.db import leases, operations, sandboxes
from space.control.db.database import Database
from space.control.records.leases import Outcome
from space.control.records.operations import NewOperation
from space.host import postgres
from space.model.lifecycle import OperationKind, State


def test_a_controller_whose_lease_ran_out_cannot_finish(server, sandbox):
    async def race():
        async with (
            Database.open(postgres.url(server.installation)) as database,
            database.connection() as connection,
        ):
            # Rolled back, so that the server's own controller never sees any of it.
            transaction = connection.transaction()
            await transaction.start()
            owner = (await sandboxes.find(connection, sandbox.id)).owner
            row = await sandboxes.get(connection, owner, sandbox.id, lock=True)
            operation = await operations.insert(connection, row, NewOperation(OperationKind.DELETE))
            stale = await leases.claim(connection, operation)
            assert await leases.claim(connection, operation) is None
            await connection.execute(
                "UPDATE sandboxes SET lease_expires_at = '-infinity' WHERE id = $1", sandbox.id
            )
            assert await leases.list_unclaimed(connection) == [sandbox.id]
            current = await leases.claim(connection, operation)
            assert await leases.finish(connection, stale, State.DELETED, Outcome(), None) is None
            assert (
                await leases.finish(connection, current, State.DELETED, Outcome(), None)
            ).state == "succeeded"
            await transaction.rollback()

    asyncio.run(race())
