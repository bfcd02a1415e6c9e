"""Decides how each of a guest's connections is carried: answered, inspected, spliced or refused."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from ipaddress import IPv4Address

import h2.exceptions
import h11

from space.gateway import client_hello, dns_server, http1, http2, routing, splice
from space.gateway.byte_stream import ByteStream
from space.gateway.masking import Unmaskable
from space.gateway.requests import RequestFilter
from space.gateway.sandbox import Denied, Flow, GatewaySandbox
from space.guest.waiting import wait_readable
from space.model.egress.decision import ConnectionTarget, Decision, DecisionReason
from space.model.egress.destinations import WEB_PORTS

_DNS_PORT = 53
_HTTP_PORT = 80
_SPEAK_WITHIN_S = 30
_HALF_CLOSED_S = 30


async def serve(
    sandbox: GatewaySandbox, flow: Flow, guest: socket.socket, address: IPv4Address, port: int
) -> None:
    try:
        with ExitStack() as held:
            connection = _Connection(sandbox, flow, guest, held)
            await connection.carry(sandbox.shared.outside.goal(None, port, address))
    except* (OSError, h11.ProtocolError, h2.exceptions.H2Error, Unmaskable):
        pass  # One end hung up or broke its protocol, and the other sees its connection cut.


class _Connection:
    def __init__(self, sandbox: GatewaySandbox, flow: Flow, guest: socket.socket, held: ExitStack) -> None:
        self._sandbox = sandbox
        self._flow = flow
        self._guest = guest
        self._held = held
        self._redialled = held.enter_context(ExitStack())

    async def carry(self, dialled: ConnectionTarget) -> None:
        try:
            if dialled.port == _DNS_PORT:
                wire = self._hold(await ByteStream.over(self._guest))
                await dns_server.serve_stream(self._sandbox, wire)
                await wire.finish()
            elif not self._needs_a_name(dialled):
                self._flow.conditions.append(lambda: not self._is_name_needed_to_deny(dialled))
                await self._splice(await routing.by_address(self._sandbox, dialled), self._check_any_name)
            elif dialled.port == _HTTP_PORT:
                await self._carry_plain(dialled)
            else:
                await self._carry_tls(dialled)
        except Denied as refused:
            await self._sandbox.record("tcp", refused.goal, refused.decision)

    def _needs_a_name(self, dialled: ConnectionTarget) -> bool:
        if any(
            rule.destination.port == dialled.port for rule in self._sandbox.policy.network_credential_rules
        ):
            return True
        if dialled.port == _HTTP_PORT and self._is_for_proxy_to_forward(dialled):
            return True
        is_open = self._sandbox.judge(dialled).is_allowed and not self._is_name_needed_to_deny(dialled)
        return dialled.port in WEB_PORTS and not is_open

    def _is_for_proxy_to_forward(self, dialled: ConnectionTarget) -> bool:
        """Most proxies open no tunnel to port 80, so the requests must be read and sent to it one by one."""
        proxy = self._sandbox.shared.proxy
        names = self._sandbox.names_given(dialled.address) if proxy.choose(dialled) else []
        return any(proxy.trusts(replace(dialled, name=name)) for name in names)

    def _is_name_needed_to_deny(self, dialled: ConnectionTarget) -> bool:
        return dialled.port in WEB_PORTS and any(
            not entry.network for entry in self._sandbox.policy.egress.deny
        )

    async def _splice(
        self, goals: list[ConnectionTarget], gate: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        with await routing.dial(self._sandbox, self._flow, "tcp", goals) as origin:
            await splice.join(self._guest, origin, gate)
        self._guest.close()

    async def _check_any_name(self) -> None:
        """On any port, if the guest opens with TLS, the name in it must be one that it may reach there."""
        await wait_readable(self._guest.fileno())
        if not (goal := self._flow.goal) or self._guest.recv(2, socket.MSG_PEEK) not in (
            b"\x16",
            b"\x16\x03",
        ):
            return
        with suppress(Denied):
            if name := (await self._peek_hello(goal)).name:
                goal = replace(goal, name=name)
        self._flow.conditions.append(lambda: self._sandbox.judge(goal).is_allowed)
        self._guest.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        if not (decision := self._sandbox.judge(goal)).is_allowed:
            await self._sandbox.record("tls", goal, decision)
            raise ConnectionRefusedError

    async def _carry_plain(self, dialled: ConnectionTarget) -> None:
        async def connect(name: str | None) -> ByteStream:
            goals = await routing.by_name(self._sandbox, name, dialled)
            return self._hold_origin(
                await ByteStream.over(await routing.dial(self._sandbox, self._flow, "http", goals))
            )

        guard = RequestFilter(self._sandbox, self._flow, dialled, is_verified=False)
        await http1.relay(self._hold_guest(await ByteStream.over(self._guest)), guard, connect)

    async def _carry_tls(self, dialled: ConnectionTarget) -> None:
        sandbox, flow = self._sandbox, self._flow
        greeting = await self._peek_hello(dialled)
        name = greeting.name
        guard = RequestFilter(sandbox, flow, dialled, is_verified=True)
        guard.pin(name)
        try:
            goals = await routing.by_name(sandbox, name, dialled)
            if not self._needs_interception(name, goals[0]):
                flow.conditions.append(lambda: not self._is_unfit_to_pass(name, goals[0]))
                await self._splice(goals)
                return
            origin = self._hold(
                await routing.dial_tls(sandbox, flow, goals, offers_http2=greeting.offers_http2)
            )
        except Denied as refused:
            await sandbox.record("tls", refused.goal, refused.decision)
            await http1.refuse_all(await self._accept_tls(guard.host, "http/1.1"), refused)
            return

        # The guest gets the protocol that the origin chose, so nothing has to be translated.
        if origin.speaks_http2:
            await http2.relay(await self._accept_tls(guard.host, "h2"), origin, guard)
            return

        async def connect(_: str | None) -> ByteStream:
            return self._hold_origin(await routing.dial_tls(sandbox, flow, goals, offers_http2=False))

        await http1.relay(await self._accept_tls(guard.host, "http/1.1"), guard, connect, origin)

    def _needs_interception(self, name: str | None, goal: ConnectionTarget) -> bool:
        rules = self._sandbox.policy.network_credential_rules
        return any(rule.is_for(name or "", goal.port or 0) for rule in rules) or self._is_unfit_to_pass(
            name, goal
        )

    def _is_unfit_to_pass(self, name: str | None, goal: ConnectionTarget) -> bool:
        """Unread, it could ask the origin for another site than the one that was allowed."""
        if goal.port not in WEB_PORTS or (name and self._sandbox.policy.is_exempt(name, goal.port or 0)):
            return False
        if goal.is_left_to_proxy and not self._sandbox.shared.proxy.trusts(goal):
            return True  # Only its certificate can show that the proxy has reached the host of that name.
        bare = ConnectionTarget(None, goal.port, goal.address, is_this_host=goal.is_this_host)
        return self._is_name_needed_to_deny(goal) or not self._sandbox.judge(bare).is_allowed

    async def _peek_hello(self, dialled: ConnectionTarget) -> client_hello.ClientHello:
        """It stays unread, for whoever does the handshake."""
        guest, found = self._guest, client_hello.parse(b"")
        try:
            async with asyncio.timeout(_SPEAK_WITHIN_S):
                while isinstance(found, int):
                    guest.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, found)
                    await wait_readable(guest.fileno())
                    if len(data := guest.recv(client_hello.MAX_BYTES, socket.MSG_PEEK)) < found:
                        raise ConnectionResetError
                    found = client_hello.parse(data)
        except ValueError:
            why = (
                f"port {dialled.port} takes only TLS here; for another protocol, allow the address {dialled}"
            )
            raise Denied(Decision(False, DecisionReason.PROTOCOL, why), dialled) from None
        guest.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        return found

    async def _accept_tls(self, host: str, protocol: str) -> ByteStream:
        return self._hold_guest(
            await ByteStream.over(self._guest, self._sandbox.shared.certificates.context(host, protocol))
        )

    def _hold_guest(self, wire: ByteStream) -> ByteStream:
        """A request that the guest has given up on must not wait for ever on a silent origin."""

        def give_up(may_read_on: bool) -> None:
            if (task := self._flow.task) and not task.done():
                timer = asyncio.get_running_loop().call_later(
                    _HALF_CLOSED_S if may_read_on else 1, task.cancel
                )
                self._held.callback(timer.cancel)

        wire.on_end = give_up
        return self._hold(wire)

    def _hold_origin(self, wire: ByteStream) -> ByteStream:
        """In place of the last, since one connection of a guest's may outlast any number of them."""
        self._redialled.close()
        self._redialled.callback(wire.abort)
        return wire

    def _hold(self, wire: ByteStream) -> ByteStream:
        self._held.callback(wire.abort)
        return wire
