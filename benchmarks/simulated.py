"""Simulated workers. They join and speak the real protocol over mutual TLS, and run nothing."""

import asyncio
import json
import secrets
import socket
import sys
from dataclasses import replace

import uvloop

from space.model.digests import digest_of
from space.model.runtimes import AvailableRuntimes, Isolation, RuntimeInfo
from space.model.template import Manifest
from space.rpc.cluster import tls
from space.rpc.cluster.controller import Enrol, RegisterNode, SendHeartbeat, calling_controller
from space.rpc.cluster.identity import ClusterCredentials, ClusterIdentity, new_pair
from space.rpc.gateway import GatewayEventBatch
from space.rpc.worker.messages import Heartbeat, MachineStatus, NodeRegistration, WorkerInfo
from space.service import as_service
from space.settings import load_settings

_TEMPLATE = digest_of("template")
_DESCRIPTION = WorkerInfo(
    AvailableRuntimes([RuntimeInfo("simulated", Isolation.USERSPACE_KERNEL, digest_of("environment"))], {}),
    [],
    {"base:latest": _TEMPLATE},
    {_TEMPLATE: Manifest(1, "x86_64", digest_of("files"), 1)},
    [],
)


class Node:
    def __init__(self) -> None:
        self.sandboxes: dict[str, int] = {}
        self.served: dict[str, set[str]] = {}

    async def run(self, invitation: ClusterCredentials) -> None:
        key, public_key = new_pair()
        async with calling_controller(ClusterIdentity(invitation), invitation.controllers) as controller:
            certificate = (await controller.call(Enrol(public_key, None))).certificate
        identity, incarnation = (
            ClusterIdentity(replace(invitation, certificate=certificate, key=key)),
            secrets.token_hex(8),
        )
        listener = socket.create_server(("127.0.0.1", 0))
        hello = NodeRegistration(
            f"127.0.0.1:{listener.getsockname()[1]}", incarnation, _DESCRIPTION, load_settings().shared
        )
        async with (
            tls.serving(identity, listener, self._answer),
            calling_controller(identity, invitation.controllers) as controller,
        ):
            await controller.call(RegisterNode(hello))
            while True:
                lease = await controller.call(
                    SendHeartbeat(Heartbeat(incarnation, 0, 2**20, 512 * len(self.sandboxes), False, False))
                )
                await asyncio.sleep(lease.length_s / 6)

    async def _answer(self, link: tls.TlsConnection) -> None:
        while True:
            request, result = await link.receive(), None
            match request["method"], request["arguments"]:
                case "start", {"sandbox_id": sandbox_id, "generation": generation}:
                    self.sandboxes[sandbox_id], result = generation, "pool"
                case "remove", {"sandbox_id": sandbox_id}:
                    self.sandboxes.pop(sandbox_id, None)
                case "statuses", _:
                    result = [MachineStatus(*held, None) for held in self.sandboxes.items()]
                case "gateway", {"key": key}:
                    await link.send({"result": None})
                    await self._be_gateway(link, self.served.setdefault(key, set()))
            await link.send({"result": result})

    async def _be_gateway(self, link: tls.TlsConnection, served: set[str]) -> None:
        while True:
            request, result = await link.receive(), None
            match request["method"], request["arguments"]:
                case "introduce", {"grant": grant}:
                    served.add(grant["sandbox_id"])
                case "grant", {"grant": grant}:
                    result = grant["sandbox_id"] in served
                case "drop", {"sandbox_id": sandbox_id}:
                    served.discard(sandbox_id)
                case "sandboxes", _:
                    result = list(served)
                case "events", _:
                    result = GatewayEventBatch("0" * 32, 0, [])
                case "wait_events", _:
                    await asyncio.sleep(5)
            await link.send(result)


async def main() -> None:
    """One for each invitation on standard input."""
    await asyncio.gather(
        *(Node().run(ClusterCredentials(**json.loads(line))) for line in sys.stdin.readlines())
    )


if __name__ == "__main__":
    with as_service("simulation"):
        uvloop.run(main())
