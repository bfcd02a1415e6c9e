"""Authentication and pagination for E2B's management routes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse

from space.api.dependencies import construct
from space.api.middleware.auth import AuthenticatedRoute
from space.api.pagination import Paging
from space.control.records.callers import Caller
from space.dataplane.tokens import bearer
from space.model import limits
from space.model.credentials import Credential
from space.model.errors import Unauthorized

T = TypeVar("T")

Json = dict[str, Any]


class _E2bRoute(AuthenticatedRoute):
    def read_key(self, request: Request) -> str:
        if not (key := request.headers.get("x-api-key") or bearer(request)):
            raise Unauthorized("send an API key as `X-API-Key`")
        return Credential.API_KEY.with_prefix(key) if Credential.E2B_API_KEY.matches(key) else key

    def check_request(self, request: Request, caller: Caller) -> None:
        caller.require_api_key()  # These routes give out tokens that last as long as the key.


class _SensitiveRoute(_E2bRoute):
    write_access = replace(AuthenticatedRoute.write_access, is_sensitive=True)


def management_router(*, is_sensitive: bool = False) -> APIRouter:
    return APIRouter(route_class=_SensitiveRoute if is_sensitive else _E2bRoute)


class Pages(Paging):
    def __init__(
        self,
        request: Request,
        limit: Annotated[int, Query(ge=0)] = 0,
        token: Annotated[str | None, Query(alias="nextToken", max_length=limits.MAX_CURSOR_CHARS)] = None,
    ) -> None:
        super().__init__(request.scope["path"], limit, token)

    def reply(
        self, fetched: Sequence[T], id_of: Callable[[T], str], to_json: Callable[[T], Json]
    ) -> Response:
        page = self.page([(id_of(each), to_json(each)) for each in fetched], lambda pair: pair[0])
        headers = {"x-next-token": page.next_cursor} if page.next_cursor else {}
        return JSONResponse([item for _, item in page.data], headers=headers)


Paged = Annotated[Pages, construct(Pages)]
