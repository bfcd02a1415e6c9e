"""Cuts the requests, streams among them, of keys that have been revoked or have expired."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

from starlette.requests import Request
from starlette.types import Scope

from space.control.db import api_keys
from space.control.plane import ControlPlane
from space.control.records.tenancy import KEY_REVOKED
from space.dataplane.disconnect import ABORT
from space.model.errors import ServiceUnavailable, Unauthorized

_KEY_ID = "space.key_id"
_RECHECK_EVERY_S = 5


def tie(request: Request, key_id: UUID | None) -> None:
    """The request lasts no longer than that key."""
    request.scope[_KEY_ID] = key_id


class ActiveRequests:
    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._scopes: dict[int, Scope] = {}

    @contextmanager
    def holding(self, scope: Scope) -> Iterator[None]:
        self._scopes[id(scope)] = scope
        try:
            yield
        finally:
            del self._scopes[id(scope)]

    async def run(self) -> None:
        with self._plane.notifications.subscribe(KEY_REVOKED) as subscription:
            while True:
                await subscription.wait(_RECHECK_EVERY_S)
                for key_id in {scope.get(_KEY_ID) for scope in self._scopes.values()} - {None}:
                    try:
                        with suppress(ServiceUnavailable):
                            async with self._plane.database.connection() as connection:
                                await api_keys.require_valid(connection, key_id)
                    except Unauthorized:
                        for scope in list(self._scopes.values()):
                            if scope.get(_KEY_ID) == key_id:
                                scope[ABORT]()
