"""The gateways of all the nodes."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from uuid import UUID

from space.control.db import sandboxes
from space.control.db.database import Connection, Database
from space.control.egress.gateway import Gateway
from space.control.fleet import ConnectedNode, Fleet
from space.control.records.sandboxes import SandboxRecord
from space.model.errors import Conflict, ServiceUnavailable
from space.settings import Settings
from space.tasks import Tasks


class Gateways:
    def __init__(self, settings: Settings, database: Database, fleet: Fleet, tasks: Tasks) -> None:
        self._settings = settings
        self._database = database
        self._fleet = fleet
        self._tasks = tasks
        self._of_node: dict[ConnectedNode, Gateway] = {}

    def of(self, node: ConnectedNode) -> Gateway:
        if node not in self._of_node:
            for removed in self._of_node.keys() - self._fleet.nodes.values():
                self._of_node.pop(removed).close()
            self._of_node[node] = Gateway(node, self._settings, self._database, self._tasks)
        return self._of_node[node]

    async def grant(self, sandbox: SandboxRecord) -> None:
        """Once this returns, the sandbox's stored policy and secrets are in force, wherever it runs."""
        with suppress(Conflict):  # It is on no node, or a lost one, which is told before it thaws.
            await self.of(await self._fleet.node_of(sandbox.id)).grant(sandbox)

    async def grant_users_of(self, organization_id: UUID, secret: str) -> None:
        """Updates the grants of the sandboxes that use a secret which has changed."""
        await self._grant_all(
            lambda connection: sandboxes.list_using_secret(connection, organization_id, secret)
        )

    async def grant_users_of_profile(self, name: str) -> None:
        await self._grant_all(lambda connection: sandboxes.list_using_profile(connection, name))

    async def _grant_all(self, find: Callable[[Connection], Awaitable[list[SandboxRecord]]]) -> None:
        try:
            users = await self._database.run(find)
            outcomes = await asyncio.gather(*map(self.grant, users), return_exceptions=True)
            for failure in filter(None, outcomes):
                raise failure
        except ServiceUnavailable:
            for node in self._fleet.reachable_nodes():
                self.of(node).resync_later()
            raise ServiceUnavailable(
                "the change is stored, but has not yet reached every running sandbox"
            ) from None

    async def collect(self, sandbox_id: str | None) -> None:
        """Brings the egress log up to date: that of the sandbox's node, or of the only host."""
        if sandbox_id or self._fleet.single_node:
            with suppress(Conflict):
                await self.of(await self._fleet.node_of(sandbox_id or "")).collect()
