"""Connections to PostgreSQL."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import asyncpg

from space.model.errors import HostError, ServiceUnavailable

if TYPE_CHECKING:
    Connection: TypeAlias = asyncpg.pool.PoolConnectionProxy[asyncpg.Record]
else:
    Connection = asyncpg.Connection

_POOL_SIZE = 16
_WITHIN_S = 30
_OUTAGES = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,  # From an idle connection on which the server has said its last words.
)

logger = logging.getLogger(__name__)


class DatabaseAway(HostError):
    pass


class Database:
    def __init__(self, url: str, pool: "asyncpg.Pool[asyncpg.Record]") -> None:
        self._url = url
        self._pool = pool

    @classmethod
    @asynccontextmanager
    async def open(cls, url: str) -> AsyncIterator[Self]:
        try:
            pool = await asyncpg.create_pool(
                url,
                min_size=2,
                max_size=_POOL_SIZE,
                timeout=10,
                command_timeout=_WITHIN_S,
                init=_use_json,
                reset=_keep_as_is,
            )
        except ValueError:  # Its message may quote the password.
            raise HostError("database_url must look like postgresql://USER:PASSWORD@HOST:PORT/NAME") from None
        except (OSError, asyncpg.PostgresError) as error:
            raise DatabaseAway(
                f"cannot connect to the database: {str(error) or 'it did not answer'}"
            ) from None
        try:
            yield cls(url, pool)
        finally:
            pool.terminate()

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        try:
            async with self._pool.acquire(timeout=_WITHIN_S) as connection:
                yield connection
        except _OUTAGES as error:
            if isinstance(error, asyncpg.InterfaceError) and type(error) is not asyncpg.InterfaceError:
                raise  # The subclasses mean a fault in our query.
            logger.warning("the database is unavailable: %r", error)
            raise ServiceUnavailable("the database is unavailable") from error

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Connection]:
        async with self.connection() as connection, connection.transaction():
            yield connection

    async def listen(self, channel: str, on_notice: Callable[[str], None]) -> None:
        """Runs until cancelled. Notices are lost while the database is away, so they can only be hints."""
        while True:
            try:
                await self._listen_until_lost(channel, on_notice)
            except (*_OUTAGES, asyncpg.PostgresError) as error:
                logger.warning("cannot listen to the database: %r", error)
            await asyncio.sleep(1)

    async def _listen_until_lost(self, channel: str, on_notice: Callable[[str], None]) -> None:
        connection = await asyncpg.connect(self._url, timeout=10)
        try:
            lost = asyncio.Event()
            connection.add_termination_listener(lambda _: lost.set())
            await connection.add_listener(channel, lambda _, _pid, _channel, payload: on_notice(str(payload)))
            await lost.wait()
        finally:
            connection.terminate()


async def _use_json(connection: Any) -> None:
    # Binary, which is the text after a version byte: asyncpg reads whole rows in no other format.
    await connection.set_type_codec(
        "jsonb",
        encoder=lambda value: b"\x01" + json.dumps(value).encode(),
        decoder=lambda raw: json.loads(raw[1:]),
        schema="pg_catalog",
        format="binary",
    )


async def _keep_as_is(connection: Any) -> None:
    """No query here changes a session's state, so the usual reset would be a wasted round trip."""
