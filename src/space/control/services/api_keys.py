"""Creates, checks and revokes API keys, and signs browsers in to the console with them."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from space.control.audit_log import AuditSubject
from space.control.db import api_keys, organizations
from space.control.notifications import Notifications, Subscription
from space.control.records.callers import Caller
from space.control.records.tenancy import KEY_REVOKED, ApiKeyRecord
from space.control.services.base import Service, query
from space.control.services.tenancy import TenancyService, revoke_key
from space.model.errors import Forbidden
from space.model.tenancy import Role


@dataclass(frozen=True)
class ApiKeyRequest:
    organization: str | None
    project: str
    name: str
    role: Role
    is_operator: bool
    lifetime_s: float | None


@dataclass
class ApiKeyService(Service):
    _notifications: Notifications
    _tenancy: TenancyService

    authenticate = query(api_keys.authenticate)
    authenticate_for_sandbox = query(api_keys.authenticate_for_sandbox)
    require_valid = query(api_keys.require_valid)
    list_page = query(api_keys.list_page)
    redeem_sign_in_code = query(api_keys.redeem_sign_in_code)

    async def create(
        self, caller: Caller, request: ApiKeyRequest, subject: AuditSubject
    ) -> tuple[ApiKeyRecord, str]:
        """Returns the key and its secret."""
        caller.require_api_key()
        if request.is_operator and not caller.is_operator:
            raise Forbidden("only an operator may make an operator's key", field="is_operator")
        owner = await self._tenancy.get_organization(caller, request.organization)
        rights = f"{request.role}, operator" if request.is_operator else request.role
        subject.set(f"{request.project}/{request.name}: {rights}", owner.id)
        async with self._database.transaction() as connection:
            await api_keys.lock_valid(connection, caller)
            project = await organizations.get_project(connection, owner.id, request.project)
            return await api_keys.insert(
                connection, project.id, request.name, request.role, request.is_operator, request.lifetime_s
            )

    async def revoke(self, caller: Caller, key_id: UUID, subject: AuditSubject) -> None:
        async with self._database.transaction() as connection:
            key = await api_keys.get(connection, caller, key_id)
            subject.set(f"{key.project}/{key.name}", key.organization_id)
            await revoke_key(connection, caller, key)

    def subscribe_to_revocations(self) -> AbstractContextManager[Subscription]:
        return self._notifications.subscribe(KEY_REVOKED)

    async def create_sign_in_code(self, caller: Caller) -> tuple[str, datetime]:
        caller.require_api_key()
        return await self._database.run(api_keys.insert_sign_in_code, caller)

    async def sign_out(self, caller: Caller) -> None:
        if caller.is_console:
            async with self._database.transaction() as connection:
                await api_keys.delete_sign_in(connection, caller)
