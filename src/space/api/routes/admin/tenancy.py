"""Routes for organizations, projects and API keys."""

from datetime import datetime
from typing import Annotated, ClassVar, Self
from uuid import UUID

from fastapi import Query, Response
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from space.api.context import Managing, RequestContext, management_router, operator_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas.fields import Body, Duration, refuse_near_misses
from space.api.schemas.responses import Ok, Page
from space.control.db import api_keys, organizations
from space.control.records.tenancy import OrganizationRecord
from space.model import tenancy
from space.model.durations import parse_duration
from space.model.errors import Forbidden
from space.model.tenancy import Role

organizations_router = operator_router("organizations")
router = management_router("projects and keys", reads=Role.ADMIN, writes=Role.ADMIN)

Name = Annotated[str, Field(pattern=tenancy.NAME_PATTERN), AfterValidator(str.lower)]
Whose = Annotated[Name | None, Query(description="By default the key's. Another needs an operator's key.")]
Amount = Annotated[int, Field(ge=0, lt=2**53)]
_AnyCase = BeforeValidator(lambda text: text.lower().replace("_", "-") if isinstance(text, str) else text)


class Quotas(Body):
    """Null is no limit."""

    prefix = "quotas."
    synonyms: ClassVar = {"memory": "memory_mib", "storage": "storage_mib", "disk_mib": "storage_mib"}

    sandboxes: Amount | None = None
    vcpu: Amount | None = None
    memory_mib: Amount | None = None
    storage_mib: Amount | None = None


class Limits(Body):
    synonyms: ClassVar = {str(quota): f"quotas.{quota}" for quota in tenancy.Quota}

    quotas: Quotas = Quotas()
    requests_per_second: int | None = Field(None, ge=1, le=10**6, description="Null means the setting's.")

    def given(self) -> dict[str, int | None]:
        rate = self.model_dump(include={"requests_per_second"}, exclude_unset=True)
        return rate | self.quotas.model_dump(exclude_unset=True)


class CreateOrganization(Limits):
    name: Name


class Organization(BaseModel):
    name: str
    quotas: Quotas
    requests_per_second: int | None
    created_at: datetime

    @classmethod
    def of(cls, row: OrganizationRecord) -> Self:
        return cls.model_validate(vars(row))


class CreateProject(Body):
    name: Name
    organization: Name | None = None


class Project(BaseModel):
    name: str
    organization: str
    created_at: datetime


class CreateKey(CreateProject):
    synonyms: ClassVar = {"expires_at": "expires_in", "expiry": "expires_in", "ttl": "expires_in"}

    project: Name = tenancy.DEFAULT
    role: Annotated[Role, _AnyCase] = Field(Role.MEMBER, strict=False)
    expires_in: Duration | None = None
    is_operator: bool = False


class Key(BaseModel):
    id: UUID
    name: str
    organization: str
    project: str
    role: Role
    is_operator: bool
    created_at: datetime
    expires_at: datetime | None


class NewKey(Key):
    key: str = Field(description="The secret. It is not stored, and never shown again.")


async def organization_of(context: RequestContext, name: str | None) -> OrganizationRecord:
    async with context.plane.database.connection() as connection:
        return await organizations.get_for_caller(connection, context.caller, name)


@organizations_router.post("/organizations", status_code=201, openapi_extra=INCUBATING)
async def create_organization(context: Managing, body: CreateOrganization) -> Organization:
    """Create an organization, with a project named default."""
    async with context.plane.database.transaction() as connection:
        await organizations.insert(connection, body.name)
        created = await organizations.update_limits(connection, body.name, body.given())
    context.is_about(created.name, created.id)
    return Organization.of(created)


@organizations_router.get("/organizations", openapi_extra=INCUBATING)
async def list_organizations(
    context: Managing, limit: Limit = 0, cursor: Cursor = None
) -> Page[Organization]:
    """List organizations, oldest first."""
    paging = Paging("organizations", limit, cursor)
    async with context.plane.database.connection() as connection:
        rows = await organizations.list_page(connection, paging.last_uuid or UUID(int=0), paging.to_fetch)
    ids = {row.name: str(row.id) for row in rows}
    return paging.page(list(map(Organization.of, rows)), lambda shown: ids[shown.name])


