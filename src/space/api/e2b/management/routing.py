"""What the routes that take an API key share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import JSONResponse

from space.api.context import Guarded
from space.api.pagination import Paging
from space.control.plane import ControlPlane
from space.control.records.operations import OperationRecord
from space.dataplane.tokens import bearer
from space.model import limits
from space.model.credentials import Credential
from space.model.errors import ServiceUnavailable, Unauthorized

T = TypeVar("T")

Json = dict[str, Any]


class _Authenticated(Guarded):
    def key_of(self, request: Request) -> str:
        if not (key := request.headers.get("x-api-key") or bearer(request)):
            raise Unauthorized("send an API key as `X-API-Key`")
        return Credential.API_KEY.respelling(key) if Credential.E2B_API_KEY.matches(key) else key

    def check_head(self, request: Request) -> None:
        request.state.context.require_key()  # These routes give out tokens that last as long as the key.


class _Grave(_Authenticated):
    writing = replace(Guarded.writing, is_grave=True)


def management_router(*, is_grave: bool = False) -> APIRouter:
    return APIRouter(route_class=_Grave if is_grave else _Authenticated)


async def succeeded(plane: ControlPlane, operation: OperationRecord) -> OperationRecord:
    """These SDKs know nothing of operations, so each request waits for its own."""
    operation = await plane.notifications.wait(operation, limits.MAX_WAIT_S)
    if operation.error:
        error = operation.error.to_exception()
        if error.details.get("reason") in ("store_unreachable", "store_full"):  # It changed nothing.
            raise ServiceUnavailable(error.message, **error.details)
        raise error
    if not operation.completed_at:
        raise ServiceUnavailable(f"{operation.id} is still under way")
    return operation


class Pages(Paging):
    def __init__(
        self,
        request: Request,
        limit: Annotated[int, Query(ge=0)] = 0,
        token: Annotated[str | None, Query(alias="nextToken", max_length=limits.MAX_CURSOR_CHARS)] = None,
    ) -> None:
        super().__init__(request.scope["path"], limit, token)

    def reply(self, fetched: Sequence[T], id_of: Callable[[T], str], view: Callable[[T], Json]) -> Response:
        page = self.page([(id_of(each), view(each)) for each in fetched], lambda pair: pair[0])
        headers = {"x-next-token": page.next_cursor} if page.next_cursor else {}
        return JSONResponse([shown for _, shown in page.data], headers=headers)


Paged = Annotated[Pages, Depends()]
