"""One of the gateway's processes: it serves some sandboxes, and holds only their secrets."""

import asyncio
import os
import socket
from collections import deque
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter

from space.gateway.audit import Audit
from space.gateway.certificates import Certificates
from space.gateway.egress_networks import EgressNetwork
from space.gateway.listeners import Listeners
from space.gateway.proxy import ProxyClient
from space.gateway.resolver import Resolver
from space.gateway.sandbox import GatewaySandbox, Shared
from space.gateway.upstream import Upstream
from space.rpc.channel import Channel
from space.rpc.gateway import GrantedSecret, SandboxGrant
from space.settings import Settings
from space.tasks import Tasks

_GRANT = TypeAdapter(SandboxGrant)
_UNWANTED_FOR_S = 30


class GatewayProcess:
    def __init__(self, settings: Settings, front: Channel) -> None:
        self._front = front
        self._metered: deque[asyncio.Future[float]] = deque()
        self._tasks = Tasks()
        self._callers = 0
        self._served: dict[str, tuple[GatewaySandbox, Listeners]] = {}
        resolver = Resolver.of_host(settings.egress_resolvers)
        outside = Upstream(settings.egress_ca_file, os.environ["SPACE_OWN_ENDPOINTS"].split())
        self._shared = Shared(
            settings.egress_bounds,
            Audit(),
            Certificates(os.environ.pop("SPACE_AUTHORITY").encode()),
            resolver,
            outside,
            ProxyClient(settings.proxies, resolver, outside),
            self._meter,
            settings.egress_max_connections,
        )

    async def run(self) -> None:
        """Until the front has gone."""
        with suppress(ConnectionError):
            while True:
                if (wait_s := await self._front.receive()) is None:
                    self._tasks.start(self._answer(Channel(self._front.take_sockets(1)[0])), "api")
                elif not (waiter := self._metered.popleft()).done():
                    waiter.set_result(wait_s)

    async def _meter(self, secret: GrantedSecret) -> float:
        waiter: asyncio.Future[float] = asyncio.Future()
        self._metered.append(waiter)
        await asyncio.shield(self._front.send([secret.id, secret.rate_limit_per_minute]))
        return await waiter

    async def _answer(self, api: Channel) -> None:
        self._callers += 1
        try:
            with suppress(ConnectionError):
                while True:
                    request = await api.receive()
                    await api.send(
                        await self._call(request["method"], request["arguments"], api.take_sockets())
                    )
        finally:
            api.close()
            self._callers -= 1
        await asyncio.sleep(_UNWANTED_FOR_S)
        if not self._callers and not self._served and not self._shared.audit.batch().tallies:
            os._exit(0)

    async def _call(self, method: str, arguments: dict[str, Any], attached: list[socket.socket]) -> object:
        audit = self._shared.audit
        match method:
            case "grant":
                return self._grant(_GRANT.validate_python(arguments["grant"]), attached)
            case "drop":
                await self._drop(**arguments)
            case "sandboxes":
                return list(self._served)
            case "events":
                return audit.batch()
            case "acknowledge":
                audit.acknowledge(arguments["number"])
            case "wait_events":
                await audit.wait_events(5)
        return None

    async def _drop(self, sandbox_id: str, before: int | None) -> None:
        served = self._served.get(sandbox_id)
        if served and (before is None or served[0].revision < before):
            del self._served[sandbox_id]
            await served[1].aclose()

    def _grant(self, grant: SandboxGrant, listeners: list[socket.socket]) -> bool:
        if served := self._served.get(grant.sandbox_id):
            served[0].update(grant)
            for unneeded in listeners:
                unneeded.close()
        elif listeners:
            tcp, udp, *shim = listeners
            sandbox = GatewaySandbox(grant, self._shared, EgressNetwork(*shim))
            self._served[grant.sandbox_id] = (sandbox, Listeners(sandbox, tcp, udp))
        return grant.sandbox_id in self._served


async def serve(settings: Settings, front: socket.socket) -> None:
    await GatewayProcess(settings, Channel(front)).run()
    os._exit(0)
