"""Simulated workers. They join and speak the real protocol over mutual TLS, and run nothing."""

import asyncio
import json
import secrets
import socket
import sys
from dataclasses import replace

import uvloop

from space.model.digests import digest_of
from space.model.runtimes import Isolation, Menu, Offer
from space.model.template import Manifest
from space.rpc import tls
from space.rpc.controller import calling_controller
from space.rpc.gateway import Batch
from space.rpc.identity import Identity, Pass, new_pair
from space.rpc.messages import Description, Hello, Pulse, Status
from space.service import as_service
from space.settings import load_settings

_TEMPLATE = digest_of("template")
_DESCRIPTION = Description(
    Menu([Offer("simulated", Isolation.USERSPACE_KERNEL, digest_of("environment"))], {}),
    [],
    {"base:latest": _TEMPLATE},
    {_TEMPLATE: Manifest(1, "x86_64", digest_of("files"), 1)},
    [],
)


class Node:
    def __init__(self) -> None:
        self.sandboxes: dict[str, int] = {}
        self.served: dict[str, set[str]] = {}

    async def run(self, invitation: Pass) -> None:
        key, public_key = new_pair()
        async with calling_controller(Identity(invitation), invitation.controllers) as controller:
            certificate = (await controller.enrol(public_key, None)).certificate
        identity, incarnation = (
            Identity(replace(invitation, certificate=certificate, key=key)),
            secrets.token_hex(8),
        )
        listener = socket.create_server(("127.0.0.1", 0))
        hello = Hello(
            f"127.0.0.1:{listener.getsockname()[1]}", incarnation, _DESCRIPTION, load_settings().shared
        )
        async with (
            tls.serving(identity, listener, self._answer),
            calling_controller(identity, invitation.controllers) as controller,
        ):
            await controller.greet(hello)
            while True:
                lease = await controller.beat(
                    Pulse(incarnation, 0, 2**20, 512 * len(self.sandboxes), False, False)
                )
                await asyncio.sleep(lease.length_s / 6)

    async def _answer(self, link: tls.Link) -> None:
        while True:
            request, result = await link.receive(), None
            match request["method"], request["arguments"]:
                case "start", {"sandbox_id": sandbox_id, "generation": generation}:
                    self.sandboxes[sandbox_id], result = generation, "pool"
                case "remove", {"sandbox_id": sandbox_id}:
                    self.sandboxes.pop(sandbox_id, None)
                case "statuses", _:
                    result = [Status(*held, None) for held in self.sandboxes.items()]
                case "gateway", {"key": key}:
                    await link.send({"result": None})
                    await self._be_gateway(link, self.served.setdefault(key, set()))
            await link.send({"result": result})

    async def _be_gateway(self, link: tls.Link, served: set[str]) -> None:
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
                    result = Batch("0" * 32, 0, [])
                case "wait_events", _:
                    await asyncio.sleep(5)
            await link.send(result)


async def main() -> None:
    """One for each invitation on standard input."""
    await asyncio.gather(*(Node().run(Pass(**json.loads(line))) for line in sys.stdin.readlines()))


if __name__ == "__main__":
    with as_service("simulation"):
        uvloop.run(main())
