"""A sandbox's listeners. They are in its own namespace, so whatever arrives on them is that sandbox's."""

import asyncio
import socket
import struct
from contextlib import suppress
from ipaddress import IPv4Address

from space.gateway import connections, dns_server
from space.gateway.rate_limits import TokenBucket
from space.gateway.sandbox import Flow, GatewaySandbox
from space.gateway.upstream import reset
from space.guest.waiting import wait_readable
from space.model.egress.decision import ConnectionTarget, Decision, DecisionReason
from space.tasks import Tasks

CONNECTIONS_PER_S = 200

_SO_ORIGINAL_DST = 80


class Listeners:
    def __init__(self, sandbox: GatewaySandbox, tcp: socket.socket, udp: socket.socket) -> None:
        self._sandbox = sandbox
        self._tcp = tcp
        self._udp = udp
        self._tasks = Tasks()
        for listener in (tcp, udp):
            listener.setblocking(False)
        self._tasks.start(self._accept(), f"connections of {sandbox.id}")
        self._tasks.start(self._receive(), f"lookups of {sandbox.id}")

    async def aclose(self) -> None:
        await self._tasks.aclose()
        self._tcp.close()
        self._udp.close()
        self._sandbox.network.close()

    async def _accept(self) -> None:
        # Above the limit, a sandbox's connections wait in its own kernel queue and cost others nothing.
        rate_limit = TokenBucket(CONNECTIONS_PER_S, CONNECTIONS_PER_S)
        while True:
            await rate_limit.wait_token()
            await wait_readable(self._tcp.fileno())
            try:
                guest, _ = self._tcp.accept()
            except OSError:
                continue
            try:
                port, address = struct.unpack_from(
                    "!2xH4s", guest.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
                )
            except OSError:
                reset(guest)
                continue
            await self._admit(guest, IPv4Address(address), port)

    async def _admit(self, guest: socket.socket, address: IPv4Address, port: int) -> None:
        sandbox = self._sandbox
        if len(sandbox.flows) >= (limit := sandbox.shared.max_connections):
            reset(guest)
            full = Decision(False, DecisionReason.LIMIT, f"the sandbox already has {limit} connections open")
            await sandbox.record("tcp", ConnectionTarget(None, port, address), full)
            return
        guest.setblocking(False)
        flow = Flow()
        sandbox.flows.add(flow)
        flow.task = self._tasks.start(
            connections.serve(sandbox, flow, guest, address, port), f"flow of {sandbox.id}"
        )

        def ended(task: "asyncio.Task[None]") -> None:
            sandbox.flows.discard(flow)
            reset(guest)  # Unless it was closed cleanly.

        flow.task.add_done_callback(ended)

    async def _receive(self) -> None:
        while True:
            await self._sandbox.lookup_rate_limit.wait_token()
            await wait_readable(self._udp.fileno())
            with suppress(OSError):
                query, sender = self._udp.recvfrom(dns_server.MAX_QUERY_BYTES)
                await self._sandbox.lookups.acquire()
                self._tasks.start(self._answer(query, sender), f"lookup of {self._sandbox.id}")

    async def _answer(self, query: bytes, sender: tuple[str, int]) -> None:
        try:
            if reply := await dns_server.answer(self._sandbox, query, by_datagram=True):
                with suppress(OSError):
                    self._udp.sendto(reply, sender)
        finally:
            self._sandbox.lookups.release()
