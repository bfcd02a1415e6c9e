"""A second API server for a running installation, in the test's own process.

It runs no background loop. So every statement is a request's own, and nothing is written behind until the
test says so, as if the server had crashed.
"""

import asyncio
import os
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from unittest import mock

import httpx

from space.api.app import create_app
from space.control.activity import ActivityTracker
from space.control.db.database import Database
from space.control.egress.gateways import Gateways
from space.control.fleet import OneHost
from space.control.notifications import Notifications
from space.control.reconciler.loop import RemoteDriver
from space.control.services.container import Services
from space.host import postgres
from space.settings import load_settings
from space.tasks import Tasks

READ, ASYNCHRONOUS, DURABLE = "read", "asynchronous commit", "durable commit"

_KIND = f"""
    SELECT CASE WHEN pg_current_xact_id_if_assigned() IS NULL THEN '{READ}'
    WHEN current_setting('synchronous_commit') = 'off' THEN '{ASYNCHRONOUS}' ELSE '{DURABLE}' END
"""


class _RecordingDatabase(Database):
    """Asks PostgreSQL how each use of a connection will commit, and records that for each statement."""

    statements: list[str]

    @asynccontextmanager
    async def connection(self):
        async with super().connection() as connection, connection.transaction():
            logged = []
            with connection.query_logger(lambda query: logged.append(query)):
                yield connection
            self.statements += [await connection.fetchval(_KIND)] * len(logged)


class Replica:
    def __init__(self, run, database, services, http):
        self.run, self.services = run, services
        self._database, self._http = database, http

    def request(self, method, path, **options):
        return self.run(self._http.request(method, path, **options))

    def statements_of(self, method, path, **options):
        """Returns the kind of each statement that a successful request runs."""
        self._database.statements = []
        response = self.request(method, path, **options)
        assert response.is_success, response.text
        return self._database.statements[:]


@contextmanager
def replica_of(server):
    with mock.patch.dict(os.environ, server.env, clear=True):
        settings = load_settings()

    async def start():
        opening = _RecordingDatabase.open(postgres.url(server.installation), server.installation.keyring_file)
        database, tasks = await stack.enter_async_context(opening), Tasks()
        database.statements = []
        stack.push_async_callback(tasks.aclose)
        await (fleet := OneHost(database, settings)).wait_worker()
        services = Services(
            database,
            settings,
            Notifications(database),
            ActivityTracker(is_shared=True),
            fleet,
            RemoteDriver(database, tasks),
            Gateways(settings, database, fleet, tasks),
        )
        http = httpx.AsyncClient(
            transport=httpx.ASGITransport(create_app(services, None, settings)),
            base_url="http://localhost",
            headers={"Authorization": f"Bearer {server.api_key}"},
        )
        return Replica(runner.run, database, services, await stack.enter_async_context(http))

    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        try:
            yield runner.run(start())
        finally:
            runner.run(stack.aclose())
