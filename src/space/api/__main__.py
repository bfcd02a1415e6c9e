"""Runs the api: `python -m space.api LISTENER_FD`. It keeps no state of its own."""

import os
import signal
import socket
import sys
from functools import partial

import uvicorn
import uvloop

from space.api.app import create_app
from space.api.protocol import BoundedProtocol
from space.builds.builder import Builder
from space.control import schema, tenants
from space.control.database import Database
from space.control.plane import ControlPlane
from space.control.substrates.direct import DirectSubstrate
from space.model.limits import MAX_SOCKET_MESSAGE_BYTES
from space.rpc.worker import WorkerClient
from space.service import as_service
from space.settings import Settings, load_settings


async def serve(settings: Settings, listener: socket.socket) -> None:
    assert settings.database_url
    async with Database.open(settings.database_url.get_secret_value()) as database:
        await schema.migrate(database)
        async with database.connection() as connection:
            key_fingerprint = bytes.fromhex(os.environ["SPACE_LOCAL_KEY_FINGERPRINT"])
            await tenants.set_key(connection, "default", "default", "local", key_fingerprint)
        substrate = DirectSubstrate(WorkerClient(settings.installation.worker_socket), database, settings)
        await substrate.wait_worker()
        async with (
            ControlPlane.running(database, substrate, settings) as plane,
            Builder.running(plane, settings) as builder,
        ):
            app = create_app(plane, builder, settings)
            config = uvicorn.Config(
                app,
                http=partial(BoundedProtocol, app.is_proxied),  # type: ignore[arg-type]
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
            await uvicorn.Server(config).serve([listener])


with as_service():
    # As process 1 of its jail, it gets no signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    uvloop.run(serve(load_settings(), socket.socket(fileno=int(sys.argv[1]))))
