"""Aborts the requests and streams of API keys and sign-ins that have been revoked or have expired."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

from starlette.requests import Request
from starlette.types import Scope

from space.control.records.callers import Principal
from space.control.services.api_keys import ApiKeyService
from space.dataplane.disconnect import ABORT
from space.model.errors import ServiceUnavailable, Unauthorized

_PRINCIPAL = "space.principal"
_RECHECK_EVERY_S = 5


def bind_to_key(request: Request, key_id: UUID | None, sign_in: bytes | None = None) -> None:
    """Makes the request end when that key does, or that sign-in."""
    request.scope[_PRINCIPAL] = Principal(key_id, sign_in)


def unbind(request: Request) -> None:
    """Lets a request that may revoke its own key or sign-in get its response. It must have no body."""
    request.scope[_PRINCIPAL] = None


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
                for principal in {each for scope in self._scopes.values() if (each := scope.get(_PRINCIPAL))}:
                    try:
                        with suppress(ServiceUnavailable):
                            await self._api_keys.require_valid(principal)
                    except Unauthorized:
                        for scope in list(self._scopes.values()):
                            if scope.get(_PRINCIPAL) == principal:
                                scope[ABORT]()
