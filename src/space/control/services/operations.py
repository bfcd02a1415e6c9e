"""Reads operations, and waits for them."""

from dataclasses import dataclass

from space.control.db import operations
from space.control.notifications import Notifications
from space.control.records.callers import Caller
from space.control.records.operations import OperationRecord
from space.control.records.sandboxes import SandboxRecord
from space.control.services.base import Service, query
from space.model import limits
from space.model.errors import ServiceUnavailable
from space.model.ids import IdKind
from space.model.lifecycle import TRANSITIONS


@dataclass
class OperationService(Service):
    _notifications: Notifications

    list_page = query(operations.list_page)
    list_unfinished = query(operations.list_unfinished)

    async def get(self, caller: Caller, operation_id: str) -> OperationRecord:
        operation_id = IdKind.OPERATION.parse(operation_id, "operation_id")
        return await self._database.run(operations.get, caller, operation_id)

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

    async def wait_settled(self, sandbox: SandboxRecord) -> None:
        """Waits for the pending operations that change the sandbox's state."""
        pending = await self.list_unfinished(sandbox.id)
        if transitions := [operation for operation in pending if TRANSITIONS[operation.kind].target]:
            await self._notifications.wait(transitions[-1], limits.MAX_WAIT_S)
