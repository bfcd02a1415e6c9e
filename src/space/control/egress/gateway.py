"""Sends one node's gateway its sandboxes' policies and secrets, and collects its egress log."""

import asyncio
import logging
import zlib
from contextlib import closing, suppress
from dataclasses import dataclass
from weakref import WeakValueDictionary

from space.control.db import egress_events, egress_profiles, node_assignments, sandboxes, secrets
from space.control.db.database import Database
from space.control.fleet import ConnectedNode
from space.control.records.sandboxes import SandboxRecord
from space.model.egress.policy import CLOSED
from space.model.errors import Conflict, ServiceUnavailable, SpaceError
from space.rpc.gateway import (
    AcknowledgeEvents,
    Drop,
    GatewayClient,
    GatewayEventBatch,
    GatewayUnreachable,
    Grant,
    ListSandboxes,
    ReadEvents,
    SandboxGrant,
    WaitEvents,
)
from space.settings import Settings
from space.tasks import Tasks
from space.telemetry import metrics

_BATCH_EVERY_S = 0.2
_RETRY_AFTER_S = 0.25

logger = logging.getLogger(__name__)


@dataclass
class Gateway:
    """Any api may send it a change. It loses its state at a restart, so the node's api resends that."""

    _node: ConnectedNode
    _settings: Settings
    _database: Database
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._clients: dict[str, GatewayClient] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._owners = 0
        self._moved: set[str] = set()
        self._connecting = asyncio.Lock()
        self._is_stale = False
        self._resync_task: asyncio.Task[None] | None = None
        self._sandbox_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self) -> None:
        """Sends every grant, now and whenever the gateway restarts, and collects its log."""
        self._owners += 1
        try:
            self.resync_later()
            await asyncio.Event().wait()
        finally:
            self._owners -= 1
            for follower in () if self._owners else self._followers.values():
                follower.cancel()

    async def grant(self, sandbox: SandboxRecord, *, is_new: bool = False, has_moved: bool = False) -> None:
        """`has_moved` means a new machine: the gateway may still hold the previous machine's listeners."""
        if has_moved:
            self._moved.add(sandbox.id)
        try:
            await self._grant(sandbox, is_new)
        except ServiceUnavailable:
            self.resync_later()
            raise

    async def drop(self, sandbox: SandboxRecord) -> None:
        async with self._sandbox_locks.setdefault(sandbox.id, asyncio.Lock()):
            with suppress(ServiceUnavailable):  # The observer drops it, then.
                await (await self._connect(self._key(sandbox))).call(Drop(sandbox.id))

    async def collect(self) -> None:
        """Stores the events that the gateway has recorded so far."""
        with suppress(GatewayUnreachable):
            for key in self._keys():
                # The first batch may be one that another reader is still storing, without the latest events.
                if await self._collect(client := await self._connect(key)):
                    await self._collect(client)

    async def reconcile(self, *, or_drop: bool = False) -> None:
        """Sends every grant. With `or_drop`, a sandbox whose grant fails has no network until a retry
        works.
        """
        for key in self._keys():
            await self._connect(key)
        live = await self._database.run(node_assignments.list_live, self._node.name)
        failure = None
        for sandbox in live:
            try:
                await self._grant(sandbox, False)
            except GatewayUnreachable:
                raise
            except SpaceError as error:  # One must not keep the rest from their network.
                logger.warning(
                    "cannot send the gateway the grant of %s: %s",
                    sandbox.id,
                    failure := error,
                    extra={"sandbox_id": sandbox.id},
                )
                if or_drop:
                    await (await self._connect(self._key(sandbox))).call(Drop(sandbox.id))
        await self.drop_ended(set())
        if failure:
            self.resync_later()

    async def drop_ended(self, running: set[str]) -> None:
        """Drops the sandboxes that have ended, since their listeners hold a namespace and their grants
        secrets.
        """
        clients = [await self._connect(key) for key in self._keys()]
        served = {
            sandbox_id: client for client in clients for sandbox_id in await client.call(ListSandboxes())
        }
        if running - served.keys():
            self.resync_later()
        if not served:
            return
        async with self._database.connection() as connection:
            if not (ended := await node_assignments.filter_ended(connection, self._node.name, list(served))):
                return
            # One that is woken after the second look has a later grant, which the gateway keeps.
            revision = await sandboxes.next_grant_revision(connection)
            ended = await node_assignments.filter_ended(connection, self._node.name, ended)
        for sandbox_id in ended:
            await served[sandbox_id].call(Drop(sandbox_id, revision))

    def resync_later(self) -> None:
        self._is_stale = True
        if not self._resync_task or self._resync_task.done():
            self._resync_task = self._tasks.start(self._resync(), f"gateway of {self._node.name}")

    def close(self) -> None:
        for task in (*self._followers.values(), *filter(None, [self._resync_task])):
            task.cancel()
        for client in self._clients.values():
            client.close()

    async def _resync(self) -> None:
        while self._is_stale and not self._node.record.is_lost:
            self._is_stale = False
            try:
                await self.reconcile()
            except Exception as error:
                if not isinstance(error, ServiceUnavailable):
                    logger.exception("cannot bring the gateway up to date")
                self._is_stale = True
            await asyncio.sleep(_RETRY_AFTER_S)

    async def _grant(self, sandbox: SandboxRecord, is_new: bool) -> None:
        client = await self._connect(self._key(sandbox))
        # One at a time, since a sandbox's listeners can be had only once.
        async with self._sandbox_locks.setdefault(sandbox.id, asyncio.Lock()):
            if has_moved := sandbox.id in self._moved:
                await client.call(Drop(sandbox.id))
            self._moved.discard(sandbox.id)
            # Most sandboxes have no policy, and then their create need not wait for the database.
            # The rest read in turn: after a drop, the gateway has no later grant to prefer to a stale one.
            is_closed = is_new and not sandbox.network_policy
            grant = SandboxGrant(sandbox.id, 0, None, {}) if is_closed else await self._read(sandbox)
            if is_new or has_moved or not await client.call(Grant(grant)):
                with suppress(Conflict):  # It has ended, or has yet to start.
                    await client.introduce(grant)

    def _key(self, sandbox: SandboxRecord) -> str:
        settings = self._settings
        number = zlib.crc32(sandbox.id.encode()) % settings.gateway_processes
        return (
            f"{sandbox.organization_id}/{number}" if settings.gateway_separates_organizations else str(number)
        )

    def _keys(self) -> list[str]:
        if self._settings.gateway_separates_organizations:
            return [key for key, client in self._clients.items() if not client.is_closed]
        return list(map(str, range(self._settings.gateway_processes)))

    async def _read(self, sandbox: SandboxRecord) -> SandboxGrant:
        async with self._database.connection() as connection:
            # Taken first: whoever makes a change after this read then gets a higher one.
            revision = await sandboxes.next_grant_revision(connection)
            stored = await sandboxes.find_policy(connection, sandbox.id)
            policy = stored.parse() if stored else CLOSED
            names, profiles = policy.secret_names, policy.egress.profiles
            allow_lists = await egress_profiles.get_allow_lists(connection, profiles) if profiles else {}
            granted = await secrets.decrypt_for_sandbox(connection, sandbox, names) if names else {}
        return SandboxGrant(sandbox.id, revision, stored.document if stored else None, granted, allow_lists)

    async def _connect(self, key: str) -> GatewayClient:
        if key not in self._clients or self._clients[key].is_closed:
            async with self._connecting:
                if key not in self._clients or self._clients[key].is_closed:
                    self._clients[key] = await self._node.open_gateway(key)
        # Whoever starts an organization's process follows it, since no other api knows of it.
        if (self._owners or self._settings.gateway_separates_organizations) and key not in self._followers:
            self._followers[key] = self._tasks.start(self._follow(key, self._clients[key]), f"gateway {key}")
        return self._clients[key]

    async def _follow(self, key: str, client: GatewayClient) -> None:
        try:
            with suppress(GatewayUnreachable), closing(await self._node.open_gateway(key)) as waits:
                while True:
                    await waits.call(WaitEvents())
                    await asyncio.sleep(_BATCH_EVERY_S)
                    try:
                        await self._collect(client)
                    except GatewayUnreachable:
                        raise
                    except ServiceUnavailable:  # The database is unavailable. The gateway keeps the batch.
                        await asyncio.sleep(1)
                    if self._settings.gateway_separates_organizations and not await client.call(
                        ListSandboxes()
                    ):
                        break  # An organization's process ends once nobody wants it.
            client.close()
            self.resync_later()
        finally:
            del self._followers[key]

    async def _collect(self, client: GatewayClient) -> bool:
        """Stores one batch. Returns whether there was one."""
        if (batch := await client.call(ReadEvents())).tallies:
            async with self._database.transaction() as connection:
                is_new = await egress_events.insert_batch(connection, batch)
            if is_new:
                _count_in_metrics(batch)
            await client.call(AcknowledgeEvents(batch.number))
        return bool(batch.tallies)


def _count_in_metrics(batch: GatewayEventBatch) -> None:
    for tally in batch.tallies:
        decision = "allow" if tally.event.is_allowed else "deny"
        metrics.EGRESS.labels(tally.event.kind, decision, tally.event.ground).inc(tally.count)
