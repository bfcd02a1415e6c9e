"""Serves the api on a socket that is already listening."""

import logging
import socket
from functools import partial

import uvicorn

from space.api.app import create_app
from space.api.http_protocol import ApiServer, BoundedProtocol
from space.builds.builder import Builder
from space.control import bootstrap
from space.model.limits import MAX_SOCKET_MESSAGE_BYTES
from space.settings import Settings
from space.tasks import first_of
from space.telemetry.variables import Export
from space.tls import ServerCertificate

logger = logging.getLogger(__name__)


async def serve(settings: Settings, listener: socket.socket, operator_key: bytes | None) -> None:
    """`operator_key` is the fingerprint of the installation's own API key."""
    async with (
        bootstrap.running(settings, operator_key) as services,
        Builder.running(services, settings) as builder,
    ):
        app = create_app(services, builder, settings)
        if Export.of().has_metrics:
            from space.telemetry.bridge import export_metrics

            export_metrics("api", services.gauges.read)
        tls = settings.tls_files and ServerCertificate(*settings.tls_files)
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
        loops = [app.active_requests.run()]
        if tls:
            loops.append(tls.watch_files())
        elif not settings.listen.is_loopback:
            logger.warning("listening on %s without TLS, so keys cross the network in clear", settings.listen)
        await first_of(ApiServer(config, builder.stop, services.flush).serve([listener]), *loops)
