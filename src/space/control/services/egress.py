"""The operator's limits on network policies, egress profiles, and the egress log."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address

from space.control.db import egress_events, egress_profiles, sandboxes
from space.control.db.database import Connection
from space.control.egress.gateways import Gateways
from space.control.records.callers import Caller
from space.control.records.events import DeniedDestination, EgressEventRecord, EgressFilter
from space.control.services.base import Service
from space.model.egress.decision import ConnectionTarget, decide
from space.model.egress.destinations import Destination
from space.model.egress.policy import CLOSED, Policy, PolicyLimits
from space.model.errors import Conflict, SpaceError
from space.model.limits import MAX_DESTINATIONS
from space.model.mirrors import Mirrors


@dataclass
class EgressService(Service):
    _gateways: Gateways
    limits: PolicyLimits
    """Those of the settings, without the stored profiles."""
    mirrors: Mirrors

    async def admit(self, policy: Policy) -> None:
        await self._database.run(self.admit_in, policy)

    async def admit_in(self, connection: Connection, policy: Policy) -> None:
        """Refuses a policy that exceeds the operator's limits, within another service's transaction."""
        has_all = self.limits.profiles.keys() >= set(policy.egress.profiles)
        (self.limits if has_all else await self._read_limits(connection)).admit(policy)

    async def list_profiles(self) -> Mapping[str, Sequence[Destination]]:
        return (await self._database.run(self._read_limits)).profiles

    async def set_profile(
        self, name: str, allow: list[Destination], *, may_replace: bool, expected: list[Destination] | None
    ) -> None:
        self._require_not_a_setting(name)
        self.limits.admit(CLOSED.with_allowed(allow))
        async with self._database.transaction() as connection:
            stored = await egress_profiles.lock_and_find(connection, name)
            if stored is not None and not may_replace:
                raise Conflict(f"there is already a profile named {name}", field="name", reason="exists")
            if expected is not None and stored != expected:
                raise Conflict(f"the profile {name} has been changed or deleted", reason="changed")
            await egress_profiles.upsert(connection, name, allow)
        await self._gateways.grant_users_of_profile(name)

    async def delete_profile(self, name: str) -> None:
        self._require_not_a_setting(name)
        await self._database.run(egress_profiles.delete, name)
        await self._gateways.grant_users_of_profile(name)

    async def list_events(self, wanted: EgressFilter, last_id: int, limit: int) -> list[EgressEventRecord]:
        await self._gateways.collect(wanted.sandbox_id)
        return await self._database.run(egress_events.list_page, wanted, last_id, limit)

    async def list_denied(self, caller: Caller, sandbox_id: str) -> list[DeniedDestination]:
        """Returns the destinations that the sandbox was denied only because no rule allowed them."""
        await self._gateways.collect(sandbox_id)
        return await self._database.run(
            egress_events.list_denied_by_default, caller.organization_id, sandbox_id
        )

    async def suggest_policy(self, caller: Caller, sandbox_id: str) -> Policy:
        """Returns the sandbox's policy, plus the denied destinations that the operator's limits allow."""
        denied = await self.list_denied(caller, sandbox_id)
        async with self._database.connection() as connection:
            stored = await sandboxes.get_policy(connection, caller, sandbox_id)
            policy = stored.parse() if stored else CLOSED
            in_force = (await self._read_limits(connection)).effective(policy)
        added: dict[str, Destination] = {}
        for each in denied:
            address = None if each.name else ip_address(each.address or "0.0.0.0")
            target = ConnectionTarget(each.name or None, each.port, address)
            if not decide(in_force, self.limits, target).is_allowed:
                with suppress(ValueError, SpaceError):
                    entry = Destination.model_validate(str(target))
                    self.limits.admit(CLOSED.with_allowed([entry]))
                    added[str(entry)] = entry
        return policy.with_allowed(list(added.values())[: MAX_DESTINATIONS - len(policy.egress.allow)])

    async def _read_limits(self, connection: Connection) -> PolicyLimits:
        return self.limits.with_profiles(await egress_profiles.get_allow_lists(connection))

    def _require_not_a_setting(self, name: str) -> None:
        if name in self.limits.profiles:
            raise Conflict(f"the profile {name} comes from the server's settings; change it there")
