"""Reads operations, and waits for them."""

from contextlib import suppress
from dataclasses import dataclass

from space.control.db import operations, waiters
from space.control.notifications import Notifications
from space.control.records.callers import Caller
from space.control.records.operations import OperationRecord
from space.control.records.sandboxes import SandboxRecord
from space.control.services.base import Service, query
from space.model import limits
from space.model.errors import NO_ROOM, CapacityUnavailable, ServiceUnavailable
from space.model.ids import IdKind
from space.model.lifecycle import STARTING_STATES, TRANSITIONS


@dataclass
class OperationService(Service):
    _notifications: Notifications

    list_page = query(operations.list_page)
    list_unfinished = query(operations.list_unfinished)
    list_waiting = query(waiters.list_groups)

    async def get(self, caller: Caller, operation_id: str) -> OperationRecord:
        operation_id = IdKind.OPERATION.parse(operation_id, "operation_id")
        return await self._database.run(operations.get, caller, operation_id)

    async def explain_waits(self, sandboxes: list[SandboxRecord]) -> dict[str, str]:
        """Returns a message for each of the sandboxes that waits for room."""
        starting = [sandbox.id for sandbox in sandboxes if sandbox.state in STARTING_STATES]
        return await self._database.run(waiters.list_messages, starting) if starting else {}

    async def explain_wait(self, *accepted: OperationRecord) -> str | None:
        """Returns a message if an operation's sandbox, or a child of its fork, waits for room."""
        unfinished = [operation for operation in accepted if not operation.completed_at]
        if ids := [each for one in unfinished for each in (one.sandbox_id, *one.arguments.sandbox_ids)]:
            with suppress(ServiceUnavailable):  # As in the wait for the operation, an outage is no refusal.
                return next(iter((await self._database.run(waiters.list_messages, ids)).values()), None)
        return None

    async def wait_succeeded(self, operation: OperationRecord) -> OperationRecord:
        """Raises the operation's error. It is for clients that know nothing of operations, as E2B's SDKs."""
        operation = await self._notifications.wait(operation, limits.MAX_WAIT_S)
        if operation.error:
            error = operation.error.to_exception()
            if error.details.get("reason") in ("store_unreachable", "store_full"):  # It changed nothing.
                raise ServiceUnavailable(error.message, **error.details)
            raise error
        if not operation.completed_at:
            raise ServiceUnavailable(f"{operation.id} is still under way")
        return operation

    async def wait_settled(self, sandbox: SandboxRecord, queue_timeout_s: float) -> None:
        """Waits for the pending operations that change the sandbox's state, but only so long for room."""
        pending = await self.list_unfinished(sandbox.id)
        if transitions := [operation for operation in pending if TRANSITIONS[operation.kind].target]:
            last = await self._notifications.wait(transitions[-1], queue_timeout_s)
            if message := await self.explain_wait(last):
                raise CapacityUnavailable(message, reason=NO_ROOM)
            await self._notifications.wait(last, limits.MAX_WAIT_S)
