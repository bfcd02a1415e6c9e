"""Stores secrets, and binds them to hosts. Each change reaches the gateways before its method returns."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal
from uuid import UUID

from space.control.db import secrets
from space.control.db.database import Connection
from space.control.egress.gateways import Gateways
from space.control.records.callers import Caller, PageRequest
from space.control.records.sandboxes import SandboxRecord
from space.control.records.secrets import SecretLocation, SecretRecord, SecretValue
from space.control.services.base import Service, query
from space.control.services.sandboxes import SandboxService
from space.model.egress.credentials import SECRET_NAME_PATTERN, is_bound_to, may_go_in
from space.model.egress.policy import Policy
from space.model.errors import Conflict, Forbidden, InvalidRequest, NotFound
from space.model.tenancy import Role
from space.model.text import printable

E2B_ID_PREFIX = "sec_"

SecretScope = Literal["organization", "project", "sandbox"]


@dataclass(frozen=True)
class SecretRef:
    """A secret as a caller names it. The default scope is the project, or the given sandbox."""

    name: str
    scope: SecretScope | None
    sandbox_id: str | None


@dataclass
class SecretService(Service):
    _gateways: Gateways
    _sandboxes: SandboxService

    list_page = query(secrets.list_page)
    list_names = query(secrets.list_names)
    list_for_project = query(secrets.list_for_project)
    delete_inline = query(secrets.delete_inline)

    async def put(
        self, caller: Caller, ref: SecretRef, new: SecretValue, *, replace: bool, reinstate: bool | None
    ) -> tuple[SecretRecord, str | None]:
        """Also returns a warning, if this undoes a revocation and `reinstate` is None."""
        location, warning = await self._locate(caller, ref), None
        async with self._database.transaction() as connection:
            secret = await secrets.upsert(connection, location, new, caller.key_id)
            # After the write, which has waited for any other change to this name. An error undoes it.
            if secret.version > 1 and not replace:
                raise Conflict(f"there is already a secret named {ref.name}", reason="exists", field="name")
            may_be_revoked = secret.version == 1 and not reinstate
            if may_be_revoked and (revoked_at := await secrets.last_revoked_at(connection, location)):
                revoked = f"the secret {ref.name} was revoked on {revoked_at:%Y-%m-%d at %H:%M %Z}"
                if reinstate is False:
                    raise Conflict(revoked, reason="revoked", revoked_at=revoked_at.isoformat())
                warning = f"{revoked}; it is live again for every sandbox that names it"
            if not secret.hosts:
                raise InvalidRequest(
                    "give the hosts that the secret may be sent to, as `hosts` or with --host", field="hosts"
                )
        await self._update_gateways(secret)
        return secret, warning

    async def bind(
        self,
        caller: Caller,
        ref: SecretRef,
        hosts: list[str],
        headers: list[str] | None,
        query_parameters: list[str] | None,
    ) -> SecretRecord:
        location = await self._locate(caller, ref)
        secret = await self._database.run(
            secrets.bind, location, hosts, headers, query_parameters, caller.key_id
        )
        await self._update_gateways(secret)
        return secret

    async def set_rate_limit(self, caller: Caller, ref: SecretRef, per_minute: int | None) -> SecretRecord:
        """A member may not get more use out of a value than the key that stored it has allowed."""
        location = await self._locate(caller, ref)
        async with self._database.transaction() as connection:
            old = await secrets.lock(connection, location)
            is_looser = (per_minute or math.inf) > (old.rate_limit_per_minute or math.inf)
            if is_looser and caller.role is not Role.ADMIN and old.bound_by != caller.key_id:
                raise Forbidden(
                    f"another key stored the secret {ref.name}, so raising or removing its limit needs "
                    "the role admin, or a new value",
                    field="rate_limit_per_minute",
                )
            secret = await secrets.set_rate_limit(connection, old.id, per_minute)
        await self._update_gateways(secret)
        return secret

    async def delete(self, caller: Caller, ref: SecretRef) -> None:
        location = await self._locate(caller, ref)
        try:
            await self._database.run(secrets.delete, location)
        finally:  # Also when it is already gone, since this may be a retry.
            await self._update_gateways(location)

    async def get_in_project(self, caller: Caller, id_or_name: str) -> SecretRecord:
        return await self._database.run(_get_in_project, caller, id_or_name)

    async def put_in_project(
        self, caller: Caller, name: str, new: SecretValue, *, is_new: bool
    ) -> SecretRecord:
        """Stores a value without hosts, as E2B's SDKs do. An existing secret may be named by its id."""
        location = SecretLocation(caller.organization_id, caller.project_id, None, name)
        async with self._database.transaction() as connection:
            if not is_new:
                location = await _get_in_project(connection, caller, name)
            secret = await secrets.upsert(connection, location, new, caller.key_id)
            if is_new and secret.version > 1:
                raise Conflict(f"there is already a secret named {name}")
        await self._update_gateways(secret)
        return secret

    async def delete_in_project(self, caller: Caller, id_or_name: str) -> None:
        async with self._database.connection() as connection:
            secret = await _get_in_project(connection, caller, id_or_name)
            await secrets.delete(connection, secret)
        await self._update_gateways(secret)

    async def require_bindable(
        self, caller: Caller, sandbox: SandboxRecord | None, policy: Policy, names: set[str]
    ) -> None:
        """Refuses a policy whose uses of these secrets the gateway would refuse, even after `bind_own`."""
        async with self._database.connection() as connection:
            for secret in await secrets.resolve(connection, sandbox or caller, names):
                if secret.hosts or secret.bound_by != caller.key_id:
                    _require_bound(secret, policy)

    async def bind_own(self, caller: Caller, sandbox: SandboxRecord, policy: Policy, names: set[str]) -> None:
        """Binds those of the caller's secrets that have no hosts yet to the hosts in the sandbox's policy."""
        if not names:
            return
        async with self._database.transaction() as connection:
            unbound = [each for each in await secrets.resolve(connection, sandbox, names) if not each.hosts]
            for secret in unbound:
                hosts, headers = policy.hosts_of(secret.name), policy.headers_of(secret.name)
                await secrets.bind_if_own_and_unbound(connection, caller, secret.id, hosts, headers)
            # Another request may have bound one meanwhile.
            for secret in await secrets.resolve(connection, sandbox, names):
                _require_bound(secret, policy)
        for secret in unbound:
            await self._update_gateways(secret)

    async def store_inline(
        self, sandbox: SandboxRecord, inline: dict[str, SecretValue], *, is_in_policy: bool
    ) -> None:
        """Stores the header values that E2B's network rules write out.

        `is_in_policy` means that the sandbox's policy names them already, so its gateway needs them.
        """
        if not inline:
            return
        async with self._database.transaction() as connection:
            for name, secret in inline.items():
                location = SecretLocation(sandbox.organization_id, sandbox.project_id, sandbox.id, name)
                await secrets.upsert(connection, location, secret, None, is_inline=True)
        if is_in_policy:
            await self._gateways.grant(sandbox)

    async def read_inline(self, sandbox: SandboxRecord) -> dict[str, SecretValue]:
        """Returns the inline secrets that the sandbox's policy names, for its forks."""
        if not (names := sandbox.secret_names):
            return {}
        async with self._database.connection() as connection:
            names &= await secrets.list_inline_names(connection, sandbox.id)
            found = await secrets.decrypt_for_sandbox(connection, sandbox, names)
        return {name: SecretValue(each.value, each.hosts, each.headers) for name, each in found.items()}

    async def _locate(self, caller: Caller, ref: SecretRef) -> SecretLocation:
        if ref.scope and (ref.scope == "sandbox") != (ref.sandbox_id is not None):
            raise InvalidRequest(
                "sandbox_id goes with the scope sandbox, and with no other", field="sandbox_id"
            )
        if ref.scope == "organization" and caller.role is not Role.ADMIN:
            raise Forbidden(
                "every project uses the organization's secrets, so changing one needs the role admin"
            )
        if ref.sandbox_id is not None:
            sandbox = await self._sandboxes.get(caller, ref.sandbox_id)
            return SecretLocation(caller.organization_id, sandbox.project_id, sandbox.id, ref.name)
        project_id = None if ref.scope == "organization" else caller.project_id
        return SecretLocation(caller.organization_id, project_id, None, ref.name)

    async def _update_gateways(self, secret: SecretLocation) -> None:
        await self._gateways.grant_users_of(secret.organization_id, secret.name)


