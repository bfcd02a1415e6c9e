"""Routes for secrets. None of them gives a value back."""

import re
from datetime import datetime
from typing import Annotated, Literal, Self

from fastapi import Path
from pydantic import AfterValidator, BaseModel, Field

from space.api.context import Managing, RequestContext, management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas.fields import refuse_near_misses
from space.api.schemas.responses import Ok, Page
from space.control.db import secrets
from space.control.records.secrets import SecretLocation, SecretRecord
from space.model import limits
from space.model.egress.credentials import (
    HEADER_NAME_PATTERN,
    SECRET_NAME_PATTERN,
    secret_header,
    secret_host,
)
from space.model.egress.destinations import Strict
from space.model.errors import Forbidden, InvalidRequest
from space.model.tenancy import Role

router = management_router("secrets", is_grave=True)

Name = Annotated[str, Path(pattern=SECRET_NAME_PATTERN)]
Scope = Literal["organization", "project", "sandbox"]
Hosts = Annotated[
    list[Annotated[str, Field(max_length=1024), AfterValidator(secret_host)]],
    Field(min_length=1, max_length=limits.MAX_SECRET_HOSTS, examples=[["api.example.com"]]),
    AfterValidator(lambda hosts: list(dict.fromkeys(hosts))),
]
Headers = Annotated[
    list[Annotated[str, Field(pattern=HEADER_NAME_PATTERN), AfterValidator(secret_header)]],
    Field(max_length=limits.MAX_SECRET_HEADERS),
    AfterValidator(lambda headers: list(dict.fromkeys(headers))),
]


def secret_value(text: str) -> str:
    # Files and shells add a line ending, and editors a byte order mark.
    text = text.removeprefix("\ufeff").strip()
    if not re.fullmatch(r"[ -~]*", text):
        raise ValueError("must be one line of printable ASCII, since it goes in a header")
    if not limits.MIN_SECRET_CHARS <= len(text) <= limits.MAX_SECRET_CHARS:
        raise ValueError(f"must be {limits.MIN_SECRET_CHARS} to {limits.MAX_SECRET_CHARS} characters")
    return text


class _Scoped(Strict):
    scope: Scope | None = Field(None, description="By default the project; with `sandbox_id`, that sandbox.")
    sandbox_id: str | None = None
    headers: Headers | None = Field(
        None,
        description="Those that it may go in, besides `Authorization`, `X-Api-Key` and their like. "
        "By default they stay, unless another member's key chose them.",
    )


class BindSecret(_Scoped):
    hosts: Hosts = Field(description="Replaces all of them.")


class PutSecret(_Scoped):
    value: Annotated[str, AfterValidator(secret_value)] = Field(
        repr=False, json_schema_extra={"writeOnly": True}
    )
    hosts: Hosts | None = Field(
        None,
        description="The only ones that it is sent to: `HOST`, `HOST:PORT` or `*.DOMAIN`. "
        "A new secret needs them; by default they stay.",
    )
    rate_limit_per_minute: int | None = Field(
        None, ge=0, le=10**9, description="0 removes it; by default it stays."
    )


class Secret(BaseModel):
    id: str
    name: str
    scope: Scope
    sandbox_id: str | None
    hosts: list[str]
    headers: list[str]
    rate_limit_per_minute: int | None
    created_at: datetime
    updated_at: datetime

    @classmethod
    def of(cls, row: SecretRecord) -> Self:
        return cls(
            id=str(row.id),
            name=row.name,
            scope="sandbox" if row.sandbox_id else "project" if row.project_id else "organization",
            sandbox_id=row.sandbox_id,
            hosts=row.hosts,
            headers=row.headers,
            rate_limit_per_minute=row.rate_limit_per_minute,
            created_at=row.created_at,
            updated_at=row.updated_at,
        )


@router.put("/secrets/{name}", openapi_extra=INCUBATING)
async def put_secret(context: Managing, name: Name, body: PutSecret) -> Secret:
    """Store a secret, or give it a new value. Running sandboxes use that from their next request."""
    place, gateways = await _place(context, name, body.scope, body.sandbox_id), context.plane.gateways
    async with context.plane.database.transaction() as connection:
        stored = await secrets.upsert(
            connection,
            gateways.keyring(),
            place,
            body.value,
            hosts=body.hosts,
            headers=body.headers,
            key_id=context.caller.key_id,
            per_minute=body.rate_limit_per_minute,
        )
        if not stored.hosts:
            raise InvalidRequest(
                "give the hosts that the secret may be sent to, as `hosts` or with --host", field="hosts"
            )
    await gateways.grant_users_of(place.organization_id, name)
    return Secret.of(stored)


@router.patch("/secrets/{name}", openapi_extra=INCUBATING | {"x-role": Role.ADMIN})
async def bind_secret(context: Managing, name: Name, body: BindSecret) -> Secret:
    """Change a secret's hosts and headers without knowing its value. Connections beyond them are cut."""
    place = await _place(context, name, body.scope, body.sandbox_id)
    async with context.plane.database.connection() as connection:
        stored = await secrets.bind(connection, place, body.hosts, body.headers, context.caller.key_id)
    await context.plane.gateways.grant_users_of(place.organization_id, name)
    return Secret.of(stored)


@router.delete("/secrets/{name}", openapi_extra=INCUBATING)
async def delete_secret(
    context: Managing, name: Name, scope: Scope | None = None, sandbox_id: str | None = None
) -> Ok:
    """Revoke a secret, and cut the connections that have carried it."""
    refuse_near_misses(context.request.query_params, ("scope", "sandbox_id"), {})
    place = await _place(context, name, scope, sandbox_id)
    try:
        async with context.plane.database.connection() as connection:
            await secrets.delete(connection, place)
    finally:  # Also when it is already gone, since this may be a retry.
        await context.plane.gateways.grant_users_of(place.organization_id, name)
    return Ok()


@router.get("/secrets", openapi_extra=INCUBATING)
async def list_secrets(context: Managing, limit: Limit = 0, cursor: Cursor = None) -> Page[Secret]:
    """List the secrets of the organization, the project and its sandboxes, oldest first."""
    paging = Paging("secrets", limit, cursor)
    async with context.plane.database.connection() as connection:
        rows = await secrets.list_page(connection, context.caller, paging.last_id, paging.to_fetch)
    return paging.page([Secret.of(row) for row in rows], lambda secret: secret.id)


async def _place(
    context: RequestContext, name: str, scope: Scope | None, sandbox_id: str | None
) -> SecretLocation:
    caller = context.caller
    if scope and (scope == "sandbox") != (sandbox_id is not None):
        raise InvalidRequest("sandbox_id goes with the scope sandbox, and with no other", field="sandbox_id")
    if scope == "organization" and caller.role is not Role.ADMIN:
        raise Forbidden("every project uses the organization's secrets, so changing one needs the role admin")
    if sandbox_id is not None:
        sandbox = await context.sandbox(sandbox_id)
        return SecretLocation(caller.organization_id, sandbox.project_id, sandbox.id, name)
    return SecretLocation(
        caller.organization_id, None if scope == "organization" else caller.project_id, None, name
    )
