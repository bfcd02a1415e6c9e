"""Runs the relay: `python -m space.relay LISTENER_FD`. It keeps only its certificate."""

import asyncio
import socket
import sys

import uvloop

from space.linux import files
from space.relay.calls import CallForwarder
from space.relay.heartbeat import send_heartbeats
from space.rpc.cluster import tls
from space.rpc.cluster.identity import ClusterCredentials, ClusterIdentity
from space.rpc.cluster.renewal import Renewal
from space.rpc.worker.client import WorkerClient
from space.service import as_service
from space.settings import Settings
from space.tasks import first_of


async def serve(settings: Settings, listener: socket.socket) -> None:
    installation = settings.installation
    identity = ClusterIdentity(ClusterCredentials.read(installation.membership_file))
    worker = WorkerClient(installation.worker_socket)

    def save(renewed: ClusterCredentials) -> None:
        files.write_atomically(installation.membership_file, renewed.encode(), mode=0o600)

    renewal = Renewal(identity, settings.controller, save)

    async def serve_calls() -> None:
        await renewal.has_revocations.wait()  # Until then, a caller may be one that was revoked meanwhile.
        async with tls.serving(identity, listener, CallForwarder(worker, installation.gateway_socket).serve):
            await asyncio.Event().wait()

    await first_of(renewal.run(), serve_calls(), send_heartbeats(identity, worker, settings))


with as_service("relay", exit_on_sigterm=True) as configured:
    uvloop.run(serve(configured, socket.socket(fileno=int(sys.argv[1]))))
