"""Runs the relay: `python -m space.relay LISTENER_FD`. It keeps only its certificate."""

import socket
import sys
from functools import partial

import uvloop

from space.linux import files
from space.relay.calls import Calls
from space.relay.heartbeat import keep_beating
from space.rpc import controller, tls
from space.rpc.identity import Identity, Pass
from space.rpc.worker import WorkerClient
from space.service import as_service
from space.settings import Settings
from space.tasks import first_of


async def serve(settings: Settings, listener: socket.socket) -> None:
    installation = settings.installation
    identity, worker = (
        Identity(Pass.read(installation.membership_file)),
        WorkerClient(installation.worker_socket),
    )

    def save(renewed: Pass) -> None:
        files.write_atomically(installation.membership_file, renewed.encode(), mode=0o600)

    async with tls.serving(identity, listener, Calls(worker, installation.gateway_socket).answer):
        await first_of(
            keep_beating(identity, worker, settings),
            identity.keep_fresh(partial(controller.renew, identity, settings.controller), save),
        )


with as_service("relay", ends_at_once=True) as configured:
    uvloop.run(serve(configured, socket.socket(fileno=int(sys.argv[1]))))
