"""The base class of the services."""

from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

from space.control.db.database import Connection, Database
from space.control.reconciler.loop import Reconciler, RemoteDriver

P = ParamSpec("P")
T = TypeVar("T")

Driver = Reconciler | RemoteDriver
"""Starts a sandbox's queued operations, in this process or in another."""


@dataclass
class Service:
    _database: Database


def query(
    function: Callable[Concatenate[Connection, P], Awaitable[T]],
) -> Callable[Concatenate[Service, P], Coroutine[Any, Any, T]]:
    """Makes a service method of a query that needs neither a transaction nor a further rule."""

    async def method(service: Service, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await service._database.run(function, *args, **kwargs)

    return method
