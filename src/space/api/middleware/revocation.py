"""Aborts the requests and streams of API keys that have been revoked or have expired."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

from starlette.requests import Request
from starlette.types import Scope

from space.control.services.api_keys import ApiKeyService
from space.dataplane.disconnect import ABORT
from space.model.errors import ServiceUnavailable, Unauthorized

_KEY_ID = "space.key_id"
_RECHECK_EVERY_S = 5


def bind_to_key(request: Request, key_id: UUID | None) -> None:
    """Makes the request end when that key does."""
    request.scope[_KEY_ID] = key_id


def unbind(request: Request) -> None:
    """Lets a request that may revoke its own key get its response. It must have no body."""
    request.scope[_KEY_ID] = None


class ActiveRequests:
    def __init__(self, api_keys: ApiKeyService) -> None:
        self._api_keys = api_keys
        self._scopes: dict[int, Scope] = {}

    @contextmanager
    def tracking(self, scope: Scope) -> Iterator[None]:
        self._scopes[id(scope)] = scope
        try:
            yield
        finally:
            del self._scopes[id(scope)]

    async def run(self) -> None:
        with self._api_keys.subscribe_to_revocations() as subscription:
            while True:
                await subscription.wait(_RECHECK_EVERY_S)
                for key_id in {scope.get(_KEY_ID) for scope in self._scopes.values()} - {None}:
                    try:
                        with suppress(ServiceUnavailable):
                            await self._api_keys.require_valid(key_id)
                    except Unauthorized:
                        for scope in list(self._scopes.values()):
                            if scope.get(_KEY_ID) == key_id:
                                scope[ABORT]()
