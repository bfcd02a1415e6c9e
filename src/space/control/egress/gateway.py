"""Keeps one node's gateway told what its sandboxes may do, and collects what they did."""

import asyncio
import logging
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from weakref import WeakValueDictionary

from space.control.db import egress_events, egress_profiles, node_assignments, secrets
from space.control.db.database import Database
from space.control.db.sandboxes import SandboxRecord
from space.control.egress.keyring import Keyring
from space.control.fleet import ConnectedNode
from space.model.egress.policy import CLOSED, Policy
from space.model.errors import Conflict, ServiceUnavailable, SpaceError
from space.rpc.gateway import GatewayClient, GatewayUnreachable, SandboxGrant
from space.settings import Settings
from space.tasks import Tasks

_BATCH_EVERY_S = 0.2
_RETRY_AFTER_S = 0.25

logger = logging.getLogger(__name__)


class Gateway:
    """Any api may tell it of a change. It remembers nothing across a restart, so one api looks after it."""

    def __init__(
        self,
        node: ConnectedNode,
        settings: Settings,
        database: Database,
        keyring: Callable[[], Keyring],
        tasks: Tasks,
    ) -> None:
        self._node = node
        self._settings = settings
        self._database = database
        self._keyring = keyring
        self._tasks = tasks
        self._links: dict[str, GatewayClient] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._keepers = 0
        self._moved: set[str] = set()
        self._linking = asyncio.Lock()
        self._is_stale = False
        self._mending: asyncio.Task[None] | None = None
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def look_after(self) -> None:
        """Tells it everything, now and whenever it restarts, and collects its log, until cancelled."""
        self._keepers += 1
        try:
            self.mend_later()
            await asyncio.Event().wait()
        finally:
            self._keepers -= 1
            for follower in () if self._keepers else self._followers.values():
                follower.cancel()

    async def grant(self, sandbox: SandboxRecord, *, is_new: bool = False, has_moved: bool = False) -> None:
        """One that has moved has another machine, and the gateway may still hold the last one's listeners."""
        if has_moved:
            self._moved.add(sandbox.id)
        try:
            await self._grant(sandbox, is_new)
        except ServiceUnavailable:
            self.mend_later()
            raise

    async def drop(self, sandbox: SandboxRecord) -> None:
        async with self._turns.setdefault(sandbox.id, asyncio.Lock()):
            with suppress(ServiceUnavailable):  # The observer drops it, then.
                await (await self._link(self._key(sandbox))).drop(sandbox.id)

    async def collect(self) -> None:
        with suppress(GatewayUnreachable):
            for key in self._keys():
                await self._collect(await self._link(key))

    async def reconcile(self, *, or_drop: bool = False) -> None:
        """With `or_drop`, a sandbox whose grant fails has no network until that is mended."""
        for key in self._keys():
            await self._link(key)
        async with self._database.connection() as connection:
            live = await node_assignments.live(connection, self._node.name)
        failure = None
        for sandbox in live:
            try:
                await self._grant(sandbox, False)
            except GatewayUnreachable:
                raise
            except SpaceError as error:  # One must not keep the rest from their network.
                logger.warning(
                    "cannot tell the gateway of %s: %s",
                    sandbox.id,
                    failure := error,
                    extra={"sandbox_id": sandbox.id},
                )
                if or_drop:
                    await (await self._link(self._key(sandbox))).drop(sandbox.id)
        await self.square(set())
        if failure:
            self.mend_later()

    async def square(self, running: set[str]) -> None:
        """Drops those that have ended, since their listeners keep a namespace and their grants secrets."""
        links = [await self._link(key) for key in self._keys()]
        served = {sandbox_id: link for link in links for sandbox_id in await link.sandboxes()}
        if running - served.keys():
            self.mend_later()
        if not served:
            return
        async with self._database.connection() as connection:
            if not (ended := await node_assignments.ended(connection, self._node.name, list(served))):
                return
            # One that is woken after the second look has a later grant, which the gateway keeps.
            revision = await connection.fetchval("SELECT nextval('grant_revisions')")
            ended = await node_assignments.ended(connection, self._node.name, ended)
        for sandbox_id in ended:
            await served[sandbox_id].drop(sandbox_id, revision)

    def mend_later(self) -> None:
        self._is_stale = True
        if not self._mending or self._mending.done():
            self._mending = self._tasks.start(self._mend(), f"gateway of {self._node.name}")

    def close(self) -> None:
        for task in (*self._followers.values(), *filter(None, [self._mending])):
            task.cancel()
        for link in self._links.values():
            link.close()

    async def _mend(self) -> None:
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
        link = await self._link(self._key(sandbox))
        # One at a time, since a sandbox's listeners can be had only once.
        async with self._turns.setdefault(sandbox.id, asyncio.Lock()):
            if has_moved := sandbox.id in self._moved:
                await link.drop(sandbox.id)
            self._moved.discard(sandbox.id)
            # Most sandboxes have no policy, and then their create need not wait for the database.
            # The rest read in turn: after a drop, the gateway has no later grant to prefer to a stale one.
            is_closed = is_new and not sandbox.network_policy
            grant = SandboxGrant(sandbox.id, 0, None, {}) if is_closed else await self._read(sandbox)
            if is_new or has_moved or not await link.grant(grant):
                with suppress(Conflict):  # It has ended, or has yet to start.
                    await link.introduce(grant)

    def _key(self, sandbox: SandboxRecord) -> str:
        settings = self._settings
        number = zlib.crc32(sandbox.id.encode()) % settings.gateway_processes
        return (
            f"{sandbox.organization_id}/{number}" if settings.gateway_separates_organizations else str(number)
        )

    def _keys(self) -> list[str]:
        if self._settings.gateway_separates_organizations:
            return [key for key, link in self._links.items() if not link.is_closed]
        return list(map(str, range(self._settings.gateway_processes)))

    async def _read(self, sandbox: SandboxRecord) -> SandboxGrant:
        async with self._database.connection() as connection:
            # Taken first: whoever makes a change after this read then gets a higher one.
            revision = await connection.fetchval("SELECT nextval('grant_revisions')")
            stored = await connection.fetchval(
                "SELECT network_policy FROM sandboxes WHERE id = $1", sandbox.id
            )
            policy = Policy.model_validate(stored) if stored else CLOSED
            names = policy.secret_names
            lists = (
                await egress_profiles.stored(connection, named) if (named := policy.egress.profiles) else {}
            )
            opened = await secrets.of_sandbox(connection, self._keyring(), sandbox, names) if names else {}
        return SandboxGrant(sandbox.id, revision, stored, opened, lists)

    async def _link(self, key: str) -> GatewayClient:
        if key not in self._links or self._links[key].is_closed:
            async with self._linking:
                if key not in self._links or self._links[key].is_closed:
                    self._links[key] = await self._node.open_gateway(key)
        # Whoever starts an organization's process follows it, since no other api knows of it.
        if (self._keepers or self._settings.gateway_separates_organizations) and key not in self._followers:
            self._followers[key] = self._tasks.start(self._follow(key, self._links[key]), f"gateway {key}")
        return self._links[key]

    async def _follow(self, key: str, link: GatewayClient) -> None:
        try:
            with suppress(GatewayUnreachable), closing(await self._node.open_gateway(key)) as waits:
                while True:
                    await waits.wait_events()
                    await asyncio.sleep(_BATCH_EVERY_S)
                    try:
                        await self._collect(link)
                    except GatewayUnreachable:
                        raise
                    except ServiceUnavailable:  # The database is away, and the gateway keeps the batch.
                        await asyncio.sleep(1)
                    if self._settings.gateway_separates_organizations and not await link.sandboxes():
                        break  # An organization's process ends once nobody wants it.
            link.close()
            self.mend_later()
        finally:
            del self._followers[key]

    async def _collect(self, link: GatewayClient) -> None:
        if (batch := await link.events()).tallies:
            async with self._database.transaction() as connection:
                is_new = await egress_events.write(connection, batch)
            if is_new:
                egress_events.count(batch)
            await link.acknowledge(batch.number)
