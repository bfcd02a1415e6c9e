"""One of the gateway's processes: it serves some sandboxes, and holds only their secrets."""

import asyncio
import os
import socket
from collections import deque
from contextlib import suppress
from typing import Any

from space.gateway.audit import AuditQueue
from space.gateway.certificates import Certificates
from space.gateway.egress_networks import EgressNetwork
from space.gateway.listeners import Listeners
from space.gateway.proxy import ProxyClient
from space.gateway.resolver import Resolver
from space.gateway.sandbox import GatewaySandbox, SharedState
from space.gateway.upstream import Upstream
from space.model.errors import InvalidRequest
from space.rpc import gateway as calls
from space.rpc.call import Request
from space.rpc.channel import Channel
from space.rpc.gateway import GatewayCall, GrantedSecret, SandboxGrant
from space.settings import Settings
from space.tasks import Tasks

_IDLE_EXIT_S = 30


class GatewayProcess:
    def __init__(self, settings: Settings, supervisor: Channel) -> None:
        self._supervisor = supervisor
        self._rate_limit_waiters: deque[asyncio.Future[float]] = deque()
        self._tasks = Tasks()
        self._api_connections = 0
        self._served: dict[str, tuple[GatewaySandbox, Listeners]] = {}
        resolver = Resolver.of_host(settings.egress_resolvers)
        upstream = Upstream(settings.egress_ca_file, os.environ["SPACE_OWN_ENDPOINTS"].split())
        self._shared = SharedState(
            settings.egress_limits,
            AuditQueue(),
            Certificates(os.environ.pop("SPACE_AUTHORITY").encode()),
            resolver,
            upstream,
            ProxyClient(settings.proxies, resolver, upstream),
            self._take_secret_token,
            settings.egress_max_connections,
        )

    async def run(self) -> None:
        """Runs until the supervisor's channel closes."""
        with suppress(ConnectionError):
            while True:
                if (wait_s := await self._supervisor.receive()) is None:
                    self._tasks.start(self._serve_api(Channel(self._supervisor.take_sockets(1)[0])), "api")
                elif not (waiter := self._rate_limit_waiters.popleft()).done():
                    waiter.set_result(wait_s)

    async def _take_secret_token(self, secret: GrantedSecret) -> float:
        waiter: asyncio.Future[float] = asyncio.Future()
        self._rate_limit_waiters.append(waiter)
        await asyncio.shield(self._supervisor.send([secret.id, secret.rate_limit_per_minute]))
        return await waiter

    async def _serve_api(self, api: Channel) -> None:
        self._api_connections += 1
        try:
            with suppress(ConnectionError):
                while True:
                    call: GatewayCall[Any] = GatewayCall.decode(await Request.receive(api))
                    await api.send(await self._call(call, api.take_sockets()))
        finally:
            api.close()
            self._api_connections -= 1
        await asyncio.sleep(_IDLE_EXIT_S)
        if not self._api_connections and not self._served and not self._shared.audit.batch().tallies:
            os._exit(0)

    async def _call(self, call: GatewayCall[Any], attached: list[socket.socket]) -> object:
        audit = self._shared.audit
        match call:
            case calls.Grant(grant):
                return call.encode_reply(self._grant(grant, attached))
            case calls.ListSandboxes():
                return call.encode_reply(list(self._served))
            case calls.ReadEvents():
                return call.encode_reply(audit.batch())
            case calls.Drop(sandbox_id, before):
                await self._drop(sandbox_id, before)
            case calls.AcknowledgeEvents(number):
                audit.acknowledge(number)
            case calls.WaitEvents():
                await audit.wait_events(5)
            case _:
                raise InvalidRequest(f"the gateway does not serve {call.method}")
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


async def serve(settings: Settings, supervisor: socket.socket) -> None:
    await GatewayProcess(settings, Channel(supervisor)).run()
    os._exit(0)
