"""Connections to PostgreSQL."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeAlias, TypeVar, cast
from uuid import UUID

import asyncpg

from space.control.db.connector import Connector, DatabaseAway, Session, takes_writes
from space.control.db.url import DatabaseUrl
from space.control.keyring import Keyring
from space.model.errors import HostError, ServiceUnavailable
from space.model.object_keys import ObjectKeys
from space.tasks import first_of

if TYPE_CHECKING:
    Connection: TypeAlias = asyncpg.pool.PoolConnectionProxy[asyncpg.Record]
else:
    Connection = asyncpg.Connection

P = ParamSpec("P")
T = TypeVar("T")

_POOL_SIZE = 16
_WITHIN_S = 30
_CHECK_EVERY_S = 10
_OUTAGES = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,  # From an idle connection on which the server has sent a fatal error.
)

logger = logging.getLogger(__name__)


class _PooledSession(Session):
    keyring_file: Path | None


def keyring_of(connection: Connection) -> Keyring:
    """Returns the keyring for the encrypted columns."""
    return _read_keyring(cast(_PooledSession, connection).keyring_file)


def _read_keyring(path: Path | None) -> Keyring:
    """Reads the file each time, so that a rotation needs no restart."""
    if not path:
        raise HostError("the database was opened without its keyring")
    return Keyring.read(path)


class Database:
    def __init__(
        self, connector: Connector, pool: "asyncpg.Pool[asyncpg.Record]", keyring_file: Path | None
    ) -> None:
        self._keyring_file = keyring_file
        self._connector = connector
        self._pool = pool
        self.keys_in_use: list[str] = []
        """The id of the key of each `saving` in progress."""

    @classmethod
    @asynccontextmanager
    async def open(cls, url: str, keyring_file: Path | None = None) -> AsyncIterator[Self]:
        connector = Connector(parsed := DatabaseUrl.parse(url))
        if parsed.asks_for_channel_binding:
            logger.info("in place of channel_binding=require, connecting with sslmode=verify-full")
        try:
            await connector.refuse_transaction_pooling()
        except (*_OUTAGES, asyncpg.PostgresError) as error:
            raise DatabaseAway(f"cannot use the database: {str(error) or 'it did not answer'}") from None

        async def connect(*_: object, **options: Any) -> Session:
            try:
                session = cast(_PooledSession, await connector.connect(**options))
            except HostError as error:
                logger.warning("%s", error.message)
                raise ServiceUnavailable("the database is unavailable") from None
            session.keyring_file = keyring_file
            return session

        pool = await asyncpg.create_pool(
            min_size=0,  # Or the pool would connect by itself, and log a traceback during each outage.
            max_size=_POOL_SIZE,
            command_timeout=_WITHIN_S,
            connect=connect,
            connection_class=_PooledSession,
            init=_use_json,
            reset=_skip_reset,
        )
        try:
            yield cls(connector, pool, keyring_file)
        finally:
            pool.terminate()

    def keyring(self) -> Keyring:
        return _read_keyring(self._keyring_file)

    @contextmanager
    def saving(self, owner: UUID) -> Iterator[ObjectKeys]:
        """Gives the keys for a write to the object store outside an operation or a build. A rotation waits
        for it.
        """
        keys = self.keyring().object_keys(owner)
        self.keys_in_use.append(keys.current)
        try:
            yield keys
        finally:
            self.keys_in_use.remove(keys.current)

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        try:
            async with self._pool.acquire(timeout=_WITHIN_S) as connection:
                yield connection
        except _OUTAGES as error:
            if isinstance(error, asyncpg.InterfaceError) and type(error) is not asyncpg.InterfaceError:
                raise  # The subclasses mean a fault in our query.
            if isinstance(error, asyncpg.ReadOnlySQLTransactionError):
                self._connector.end_all()
            logger.warning("the database is unavailable: %r", error)
            raise ServiceUnavailable("the database is unavailable") from error

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Connection]:
        async with self.connection() as connection, connection.transaction():
            yield connection

    async def run(
        self, query: Callable[Concatenate[Connection, P], Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls one query function, outside a transaction."""
        async with self.connection() as connection:
            return await query(connection, *args, **kwargs)

    async def now(self) -> datetime:
        """Returns the time by the database's clock."""
        async with self.connection() as connection:
            now: datetime = await connection.fetchval("SELECT now()")
        return now

    async def listen(self, channel: str, on_notification: Callable[[str], None]) -> None:
        """Runs until cancelled. Notifications are lost while the database is unavailable, so they are only
        hints.
        """
        while True:
            try:
                await self._listen_until_lost(channel, on_notification)
            except (*_OUTAGES, asyncpg.PostgresError, HostError) as error:
                logger.warning("cannot listen to the database: %r", error)
            await asyncio.sleep(1)

    async def _listen_until_lost(self, channel: str, on_notification: Callable[[str], None]) -> None:
        session = await self._connector.connect()
        try:
            lost = asyncio.Event()
            session.add_termination_listener(lambda _: lost.set())
            await session.add_listener(
                channel, lambda _, _pid, _channel, payload: on_notification(str(payload))
            )
            while not lost.is_set():
                await first_of(lost.wait(), asyncio.sleep(_CHECK_EVERY_S))
                # A server that has been demoted, or has vanished, need not close its connections.
                if not lost.is_set() and not await _is_primary(session):
                    logger.warning("the database is read-only or silent; connecting anew")
                    self._connector.end_all()
                    return
        finally:
            session.terminate()


async def _is_primary(session: Session) -> bool:
    with suppress(TimeoutError):
        return await takes_writes(session)
    return False


def record_to_json(record: Any) -> object:
    """A record in a jsonb column is stored as its fields, unless it has an `encode` of its own."""
    return record.encode() if hasattr(record, "encode") else asdict(record)


async def _use_json(connection: Any) -> None:
    # Binary, which is the text after a version byte: asyncpg reads whole rows in no other format.
    await connection.set_type_codec(
        "jsonb",
        encoder=lambda value: b"\x01" + json.dumps(value, default=record_to_json).encode(),
        decoder=lambda raw: json.loads(raw[1:]),
        schema="pg_catalog",
        format="binary",
    )


async def _skip_reset(connection: Any) -> None:
    """No query here changes a session's state, so the usual reset would be a wasted round trip."""