async def _get_in_project(connection: Connection, caller: Caller, id_or_name: str) -> SecretRecord:
    candidates = [id_or_name, id_or_name.lower()] if re.fullmatch(SECRET_NAME_PATTERN, id_or_name) else []
    if id_or_name.startswith(E2B_ID_PREFIX):
        with suppress(ValueError):
            candidates = [str(UUID(id_or_name.removeprefix(E2B_ID_PREFIX)))]
    for candidate in candidates:
        if found := await secrets.list_for_project(connection, caller, PageRequest(1), candidate):
            return found[0]
    raise NotFound(f"there is no secret {printable(id_or_name, 200)}")


def _require_bound(secret: SecretRecord, policy: Policy) -> None:
    name, hosts = secret.name, tuple(secret.hosts)
    missing = [f"--host {host}" for host in policy.hosts_of(name) if not is_bound_to(hosts, host, 443)]
    missing += [f"--header {each}" for each in policy.headers_of(name) if not may_go_in(secret.headers, each)]
    if missing:
        raise InvalidRequest(
            f"network.rules: the secret {name} is not bound to all that its rules name. "
            f"It needs {' '.join(missing)}, beside what `space secret ls` shows: "
            f"use `space secret set {name}`, or as an admin `space secret bind {name}`"
        )
