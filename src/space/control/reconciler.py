"""Carries out operations, each sandbox's in order.

The request that records an operation also starts it. The sweep only picks up what a crash left behind.
"""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress

from space.control import idempotency, operations
from space.control.database import Database
from space.control.egress.gateways import Gateways
from space.control.operations import Claim, Operation
from space.control.sandboxes import Sandbox
from space.control.substrates.interface import Substrate
from space.model.errors import CapacityUnavailable, FailedPrecondition, ServiceUnavailable, SpaceError
from space.model.lifecycle import TRANSITIONS, OperationKind, State
from space.tasks import Tasks

_SWEEP_EVERY_S = operations.LEASE.total_seconds() / 3
_OUTLAST_OUTAGE_S = 120
_REREAD_EVERY_S = 2

# The worker turned the sandbox down before making anything of it.
REFUSALS = (CapacityUnavailable, FailedPrecondition)

logger = logging.getLogger(__name__)


class Reconciler:
    def __init__(self, database: Database, substrate: Substrate, gateways: Gateways, tasks: Tasks) -> None:
        self._database = database
        self._substrate = substrate
        self._gateways = gateways
        self._tasks = tasks
        self._held: dict[str, Claim] = {}
        # A waiter is handed the ended operation, or None if it should read it.
        self._waiters: defaultdict[str, set[asyncio.Queue[Operation | None]]] = defaultdict(set)

    def drive(self, sandbox_id: str, held: Claim | None = None) -> None:
        """Works through the sandbox's operations in the background, unless another controller is at it."""
        if held:
            self._held[held.operation.id] = held
        self._tasks.start(self._drive(sandbox_id, held), f"operations of {sandbox_id}")

    async def wait(self, operation: Operation, timeout_s: float) -> Operation:
        """The operation once it has ended, or as it stands when the time is up."""
        news: asyncio.Queue[Operation | None] = asyncio.Queue()
        if operation.id not in self._held:
            news.put_nowait(None)  # It may have ended elsewhere already.
        self._waiters[operation.id].add(news)
        try:
            # The operation is on record, so an outage now must not look like a refusal.
            with suppress(TimeoutError, ServiceUnavailable):
                async with asyncio.timeout(timeout_s):
                    while not operation.completed_at:
                        operation = await self._next_news(news) or await self._read(operation)
            return operation
        finally:
            self._waiters[operation.id].remove(news)
            if not self._waiters[operation.id]:
                del self._waiters[operation.id]

    async def run(self) -> None:
        self._tasks.start(self._database.listen(operations.ENDED_CHANNEL, self._heard), "listener")
        while True:
            try:
                async with self._database.connection() as connection:
                    if self._held:
                        await operations.renew(connection, list(self._held.values()))
                    for sandbox_id in await operations.neglected(connection):
                        self.drive(sandbox_id)
            except ServiceUnavailable:
                pass
            except Exception:
                logger.exception("the sweep failed")
            await asyncio.sleep(_SWEEP_EVERY_S)

    async def _drive(self, sandbox_id: str, held: Claim | None) -> None:
        # If the database goes away, the lease runs out and a sweep repeats the step.
        with suppress(ServiceUnavailable):
            while held := held or await self._claim(sandbox_id):
                self._held[held.operation.id] = held
                try:
                    if ended := await self._carry_out(held):
                        self._tell(ended.id, ended)
                finally:
                    if self._held.get(held.operation.id) is held:
                        del self._held[held.operation.id]
                held = None

    async def _claim(self, sandbox_id: str) -> Claim | None:
        async with self._database.connection() as connection:
            if not (operation := await operations.next_of(connection, sandbox_id)):
                return None
            async with connection.transaction():
                return await operations.claim(connection, operation)

    async def _carry_out(self, held: Claim) -> Operation | None:
        kind = OperationKind(held.operation.kind)
        try:
            response = await self._outlasting_restarts(kind, held.sandbox)
        except SpaceError as error:
            return await self._fail(held, error)
        except Exception:
            logger.exception("operation %s failed", held.operation.id)
            return await self._fail(held, SpaceError("the operation failed; the api's log has the details"))
        async with self._database.connection() as connection:
            return await operations.finish(connection, held, TRANSITIONS[kind].target, response, None)

    async def _outlasting_restarts(self, kind: OperationKind, sandbox: Sandbox) -> dict[str, str]:
        for _ in range(_OUTLAST_OUTAGE_S * 4):
            with suppress(ServiceUnavailable):
                return await self._act(kind, sandbox)
            await asyncio.sleep(0.25)
        return await self._act(kind, sandbox)

    async def _act(self, kind: OperationKind, sandbox: Sandbox) -> dict[str, str]:
        match kind:
            case OperationKind.CREATE:
                path = await self._substrate.start(sandbox.id, sandbox.generation, sandbox.spec)
                # Without the gateway the sandbox has no network, and gets it once that is back.
                with suppress(ServiceUnavailable):
                    await self._gateways.grant(sandbox, is_new=True)
                return {"start": path}
            case OperationKind.UPDATE:
                await self._gateways.grant(sandbox)
                return {}
            case OperationKind.DELETE:
                await self._gateways.drop(sandbox.id)
                await self._substrate.remove(sandbox.id, sandbox.generation)
                return {}

    async def _fail(self, held: Claim, error: SpaceError) -> Operation | None:
        refused = held.operation.kind == OperationKind.CREATE and isinstance(error, REFUSALS)
        failed = State.FAILED if TRANSITIONS[OperationKind(held.operation.kind)].target else None
        async with self._database.transaction() as connection:
            ended = await operations.finish(connection, held, State.DELETED if refused else failed, {}, error)
            if ended and refused:
                await idempotency.forget(connection, ended.id)  # So that the retry is a new attempt.
            return ended

    async def _next_news(self, news: "asyncio.Queue[Operation | None]") -> Operation | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_REREAD_EVERY_S):
                return await news.get()
        return None

    async def _read(self, operation: Operation) -> Operation:
        async with self._database.connection() as connection:
            return await operations.get(connection, operation.organization_id, operation.id)

    def _heard(self, operation_id: str) -> None:
        if operation_id not in self._held:  # Our own reach their waiters without a read.
            self._tell(operation_id, None)

    def _tell(self, operation_id: str, ended: Operation | None) -> None:
        for news in self._waiters.get(operation_id, ()):
            news.put_nowait(ended)
