"""Makes connections to whichever of the URL's servers takes writes."""

import asyncio
import ssl
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakSet

import asyncpg

from space.control.db.url import DatabaseServer, DatabaseUrl
from space.model.errors import HostError

if TYPE_CHECKING:
    Session: TypeAlias = asyncpg.Connection[asyncpg.Record]
else:
    Session = asyncpg.Connection

_ANSWER_WITHIN_S = 15


class DatabaseAway(HostError):
    pass


_FAILURES = (OSError, UnicodeError, asyncpg.PostgresError, asyncpg.InterfaceError, DatabaseAway)


class Connector:
    def __init__(self, url: DatabaseUrl) -> None:
        self._url = url
        self._servers = list(url.servers)
        """The last that took writes is first."""
        self._sessions: WeakSet[Session] = WeakSet()

    async def connect(self, **options: Any) -> Session:
        tls = await asyncio.to_thread(self._url.tls)  # The system's authorities take a while to parse.
        failures = []
        # One at a time, since asyncpg would let a silent server use up the time of them all.
        for server in list(self._servers):
            try:
                session = await self._connect_to(server, tls, options)
            except _FAILURES as error:
                failures.append(error)
            else:
                self._servers.sort(key=lambda each: each != server)
                self._sessions.add(session)
                return session
        reasons = "; ".join(dict.fromkeys(str(error) or "it did not answer" for error in failures))
        is_unverified = any(isinstance(error, ssl.SSLCertVerificationError) for error in failures)
        raise DatabaseAway(
            f"cannot connect to the database: {reasons}", hint=self._how_to_verify() if is_unverified else ""
        )

    def end_all(self) -> None:
        """Closes every connection, since its server may have been replaced by another at the same address."""
        for session in list(self._sessions):
            session.terminate()

    async def refuse_transaction_pooling(self) -> None:
        """Behind such a pooler, notifications are lost and prepared statements fail, but only under load."""
        with ExitStack() as stack:
            sessions = []
            for _ in range(2):
                sessions.append(session := await self.connect(statement_cache_size=0))
                stack.callback(session.terminate)
                # RDS Proxy gives a client a session of its own once it listens.
                await session.execute("LISTEN space_probe", timeout=_ANSWER_WITHIN_S)
            # A pooler that reuses its latest backend gives both the same; one that takes turns, two to each.
            first, second = [{await _backend(session) for _ in range(3)} for session in sessions]
        if len(first) > 1 or len(second) > 1 or first == second:
            raise HostError(
                "setting database_url: it leads to a pooler in transaction mode, where LISTEN does not work",
                hint="Use the database's direct address, or a pooler in session mode."
                " At Neon, remove -pooler from the host; at Supabase, use port 5432.",
            )

    async def _connect_to(
        self, server: DatabaseServer, tls: ssl.SSLContext | str, options: dict[str, Any]
    ) -> Session:
        session: Session = await asyncpg.connect(
            self._url.for_driver(),
            host=server.host,
            port=server.port,
            ssl=False if server.is_socket else tls,  # type: ignore[arg-type]
            timeout=self._url.connect_timeout_s,
            **options,
        )
        try:
            if not await takes_writes(session):
                raise DatabaseAway("it is read-only, as a standby is")
        except BaseException:
            session.terminate()
            raise
        return session

    def _how_to_verify(self) -> str:
        hint = (
            "Use the host name in its certificate, and give your provider's authorities as sslrootcert=FILE."
        )
        if self._url.asks_for_channel_binding:
            return f"In place of channel_binding, Space checks the server's certificate. {hint}"
        return hint


async def takes_writes(session: Session) -> bool:
    """Asks by a query, since what a pooler reports at login may be true only of an earlier server."""
    # With no arguments this prepares no statement, which a pooler in transaction mode might not survive.
    query = "SELECT WHERE current_setting('transaction_read_only') = 'off'"
    return await session.execute(query, timeout=_ANSWER_WITHIN_S) == "SELECT 1"


async def _backend(session: Session) -> int:
    return int(await session.fetchval("SELECT pg_backend_pid()", timeout=_ANSWER_WITHIN_S))
