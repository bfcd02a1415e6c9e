"""Routes for organizations, projects and API keys."""

from datetime import datetime
from typing import Annotated, ClassVar, Self
from uuid import UUID

from fastapi import Query, Request, Response
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from space.api.dependencies import ApiKeys, CurrentCaller, Subject, Tenancy
from space.api.middleware import revocation
from space.api.middleware.auth import management_router, operator_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas.fields import Body, Duration, reject_misspelt_query, text_up_to
from space.api.schemas.responses import Ok, Page
from space.control.records.tenancy import OrganizationRecord
from space.control.services.api_keys import ApiKeyRequest
from space.model.durations import parse_duration
from space.model.tenancy import DEFAULT, NAME_PATTERN, Quota, Role

organizations_router = operator_router("organizations")
router = management_router("projects and keys", reads=Role.ADMIN, writes=Role.ADMIN)

Name = Annotated[str, Field(pattern=NAME_PATTERN), AfterValidator(str.lower)]
OrganizationName = Annotated[
    Name | None, Query(description="By default the key's. Another needs an operator's key.")
]
Amount = Annotated[int, Field(ge=0, lt=2**53)]
_AnyCase = BeforeValidator(lambda text: text.lower().replace("_", "-") if isinstance(text, str) else text)


class Quotas(Body):
    """Null means no limit."""

    prefix = "quotas."
    synonyms: ClassVar = {"memory": "memory_mib", "storage": "storage_mib", "disk_mib": "storage_mib"}

    sandboxes: Amount | None = None
    vcpu: Amount | None = None
    memory_mib: Amount | None = None
    storage_mib: Amount | None = None


class Limits(Body):
    synonyms: ClassVar = {str(quota): f"quotas.{quota}" for quota in Quota}

    quotas: Quotas = Quotas()
    requests_per_second: int | None = Field(None, ge=1, le=10**6, description="Null means the setting's.")

    def changes(self) -> dict[str, int | None]:
        rate = self.model_dump(include={"requests_per_second"}, exclude_unset=True)
        return rate | self.quotas.model_dump(exclude_unset=True)


class CreateOrganization(Limits):
    name: Name


class Organization(BaseModel):
    name: str
    quotas: Quotas
    in_use: dict[str, int] | None = Field(description="By the quotas' names. In a list, only on request.")
    requests_per_second: int | None
    created_at: datetime

    @classmethod
    def of(cls, row: OrganizationRecord, in_use: dict[Quota, int] | None) -> Self:
        return cls.model_validate(vars(row) | {"in_use": in_use})


class CreateProject(Body):
    name: Name
    organization: Name | None = None


class Project(BaseModel):
    name: str
    organization: str
    created_at: datetime


class CreateKey(CreateProject):
    synonyms: ClassVar = {"expires_at": "expires_in", "expiry": "expires_in", "ttl": "expires_in"}

    project: Name = DEFAULT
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


@organizations_router.post("/organizations", status_code=201, openapi_extra=INCUBATING)
async def create_organization(tenancy: Tenancy, subject: Subject, body: CreateOrganization) -> Organization:
    """Create an organization, with a project named default."""
    created = await tenancy.create_organization(body.name, body.changes())
    subject.set(created.name, created.id)
    return Organization.of(created, await tenancy.get_current_usage(created.id))


@organizations_router.get("/organizations", openapi_extra=INCUBATING)
async def list_organizations(
    tenancy: Tenancy,
    name_contains: Annotated[str, text_up_to(1024)] = "",
    include_usage: bool = False,
    limit: Limit = 0,
    cursor: Cursor = None,
) -> Page[Organization]:
    """List organizations, oldest first."""
    paging = Paging("organizations", limit, cursor)
    rows = await tenancy.list_organizations(paging.last_uuid or UUID(int=0), paging.limit, name_contains)
    ids = {row.name: str(row.id) for row in rows}
    found = [
        Organization.of(row, await tenancy.get_current_usage(row.id) if include_usage else None)
        for row in rows
    ]
    return paging.page(found, lambda each: ids[each.name])


