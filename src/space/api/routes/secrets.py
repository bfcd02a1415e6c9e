"""Routes for secrets. None of them gives a value back."""

from datetime import datetime
from typing import Annotated, Self

from fastapi import Path, Request
from pydantic import AfterValidator, BaseModel, Field

from space.api.dependencies import CurrentCaller, Secrets
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas.fields import reject_misspelt_query, secret_value
from space.api.schemas.responses import Ok, Page
from space.control.records.secrets import SecretRecord, SecretValue
from space.control.services.secrets import SecretRef, SecretScope
from space.model import limits
from space.model.egress.credentials import (
    HEADER_NAME_PATTERN,
    QUERY_PARAMETER_PATTERN,
    SECRET_NAME_PATTERN,
    secret_header,
    secret_host,
)
from space.model.egress.destinations import StrictModel
from space.model.tenancy import Role

router = management_router("secrets", is_sensitive=True)

Name = Annotated[str, Path(pattern=SECRET_NAME_PATTERN)]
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
QueryParameters = Annotated[
    list[Annotated[str, Field(pattern=QUERY_PARAMETER_PATTERN)]],
    Field(max_length=limits.MAX_SECRET_HEADERS),
    AfterValidator(lambda names: list(dict.fromkeys(names))),
]
RateLimit = Annotated[int, Field(ge=0, le=10**9)]


class _Scoped(StrictModel):
    scope: SecretScope | None = Field(
        None, description="By default the project; with `sandbox_id`, that sandbox."
    )
    sandbox_id: str | None = None


class _Bound(_Scoped):
    headers: Headers | None = Field(
        None,
        description="Those that it may go in, besides `Authorization`, `X-Api-Key` and their like. "
        "By default they stay, unless another member's key chose them.",
    )
    query_parameters: QueryParameters | None = Field(
        None, description="The only ones that it may go in. By default they stay, as the headers do."
    )


class BindSecret(_Bound):
    hosts: Hosts = Field(description="Replaces the existing hosts.")


class LimitSecret(_Scoped):
    rate_limit_per_minute: RateLimit | None = Field(description="Null or 0 removes it.")


class PutSecret(_Bound):
    value: Annotated[str, AfterValidator(secret_value)] = Field(
        repr=False, json_schema_extra={"writeOnly": True}
    )
    hosts: Hosts | None = Field(
        None,
        description="The only ones that it is sent to: `HOST`, `HOST:PORT` or `*.DOMAIN`. "
        "A new secret needs them; by default they stay.",
    )
    rate_limit_per_minute: RateLimit | None = Field(None, description="0 removes it; by default it stays.")
    replace: bool = Field(
        True, description="If false, a secret of this name and scope is a 409 with the reason `exists`."
    )
    reinstate: bool | None = Field(
        None,
        description="If false, a revoked one is a 409 with the reason `revoked`, and stays revoked. "
        "By default it is stored, with a `warning`.",
    )


class Secret(BaseModel):
    id: str
    name: str
    scope: SecretScope
    sandbox_id: str | None
    hosts: list[str]
    headers: list[str]
    query_parameters: list[str]
    rate_limit_per_minute: int | None
    created_at: datetime
    updated_at: datetime

    @classmethod
    def of(cls, row: SecretRecord) -> Self:
        scope = "sandbox" if row.sandbox_id else "project" if row.project_id else "organization"
        return cls.model_validate(vars(row) | {"id": str(row.id), "scope": scope})


class StoredSecret(Secret):
    warning: str | None = None


@router.put("/secrets/{name}", openapi_extra=INCUBATING)
async def put_secret(secrets: Secrets, caller: CurrentCaller, name: Name, body: PutSecret) -> StoredSecret:
    """Store a secret, or give it a new value. Running sandboxes use that from their next request."""
    new = SecretValue(
        body.value,
        body.hosts,
        body.headers,
        body.rate_limit_per_minute,
        query_parameters=body.query_parameters,
    )
    ref = SecretRef(name, body.scope, body.sandbox_id)
    stored, warning = await secrets.put(caller, ref, new, replace=body.replace, reinstate=body.reinstate)
    return StoredSecret.of(stored).model_copy(update={"warning": warning})


@router.put("/secrets/{name}/rate-limit", openapi_extra=INCUBATING)
async def limit_secret(secrets: Secrets, caller: CurrentCaller, name: Name, body: LimitSecret) -> Secret:
    """Change a secret's rate limit, and keep its value. A member can only lower another key's limit."""
    ref = SecretRef(name, body.scope, body.sandbox_id)
    return Secret.of(await secrets.set_rate_limit(caller, ref, body.rate_limit_per_minute or None))


@router.patch("/secrets/{name}", openapi_extra=INCUBATING | {"x-role": Role.ADMIN})
async def bind_secret(secrets: Secrets, caller: CurrentCaller, name: Name, body: BindSecret) -> Secret:
    """Change where a secret may go, and keep its value. Connections to other hosts are closed."""
    ref = SecretRef(name, body.scope, body.sandbox_id)
    return Secret.of(await secrets.bind(caller, ref, body.hosts, body.headers, body.query_parameters))


@router.delete("/secrets/{name}", openapi_extra=INCUBATING)
async def delete_secret(
    request: Request,
    secrets: Secrets,
    caller: CurrentCaller,
    name: Name,
    scope: SecretScope | None = None,
    sandbox_id: str | None = None,
) -> Ok:
    """Delete a secret, and close the connections that have carried it."""
    reject_misspelt_query(request, "scope", "sandbox_id")
    await secrets.delete(caller, SecretRef(name, scope, sandbox_id))
    return Ok()


@router.get("/secrets", openapi_extra=INCUBATING)
async def list_secrets(
    secrets: Secrets, caller: CurrentCaller, limit: Limit = 0, cursor: Cursor = None
) -> Page[Secret]:
    """List the secrets of the organization, the project and its sandboxes, oldest first."""
    paging = Paging("secrets", limit, cursor)
    rows = await secrets.list_page(caller, paging)
    return paging.page([Secret.of(row) for row in rows], lambda secret: secret.id)