@organizations_router.patch("/organizations/{name}", openapi_extra=INCUBATING)
async def limit_organization(context: Managing, name: Name, body: Limits) -> Organization:
    """Change the limits that are given. What it holds already is left alone."""
    async with context.plane.database.connection() as connection:
        changed = await organizations.update_limits(connection, name, body.given())
    context.is_about(" ".join(f"{what}={most}" for what, most in body.given().items()), changed.id)
    return Organization.of(changed)


@organizations_router.delete("/organizations/{name}", openapi_extra=INCUBATING)
async def delete_organization(context: Managing, name: Name) -> Ok:
    """Delete one that holds no data, with its keys and secrets."""
    context.outlast_key()
    async with context.plane.database.transaction() as connection:
        await organizations.delete(connection, context.caller, await organizations.get(connection, name))
    return Ok()


@router.post("/projects", status_code=201, openapi_extra=INCUBATING)
async def create_project(context: Managing, body: CreateProject) -> Project:
    owner = await organization_of(context, body.organization)
    context.is_about(body.name, owner.id)
    async with context.plane.database.connection() as connection:
        created = await organizations.insert_project(connection, owner.id, body.name)
    return Project(**vars(created), organization=owner.name)


@router.get("/projects", openapi_extra=INCUBATING)
async def list_projects(context: Managing, organization: Whose = None) -> Page[Project]:
    """List an organization's projects, all on one page."""
    refuse_near_misses(context.request.query_params, ("organization",), {})
    owner = await organization_of(context, organization)
    async with context.plane.database.connection() as connection:
        rows = await organizations.list_projects(connection, owner.id)
    return Page(data=[Project(**vars(row), organization=owner.name) for row in rows], next_cursor=None)


@router.delete("/projects/{name}", openapi_extra=INCUBATING)
async def delete_project(context: Managing, name: Name, organization: Whose = None) -> Ok:
    """Delete one that has no sandboxes, with its keys and secrets."""
    refuse_near_misses(context.request.query_params, ("organization",), {})
    owner = await organization_of(context, organization)
    context.is_about(name, owner.id)
    context.outlast_key()
    async with context.plane.database.transaction() as connection:
        project = await organizations.get_project(connection, owner.id, name)
        await organizations.delete_project(connection, context.caller, project)
    return Ok()


@router.post("/api-keys", status_code=201, openapi_extra=INCUBATING)
async def create_api_key(context: Managing, body: CreateKey, response: Response) -> NewKey:
    context.require_key()
    if body.is_operator and not context.caller.is_operator:
        raise Forbidden("only an operator may make an operator's key", field="is_operator")
    owner = await organization_of(context, body.organization)
    context.is_about(f"{body.project}/{body.name}: {body.role}{', operator' * body.is_operator}", owner.id)
    life_s = parse_duration(body.expires_in) if body.expires_in else None
    async with context.plane.database.transaction() as connection:
        await api_keys.lock_valid(connection, context.caller)
        project = await organizations.get_project(connection, owner.id, body.project)
        key, secret = await api_keys.insert(
            connection, project.id, body.name, body.role, body.is_operator, life_s
        )
    response.headers["Cache-Control"] = "no-store"
    return NewKey(**vars(key), key=secret)


@router.get("/api-keys", openapi_extra=INCUBATING)
async def list_api_keys(
    context: Managing, organization: Whose = None, limit: Limit = 0, cursor: Cursor = None
) -> Page[Key]:
    """List an organization's keys, oldest first, without their secrets."""
    refuse_near_misses(context.request.query_params, ("organization", "limit", "cursor"), {})
    owner, paging = await organization_of(context, organization), Paging("keys", limit, cursor)
    async with context.plane.database.connection() as connection:
        rows = await api_keys.list_page(
            connection, owner.id, paging.last_uuid or UUID(int=0), paging.to_fetch
        )
    return paging.page([Key(**vars(row)) for row in rows], lambda key: str(key.id))


@router.delete("/api-keys/{key_id}", openapi_extra=INCUBATING)
async def revoke_api_key(context: Managing, key_id: UUID) -> Ok:
    """Revoke a key, with its streams, its sign-ins and every token that it got."""
    context.outlast_key()
    async with context.plane.database.transaction() as connection:
        key = await api_keys.get(connection, context.caller, key_id)
        context.is_about(f"{key.project}/{key.name}", key.organization_id)
        await api_keys.revoke(connection, context.caller, key)
    return Ok()
