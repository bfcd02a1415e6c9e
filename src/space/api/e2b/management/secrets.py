"""Routes for secrets, which are those of the caller's project."""

import re
from contextlib import suppress
from typing import Annotated
from uuid import UUID

from fastapi import Query, Response
from pydantic import AfterValidator, Field

from space.api.context import Managing, RequestContext
from space.api.e2b.management.routing import Json, Paged, management_router
from space.api.e2b.requests import E2bBody, unsupported
from space.api.routes.secrets import secret_value
from space.api.schemas.fields import Metadata
from space.control.db import secrets
from space.control.db.database import Connection
from space.control.records.secrets import SecretLocation, SecretRecord
from space.model.egress.credentials import SECRET_NAME_PATTERN
from space.model.errors import Conflict, InvalidRequest, NotFound
from space.model.text import printable

router = management_router(is_grave=True)

_ID_PREFIX = "sec_"


class SecretUpdate(E2bBody):
    value: Annotated[str, AfterValidator(secret_value)] = Field(repr=False)
    metadata: Metadata | None = None

    async def put(
        self, context: RequestContext, connection: Connection, place: SecretLocation
    ) -> SecretRecord:
        metadata = None if self.metadata is None else {k: str(v) for k, v in self.metadata.items()}
        return await secrets.upsert(
            connection,
            context.plane.gateways.keyring(),
            place,
            self.value,
            hosts=None,
            key_id=context.caller.key_id,
            metadata=metadata,
        )


class NewSecret(SecretUpdate):
    name: str = Field(pattern=SECRET_NAME_PATTERN)
    randomized_placeholder: bool = False


@router.post("/secrets", status_code=201)
async def create_secret(context: Managing, body: NewSecret) -> Json:
    if body.randomized_placeholder:
        raise unsupported("randomizedPlaceholder")
    if (name := body.name.lower()).startswith(_ID_PREFIX):
        raise InvalidRequest(f"name must not begin with {_ID_PREFIX}")
    place = SecretLocation(context.caller.organization_id, context.caller.project_id, None, name)
    async with context.plane.database.transaction() as connection:
        if (stored := await body.put(context, connection, place)).version > 1:
            raise Conflict(f"there is already a secret named {name}")
    await context.plane.gateways.grant_users_of(place.organization_id, name)
    return _view(stored)


@router.get("/secrets")
async def list_secrets(context: Managing, pages: Paged) -> Response:
    async with context.plane.database.connection() as connection:
        rows = await secrets.list_for_project(
            connection, context.caller, before=pages.last_id, limit=pages.to_fetch
        )
    return pages.reply(rows, lambda secret: str(secret.id), _view)


@router.get("/secrets/{named}")
async def get_secret(
    context: Managing, named: str, with_placeholder: Annotated[bool, Query(alias="includePlaceholder")] = True
) -> Json:
    async with context.plane.database.connection() as connection:
        return _view(await _find(context, connection, named), with_placeholder)


@router.post("/secrets/{named}")
async def update_secret(context: Managing, named: str, body: SecretUpdate) -> Json:
    async with context.plane.database.transaction() as connection:
        stored = await body.put(context, connection, await _find(context, connection, named))
    await context.plane.gateways.grant_users_of(stored.organization_id, stored.name)
    return _view(stored, with_placeholder=False)


@router.delete("/secrets/{named}", status_code=204)
async def delete_secret(context: Managing, named: str) -> None:
    async with context.plane.database.connection() as connection:
        await secrets.delete(connection, stored := await _find(context, connection, named))
    await context.plane.gateways.grant_users_of(stored.organization_id, stored.name)


async def _find(context: RequestContext, connection: Connection, named: str) -> SecretRecord:
    keys = [named, named.lower()] if re.fullmatch(SECRET_NAME_PATTERN, named) else []
    with suppress(ValueError):
        keys = [str(UUID(named.removeprefix(_ID_PREFIX)))] if named.startswith(_ID_PREFIX) else keys
    for key in keys:
        if found := await secrets.list_for_project(connection, context.caller, id_or_name=key):
            return found[0]
    raise NotFound(f"there is no secret {printable(named, 200)}")


def _view(secret: SecretRecord, with_placeholder: bool = True) -> Json:
    return {
        "secretID": _ID_PREFIX + secret.id.hex,
        "name": secret.name,
        "currentVersion": secret.version,
        "metadata": secret.metadata,
        "createdAt": secret.created_at.isoformat(),
        "updatedAt": secret.updated_at.isoformat(),
        "randomizedPlaceholder": False,
    } | ({"placeholder": f"${{e2b.secrets.{secret.name}}}"} if with_placeholder else {})
