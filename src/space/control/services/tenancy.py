"""Organizations and their projects, usage and audit logs."""

from dataclasses import dataclass
from uuid import UUID

from space.control.audit_log import AuditLog
from space.control.db import api_keys, audit_events, organizations, quotas, usage
from space.control.db.database import Connection
from space.control.records.callers import Caller
from space.control.records.events import AuditFilter, AuditPage
from space.control.records.tenancy import ApiKeyRecord, OrganizationRecord, ProjectRecord
from space.control.services.base import Service, query
from space.model.errors import Conflict, Forbidden, NotFound
from space.model.tenancy import DEFAULT, LOCAL_KEY


@dataclass
class TenancyService(Service):
    """A method that takes an organization's id expects it to come from `get_organization`."""

    _audit_log: AuditLog

    list_organizations = query(organizations.list_page)
    update_limits = query(organizations.update_limits)
    create_project = query(organizations.insert_project)
    list_projects = query(organizations.list_projects)
    get_current_usage = query(quotas.get_usage)
    get_usage_totals = query(usage.get_totals)
    list_usage_by_sandbox = query(usage.list_by_sandbox)

    async def get_organization(self, caller: Caller, name: str | None) -> OrganizationRecord:
        """By default, returns the caller's own. Only an operator learns whether another exists."""
        if name not in (None, caller.organization) and not caller.is_operator:
            raise NotFound(f"there is no organization {name}")
        return await self._database.run(organizations.get, name or caller.organization)

    async def create_organization(self, name: str, limits: dict[str, int | None]) -> OrganizationRecord:
        async with self._database.transaction() as connection:
            await organizations.insert(connection, name)
            return await organizations.update_limits(connection, name, limits)

    async def delete_organization(self, caller: Caller, name: str) -> None:
        async with self._database.transaction() as connection:
            organization = await organizations.get(connection, name)
            if name == DEFAULT:
                raise Conflict("the default organization cannot be deleted")
            await organizations.require_empty(connection, name, organization.id)
            for project in await organizations.list_projects(connection, organization.id):
                await _delete_project(connection, caller, project)
            await organizations.delete(connection, organization.id)

    async def delete_project(self, caller: Caller, organization_id: UUID, name: str) -> None:
        async with self._database.transaction() as connection:
            project = await organizations.get_project(connection, organization_id, name)
            if name == DEFAULT:
                raise Conflict("the default project cannot be deleted")
            await organizations.require_empty(connection, name, organization_id, project.id)
            await _delete_project(connection, caller, project)

    async def list_audit_events(
        self, caller: Caller, organization: str | None, wanted: AuditFilter, before: UUID | None, limit: int
    ) -> AuditPage:
        """An operator who names no organization gets the entries of all."""
        is_all = caller.is_operator and not organization
        owner = None if is_all else (await self.get_organization(caller, organization)).id
        await self._audit_log.flush()
        return await self._database.run(audit_events.list_page, owner, wanted, before, limit)


async def _delete_project(connection: Connection, caller: Caller, project: ProjectRecord) -> None:
    for key in await api_keys.list_for_project(connection, project.id):
        await revoke_key(connection, caller, key)
    await organizations.delete_project(connection, project.id)


async def revoke_key(connection: Connection, caller: Caller, key: ApiKeyRecord) -> None:
    if key.is_operator and not caller.is_operator:
        raise Forbidden(f"only an operator may revoke {key.name}, which is an operator's key")
    if (key.organization, key.project, key.name) == (DEFAULT, DEFAULT, LOCAL_KEY):
        raise Conflict("this is the installation's own key; replace its file and restart the server")
    await api_keys.delete(connection, key.id)
