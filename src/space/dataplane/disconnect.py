"""Cancels work whose client has disconnected."""

from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from space.tasks import first_of

T = TypeVar("T")

ABORT = "space.abort"
"""The key, in a request's scope, of the function that resets its connection."""


async def while_connected(
    receive: Receive, work: Coroutine[Any, Any, T], *others: Coroutine[Any, Any, T]
) -> T:
    """Raises ClientDisconnect if the client leaves first. The request's body must have been read."""
    return await first_of(work, wait_disconnected(receive), *others)


async def wait_disconnected(receive: Receive) -> NoReturn:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise ClientDisconnect


async def abort_response(scope: Scope, receive: Receive) -> None:
    """Resets the connection of an unfinished reply, so that its client does not take it as complete."""
    scope[ABORT]()
    with suppress(ClientDisconnect):
        await wait_disconnected(receive)
