"""Keeps each of the gateway's processes told what its sandboxes may do, and collects what they did."""

import asyncio
import logging
import socket
import zlib
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from uuid import UUID
from weakref import WeakValueDictionary

from space.control import sandboxes
from space.control.database import Database
from space.control.egress import audit, secrets
from space.control.egress.keyring import Keyring
from space.control.sandboxes import Sandbox
from space.model.egress.policy import Policy
from space.model.errors import Conflict, ServiceUnavailable, SpaceError
from space.rpc.gateway import GatewayUnreachable, Grant, ProcessClient
from space.settings import Settings
from space.tasks import Tasks

_BATCH_EVERY_S = 0.2

logger = logging.getLogger(__name__)


@dataclass
class _Link:
    calls: ProcessClient
    waits: ProcessClient
    collecting: asyncio.Lock = field(default_factory=asyncio.Lock)
    sandbox_ids: set[str] = field(default_factory=set)

    def close(self) -> None:
        self.calls.close()
        self.waits.close()


class Gateways:
    """The gateway remembers nothing across a restart, so each new link starts by telling it everything."""

    def __init__(
        self,
        settings: Settings,
        database: Database,
        listen: Callable[[str], Awaitable[list[socket.socket]]],
        tasks: Tasks,
    ) -> None:
        self._settings = settings
        self._database = database
        self._listen = listen
        self._tasks = tasks
        self._links: dict[str, _Link] = {}
        self._moved: set[str] = set()
        self._linking = asyncio.Lock()
        self._is_stale = asyncio.Event()
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def keyring(self) -> Keyring:
        """Read anew each time, so that a rotation needs no restart."""
        return Keyring.read(self._settings.installation.keyring_file)

    async def run(self) -> None:
        while True:
            self._is_stale.clear()
            try:
                await self._reconcile()
            except Exception as error:
                if not isinstance(error, ServiceUnavailable):
                    logger.exception("cannot bring the gateway up to date")
                self._is_stale.set()
            await self._is_stale.wait()
            await asyncio.sleep(0.25)

    async def grant(self, sandbox: Sandbox, *, is_new: bool = False, has_moved: bool = False) -> None:
        """Once this returns, the sandbox's stored policy and secrets are in force.

        One that has moved has another machine, and the gateway may still hold the last one's listeners.
        """
        if has_moved:
            self._moved.add(sandbox.id)
        try:
            await self._grant(sandbox, is_new)
        except ServiceUnavailable:
            self._is_stale.set()
            raise

    async def _grant(self, sandbox: Sandbox, is_new: bool) -> None:
        link = await self._link(self._key(sandbox))
        # One at a time, since a sandbox's listeners can be had only once.
        async with self._turns.setdefault(sandbox.id, asyncio.Lock()):
            if (has_moved := sandbox.id in self._moved) and sandbox.id in link.sandbox_ids:
                await link.calls.drop(sandbox.id)
            self._moved.discard(sandbox.id)
            # Most sandboxes have no policy, and then their create need not wait for the database.
            # The rest read in turn: after a drop, the gateway has no later grant to prefer to a stale one.
            is_closed = is_new and not sandbox.network_policy
            grant = Grant(sandbox.id, 0, None, {}) if is_closed else await self._read(sandbox)
            link.sandbox_ids.add(sandbox.id)
            if is_new or has_moved or not await link.calls.grant(grant):
                with ExitStack() as opened, suppress(Conflict):  # It has ended, or has yet to start.
                    listeners = [
                        opened.enter_context(listener) for listener in await self._listen(sandbox.id)
                    ]
                    await link.calls.grant(grant, listeners)

    async def grant_users_of(self, organization_id: UUID, secret: str) -> None:
        """After a change to a secret."""
        try:
            async with self._database.connection() as connection:
                users = await sandboxes.using_secret(connection, organization_id, secret)
            outcomes = await asyncio.gather(*map(self.grant, users), return_exceptions=True)
            for failure in filter(None, outcomes):
                raise failure
        except ServiceUnavailable:
            self._is_stale.set()
            raise ServiceUnavailable(
                "the change is stored, but has not yet reached every running sandbox"
            ) from None

    async def drop(self, sandbox_id: str) -> None:
        async with self._turns.setdefault(sandbox_id, asyncio.Lock()):
            await self._drop(sandbox_id)

    async def _drop(self, sandbox_id: str) -> None:
        for link in list(self._links.values()):
            if sandbox_id in link.sandbox_ids:
                with suppress(ServiceUnavailable):  # The next link drops it, then.
                    await link.calls.drop(sandbox_id)
                link.sandbox_ids.discard(sandbox_id)

    async def collect(self) -> None:
        """Brings the audit log up to this moment, as far as the gateway can be reached."""
        for link in list(self._links.values()):
            with suppress(GatewayUnreachable):
                await self._collect(link)

    def _key(self, sandbox: Sandbox) -> str:
        settings = self._settings
        number = zlib.crc32(sandbox.id.encode()) % settings.gateway_processes
        return (
            f"{sandbox.organization_id}/{number}" if settings.gateway_separates_organizations else str(number)
        )

    async def _read(self, sandbox: Sandbox) -> Grant:
        async with self._database.connection() as connection:
            # Taken first: whoever makes a change after this read then gets a higher one.
            revision = await connection.fetchval("SELECT nextval('grant_revisions')")
            stored = await connection.fetchval(
                "SELECT network_policy FROM sandboxes WHERE id = $1", sandbox.id
            )
            names = Policy.model_validate(stored).secret_names if stored else set()
            opened = await secrets.of_sandbox(connection, self.keyring(), sandbox, names) if names else {}
        return Grant(sandbox.id, revision, stored, opened)

    async def _link(self, key: str) -> _Link:
        if key not in self._links:
            async with self._linking:
                if key not in self._links:
                    path = self._settings.installation.gateway_socket
                    with ExitStack() as undo:
                        calls = await ProcessClient.open(path, key)
                        undo.callback(calls.close)
                        link = _Link(calls, await ProcessClient.open(path, key))
                        undo.callback(link.close)
                        link.sandbox_ids.update(await calls.sandboxes())
                        undo.pop_all()
                    self._links[key] = link
                    self._tasks.start(self._follow(key, link), f"gateway {key}")
        return self._links[key]

    async def _reconcile(self) -> None:
        if not self._settings.gateway_separates_organizations:
            await asyncio.gather(
                *(self._link(str(number)) for number in range(self._settings.gateway_processes))
            )
        async with self._database.connection() as connection:
            live = await sandboxes.live(connection)
        for sandbox in live:
            try:
                await self.grant(sandbox)
            except SpaceError as error:  # One must not keep the rest from their network.
                logger.warning("cannot tell the gateway of %s: %s", sandbox.id, error)
                self._is_stale.set()
        await self.drop_ended()

    async def drop_ended(self) -> None:
        """A sandbox's listeners would keep its namespace, and the gateway its secrets."""
        served = [sandbox_id for link in self._links.values() for sandbox_id in link.sandbox_ids]
        async with self._database.connection() as connection:
            ended = await sandboxes.ended(connection, served)
        for sandbox_id in ended:
            async with self._turns.setdefault(sandbox_id, asyncio.Lock()):
                async with self._database.connection() as connection:
                    is_still_ended = await sandboxes.ended(
                        connection, [sandbox_id]
                    )  # It may have been woken.
                if is_still_ended:
                    await self._drop(sandbox_id)

    async def _follow(self, key: str, link: _Link) -> None:
        try:
            with suppress(GatewayUnreachable):
                while True:
                    await link.waits.wait_events()
                    await asyncio.sleep(_BATCH_EVERY_S)
                    try:
                        await self._collect(link)
                    except GatewayUnreachable:
                        raise
                    except ServiceUnavailable:  # The database is away, and the gateway keeps the batch.
                        await asyncio.sleep(1)
                    if self._settings.gateway_separates_organizations and not link.sandbox_ids:
                        return  # An organization's process ends once nobody wants it.
        finally:
            del self._links[key]
            link.close()
            self._is_stale.set()

    async def _collect(self, link: _Link) -> None:
        async with link.collecting:
            if tallies := await link.calls.events():
                async with self._database.transaction() as connection:
                    await audit.write(connection, tallies)
                await link.calls.acknowledge()
