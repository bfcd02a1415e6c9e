"""Deletes new sandboxes that wait for room, if their client leaves before it has learnt their ids."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from space.api.dependencies import CurrentCaller, Lifecycle, Operations, construct
from space.control.records.callers import IdempotencyKey
from space.control.records.operations import OperationRecord
from space.dataplane.disconnect import wait_disconnected
from space.model.errors import CapacityUnavailable, NotFound
from space.tasks import first_of

T = TypeVar("T")

_CHECK_EVERY_S = 0.2


@dataclass
class AbandonmentGuard:
    request: Request
    operations: Operations
    lifecycle: Lifecycle
    caller: CurrentCaller

    async def watch(
        self, key: IdempotencyKey | None, accepted: list[OperationRecord], wait: Coroutine[Any, Any, T]
    ) -> T:
        """Returns the result of `wait`. `accepted` are creates, or a fork."""
        if key:  # A repeat of the request learns the ids.
            return await wait
        try:
            return await first_of(wait, self._wait_abandoned(accepted))
        except ClientDisconnect:
            for operation in reversed(accepted):  # Or those behind would start in the room of the first.
                for sandbox_id in reversed(operation.arguments.sandbox_ids or [operation.sandbox_id]):
                    with suppress(NotFound):
                        await self.lifecycle.delete(self.caller, sandbox_id)
            raise CapacityUnavailable("the client left while the sandbox waited for room") from None

    async def _wait_abandoned(self, accepted: list[OperationRecord]) -> Any:
        """A start that has its room goes on, as any other operation does."""
        with suppress(ClientDisconnect):
            await wait_disconnected(self.request.receive)
        while not await self.operations.explain_wait(*accepted):  # noqa: ASYNC110
            await asyncio.sleep(_CHECK_EVERY_S)
        raise ClientDisconnect


Abandonment = Annotated[AbandonmentGuard, construct(AbandonmentGuard)]