@organizations_router.patch("/organizations/{name}", openapi_extra=INCUBATING)
async def limit_organization(tenancy: Tenancy, subject: Subject, name: Name, body: Limits) -> Organization:
    """Change an organization's limits. Resources that it already holds are not affected."""
    changed = await tenancy.update_limits(name, body.changes())
    subject.set(" ".join(f"{what}={value}" for what, value in body.changes().items()), changed.id)
    return Organization.of(changed, await tenancy.get_current_usage(changed.id))


@organizations_router.delete("/organizations/{name}", openapi_extra=INCUBATING)
async def delete_organization(request: Request, tenancy: Tenancy, caller: CurrentCaller, name: Name) -> Ok:
    """Delete an organization that holds no data, with its keys and secrets."""
    revocation.unbind(request)
    await tenancy.delete_organization(caller, name)
    return Ok()


@router.post("/projects", status_code=201, openapi_extra=INCUBATING)
async def create_project(
    tenancy: Tenancy, caller: CurrentCaller, subject: Subject, body: CreateProject
) -> Project:
    owner = await tenancy.get_organization(caller, body.organization)
    subject.set(body.name, owner.id)
    created = await tenancy.create_project(owner.id, body.name)
    return Project(**vars(created), organization=owner.name)


@router.get("/projects", openapi_extra=INCUBATING)
async def list_projects(
    request: Request, tenancy: Tenancy, caller: CurrentCaller, organization: OrganizationName = None
) -> Page[Project]:
    """List an organization's projects, all on one page."""
    reject_misspelt_query(request, "organization")
    owner = await tenancy.get_organization(caller, organization)
    rows = await tenancy.list_projects(owner.id)
    return Page(data=[Project(**vars(row), organization=owner.name) for row in rows], next_cursor=None)


@router.delete("/projects/{name}", openapi_extra=INCUBATING)
async def delete_project(
    request: Request,
    tenancy: Tenancy,
    caller: CurrentCaller,
    subject: Subject,
    name: Name,
    organization: OrganizationName = None,
) -> Ok:
    """Delete a project that holds no data, with its keys and secrets."""
    reject_misspelt_query(request, "organization")
    owner = await tenancy.get_organization(caller, organization)
    subject.set(name, owner.id)
    revocation.unbind(request)
    await tenancy.delete_project(caller, owner.id, name)
    return Ok()


@router.post("/api-keys", status_code=201, openapi_extra=INCUBATING)
async def create_api_key(
    api_keys: ApiKeys, caller: CurrentCaller, subject: Subject, body: CreateKey, response: Response
) -> NewKey:
    lifetime_s = parse_duration(body.expires_in) if body.expires_in else None
    new = ApiKeyRequest(body.organization, body.project, body.name, body.role, body.is_operator, lifetime_s)
    key, secret = await api_keys.create(caller, new, subject)
    response.headers["Cache-Control"] = "no-store"
    return NewKey(**vars(key), key=secret)


@router.get("/api-keys", openapi_extra=INCUBATING)
async def list_api_keys(
    request: Request,
    tenancy: Tenancy,
    api_keys: ApiKeys,
    caller: CurrentCaller,
    organization: OrganizationName = None,
    limit: Limit = 0,
    cursor: Cursor = None,
) -> Page[Key]:
    """List an organization's keys, oldest first, without their secrets."""
    reject_misspelt_query(request, "organization", "limit", "cursor")
    owner, paging = await tenancy.get_organization(caller, organization), Paging("keys", limit, cursor)
    rows = await api_keys.list_page(owner.id, paging.last_uuid or UUID(int=0), paging.limit)
    return paging.page([Key(**vars(row)) for row in rows], lambda key: str(key.id))


@router.delete("/api-keys/{key_id}", openapi_extra=INCUBATING)
async def revoke_api_key(
    request: Request, api_keys: ApiKeys, caller: CurrentCaller, subject: Subject, key_id: UUID
) -> Ok:
    """Revoke a key, with its streams, its sign-ins and every token that it got."""
    revocation.unbind(request)
    await api_keys.revoke(caller, key_id, subject)
    return Ok()
