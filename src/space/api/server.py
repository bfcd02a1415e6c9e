"""Serves the api on a socket that is already listening."""

import logging
import socket
from contextlib import AsyncExitStack
from functools import partial

import uvicorn

from space.api.app import create_app
from space.api.http_protocol import ApiServer, BoundedProtocol
from space.api.middleware.auth import Authorizer
from space.builds.builder import Builder
from space.control import bootstrap, gauges
from space.control.db import api_keys, schema
from space.control.db.database import Database
from space.model.errors import HostError
from space.model.limits import MAX_SOCKET_MESSAGE_BYTES
from space.model.tenancy import DEFAULT, LOCAL_KEY
from space.settings import Settings
from space.tasks import first_of
from space.telemetry.variables import Export
from space.tls import Tls

logger = logging.getLogger(__name__)


async def serve(settings: Settings, listener: socket.socket, operator_key: bytes | None) -> None:
    """`operator_key` is a fingerprint."""
    if not settings.database_url:
        raise HostError("setting database_url: an api needs one")
    async with AsyncExitStack() as stack:
        url = settings.database_url.get_secret_value()
        database = await stack.enter_async_context(Database.open(url, settings.installation.keyring_file))
        await schema.migrate(database)
        if operator_key:
            async with database.connection() as connection:
                await api_keys.upsert(connection, DEFAULT, DEFAULT, LOCAL_KEY, operator_key, is_operator=True)
        plane = await stack.enter_async_context(bootstrap.running(database, settings))
        builder, guard = await stack.enter_async_context(Builder.running(plane, settings)), Authorizer(plane)
        app = create_app(plane, builder, guard, settings)
        if Export.of().has_metrics:
            from space.telemetry.bridge import export_metrics

            export_metrics("api", partial(gauges.read, plane))
        tls = settings.tls_files and Tls(*settings.tls_files)
        config = uvicorn.Config(
            app,
            http=partial(BoundedProtocol, app.is_proxied),  # type: ignore[arg-type]
            ssl_context_factory=(lambda *_: tls.context) if tls else None,
            lifespan="off",
            ws="websockets-sansio",
            ws_max_size=MAX_SOCKET_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            # A client whose input is held up answers no ping, and is not gone.
            ws_ping_timeout=None,
            log_config=None,
            log_level="warning",  # Below that it logs each WebSocket's URL.
            access_log=False,
            proxy_headers=False,
            server_header=False,
            # Longer than clients keep a connection, so that they do not send on one that is closing.
            timeout_keep_alive=75,
            # Streams never end by themselves, and their readers can resume.
            timeout_graceful_shutdown=1,
        )
        loops = [guard.under_way.run()]
        if tls:
            loops.append(tls.keep_fresh())
        elif not settings.listen.is_loopback:
            logger.warning("listening on %s without TLS, so keys cross the network in clear", settings.listen)
        await first_of(ApiServer(config, builder.stop).serve([listener]), *loops)
