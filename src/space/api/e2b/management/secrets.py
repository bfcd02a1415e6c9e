"""Routes for secrets, which are those of the caller's project."""

from typing import Annotated

from fastapi import Query, Response
from pydantic import AfterValidator, Field

from space.api.dependencies import CurrentCaller, Secrets
from space.api.e2b.management.routing import Json, Paged, management_router
from space.api.e2b.requests import E2bBody, unsupported
from space.api.schemas.fields import Metadata, secret_value
from space.control.records.secrets import SecretRecord, SecretValue
from space.control.services.secrets import E2B_ID_PREFIX
from space.model.egress.credentials import SECRET_NAME_PATTERN
from space.model.errors import InvalidRequest

router = management_router(is_sensitive=True)


class SecretUpdate(E2bBody):
    value: Annotated[str, AfterValidator(secret_value)] = Field(repr=False)
    metadata: Metadata | None = None

    def parsed(self) -> SecretValue:
        metadata = None if self.metadata is None else {key: str(each) for key, each in self.metadata.items()}
        return SecretValue(self.value, metadata=metadata)


class NewSecret(SecretUpdate):
    name: str = Field(pattern=SECRET_NAME_PATTERN)
    randomized_placeholder: bool = False


@router.post("/secrets", status_code=201)
async def create_secret(secrets: Secrets, caller: CurrentCaller, body: NewSecret) -> Json:
    if body.randomized_placeholder:
        raise unsupported("randomizedPlaceholder")
    if (name := body.name.lower()).startswith(E2B_ID_PREFIX):
        raise InvalidRequest(f"name must not begin with {E2B_ID_PREFIX}")
    return _to_json(await secrets.put_in_project(caller, name, body.parsed(), is_new=True))


@router.get("/secrets")
async def list_secrets(secrets: Secrets, caller: CurrentCaller, pages: Paged) -> Response:
    rows = await secrets.list_for_project(caller, pages)
    return pages.reply(rows, lambda secret: str(secret.id), _to_json)


@router.get("/secrets/{named}")
async def get_secret(
    secrets: Secrets,
    caller: CurrentCaller,
    named: str,
    with_placeholder: Annotated[bool, Query(alias="includePlaceholder")] = True,
) -> Json:
    return _to_json(await secrets.get_in_project(caller, named), with_placeholder)


@router.post("/secrets/{named}")
async def update_secret(secrets: Secrets, caller: CurrentCaller, named: str, body: SecretUpdate) -> Json:
    stored = await secrets.put_in_project(caller, named, body.parsed(), is_new=False)
    return _to_json(stored, with_placeholder=False)


@router.delete("/secrets/{named}", status_code=204)
async def delete_secret(secrets: Secrets, caller: CurrentCaller, named: str) -> None:
    await secrets.delete_in_project(caller, named)


def _to_json(secret: SecretRecord, with_placeholder: bool = True) -> Json:
    return {
        "secretID": E2B_ID_PREFIX + secret.id.hex,
        "name": secret.name,
        "currentVersion": secret.version,
        "metadata": secret.metadata,
        "createdAt": secret.created_at.isoformat(),
        "updatedAt": secret.updated_at.isoformat(),
        "randomizedPlaceholder": False,
    } | ({"placeholder": f"${{e2b.secrets.{secret.name}}}"} if with_placeholder else {})
