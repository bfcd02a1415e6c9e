"""Cancels work whose client has disconnected, or is no longer authorized."""

from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from space.control.db.database import Connection
from space.control.plane import ControlPlane
from space.control.records.tenancy import KEY_REVOKED
from space.model.errors import ServiceUnavailable, Unauthorized
from space.tasks import first_of

T = TypeVar("T")

ABORT = "space.abort"
"""In a request's scope: what resets its connection."""

_RECHECK_EVERY_S = 5


class Revoked(Unauthorized):
    pass


async def while_connected(
    receive: Receive, work: Coroutine[Any, Any, T], *others: Coroutine[Any, Any, T]
) -> T:
    """Raises ClientDisconnect if the client leaves first. The request's body must have been read."""
    return await first_of(work, wait_gone(receive), *others)


async def wait_gone(receive: Receive) -> NoReturn:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise ClientDisconnect


async def wait_revoked(
    plane: ControlPlane, topic: str, check: Callable[[Connection], Awaitable[object]]
) -> NoReturn:
    """Raises Revoked once `check` raises Unauthorized. It checks at each notification, and periodically."""
    with plane.notifications.subscribe(topic, KEY_REVOKED) as subscription:
        while True:
            await subscription.wait(_RECHECK_EVERY_S)
            try:
                with suppress(ServiceUnavailable):
                    async with plane.database.connection() as connection:
                        await check(connection)
            except Unauthorized as error:
                raise Revoked(error.message) from None


async def cut(scope: Scope, receive: Receive) -> None:
    """Resets the connection of a reply that cannot be finished, so that its client does not take it as
    whole.
    """
    scope[ABORT]()
    with suppress(ClientDisconnect):
        await wait_gone(receive)
