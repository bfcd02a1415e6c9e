"""Decides how to handle each connection from a guest: answer, inspect, splice or refuse it."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from ipaddress import IPv4Address

import h2.exceptions
import h11

from space.gateway import client_hello, dns_server, http1, http2, routing, splice, ssh
from space.gateway.byte_stream import ByteStream
from space.gateway.masking import Unmaskable
from space.gateway.requests import RequestFilter
from space.gateway.sandbox import Denied, Flow, GatewaySandbox
from space.guest.waiting import wait_readable
from space.model.egress.decision import ConnectionTarget, Decision, DecisionReason, decide_ssh
from space.model.egress.destinations import WEB_PORTS

_DNS_PORT = 53
_HTTP_PORT = 80
_HELLO_TIMEOUT_S = 30
_HALF_CLOSED_S = 30


async def serve(
    sandbox: GatewaySandbox, flow: Flow, guest: socket.socket, address: IPv4Address, port: int
) -> None:
    try:
        with ExitStack() as stack:
            connection = _Connection(sandbox, flow, guest, stack)
            await connection.handle(sandbox.shared.upstream.classify(None, port, address))
    except* (OSError, h11.ProtocolError, h2.exceptions.H2Error, Unmaskable):
        pass  # One end hung up or broke its protocol, and the other sees its connection cut.


class _Connection:
    def __init__(self, sandbox: GatewaySandbox, flow: Flow, guest: socket.socket, stack: ExitStack) -> None:
        self._sandbox = sandbox
        self._flow = flow
        self._guest = guest
        self._stack = stack
        self._origin_stack = stack.enter_context(ExitStack())

    async def handle(self, dialled: ConnectionTarget) -> None:
        try:
            if dialled.port == _DNS_PORT:
                stream = self._own(await ByteStream.over(self._guest))
                await dns_server.serve_stream(self._sandbox, stream)
                await stream.finish()
            elif not self._needs_name(dialled):
                self._flow.conditions.append(lambda: not self._is_name_needed_to_deny(dialled))
                await self._splice(await routing.by_address(self._sandbox, dialled), self._check_sni)
            elif dialled.port == _HTTP_PORT:
                await self._handle_http(dialled)
            elif await self._opens_with_ssh():
                await self._handle_ssh(dialled)
            else:
                await self._handle_tls(dialled)
        except Denied as denial:
            await self._sandbox.record("tcp", denial.target, denial.decision)

    def _needs_name(self, dialled: ConnectionTarget) -> bool:
        if any(
            rule.destination.port == dialled.port for rule in self._sandbox.policy.network_credential_rules
        ):
            return True
        if dialled.port == _HTTP_PORT and self._needs_proxy_forwarding(dialled):
            return True
        is_open = self._sandbox.decide(dialled).is_allowed and not self._is_name_needed_to_deny(dialled)
        return dialled.port in WEB_PORTS and not is_open

    def _needs_proxy_forwarding(self, dialled: ConnectionTarget) -> bool:
        """Most proxies open no tunnel to port 80, so each request must be parsed and forwarded."""
        proxy = self._sandbox.shared.proxy
        names = self._sandbox.names_for(dialled.address) if proxy.choose(dialled) else []
        return any(proxy.trusts(replace(dialled, name=name)) for name in names)

    def _is_name_needed_to_deny(self, dialled: ConnectionTarget) -> bool:
        return dialled.port in WEB_PORTS and any(
            not entry.network for entry in self._sandbox.policy.egress.deny
        )

    async def _splice(
        self, targets: list[ConnectionTarget], gate: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        with await routing.dial(self._sandbox, self._flow, "tcp", targets) as origin:
            await splice.join(self._guest, origin, gate)
        self._guest.close()

    async def _check_sni(self) -> None:
        """On any port, if the guest opens with TLS, the name in it must be one that it may reach there."""
        await wait_readable(self._guest.fileno())
        if not (target := self._flow.target) or self._guest.recv(2, socket.MSG_PEEK) not in (
            b"\x16",
            b"\x16\x03",
        ):
            return
        with suppress(Denied):
            if name := (await self._peek_hello(target)).name:
                target = replace(target, name=name)
        self._flow.conditions.append(lambda: self._sandbox.decide(target).is_allowed)
        self._guest.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        if not (decision := self._sandbox.decide(target)).is_allowed:
            await self._sandbox.record("tls", target, decision)
            raise ConnectionRefusedError

    async def _handle_http(self, dialled: ConnectionTarget) -> None:
        async def connect(name: str | None) -> ByteStream:
            targets = await routing.by_name(self._sandbox, name, dialled)
            return self._own_origin(
                await ByteStream.over(await routing.dial(self._sandbox, self._flow, "http", targets))
            )

        request_filter = RequestFilter(self._sandbox, self._flow, dialled, is_verified=False)
        await http1.relay(self._own_guest(await ByteStream.over(self._guest)), request_filter, connect)

    async def _opens_with_ssh(self) -> bool:
        self._guest.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, len(ssh.GREETING))
        async with asyncio.timeout(_HELLO_TIMEOUT_S):
            await wait_readable(self._guest.fileno())
        self._guest.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        return self._guest.recv(len(ssh.GREETING), socket.MSG_PEEK) == ssh.GREETING

    async def _handle_ssh(self, dialled: ConnectionTarget) -> None:
        """After that greeting, no web server at the address would take a request for another site."""
        sandbox = self._sandbox
        try:
            targets = await routing.by_address(sandbox, dialled)

            def decide() -> Decision:
                return decide_ssh(sandbox.policy, sandbox.shared.policy_limits, targets[0])

            if not (decision := decide()).is_allowed:
                raise Denied(decision, targets[0])
            self._flow.conditions.append(lambda: decide().is_allowed)
            await self._splice(targets)
        except Denied as denial:
            await sandbox.record("tcp", denial.target, denial.decision)
            await ssh.refuse(self._own(await ByteStream.over(self._guest)), denial.decision.reason)

    async def _handle_tls(self, dialled: ConnectionTarget) -> None:
        sandbox, flow = self._sandbox, self._flow
        hello = await self._peek_hello(dialled)
        name = hello.name
        request_filter = RequestFilter(sandbox, flow, dialled, is_verified=True)
        request_filter.pin(name)
        try:
            targets = await routing.by_name(sandbox, name, dialled)
            if not self._needs_interception(name, targets[0]):
                flow.conditions.append(lambda: not self._is_unsafe_to_splice(name, targets[0]))
                await self._splice(targets)
                return
            origin = self._own(
                await routing.dial_tls(sandbox, flow, targets, offers_http2=hello.offers_http2)
            )
        except Denied as denial:
            await sandbox.record("tls", denial.target, denial.decision)
            await http1.refuse_connection(await self._accept_tls(request_filter.host, "http/1.1"), denial)
            return

        # The guest gets the protocol that the origin chose, so nothing has to be translated.
        if origin.speaks_http2:
            await http2.relay(await self._accept_tls(request_filter.host, "h2"), origin, request_filter)
            return

        async def connect(_: str | None) -> ByteStream:
            return self._own_origin(await routing.dial_tls(sandbox, flow, targets, offers_http2=False))

        await http1.relay(
            await self._accept_tls(request_filter.host, "http/1.1"), request_filter, connect, origin
        )

    def _needs_interception(self, name: str | None, target: ConnectionTarget) -> bool:
        rules = self._sandbox.policy.network_credential_rules
        return any(rule.is_for(name or "", target.port or 0) for rule in rules) or self._is_unsafe_to_splice(
            name, target
        )

    def _is_unsafe_to_splice(self, name: str | None, target: ConnectionTarget) -> bool:
        """Whether, uninspected, the guest could ask the origin for a site that is not allowed."""
        if target.port not in WEB_PORTS or (name and self._sandbox.policy.is_exempt(name, target.port or 0)):
            return False
        if target.is_left_to_proxy and not self._sandbox.shared.proxy.trusts(target):
            return True  # Only its certificate can show that the proxy has reached the host of that name.
        by_address = ConnectionTarget(None, target.port, target.address, is_this_host=target.is_this_host)
        return self._is_name_needed_to_deny(target) or not self._sandbox.decide(by_address).is_allowed

    async def _peek_hello(self, dialled: ConnectionTarget) -> client_hello.ClientHello:
        """Parses the ClientHello and leaves it in the socket for the handshake."""
        guest, found = self._guest, client_hello.parse(b"")
        try:
            async with asyncio.timeout(_HELLO_TIMEOUT_S):
                while isinstance(found, int):
                    guest.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, found)
                    await wait_readable(guest.fileno())
                    if len(data := guest.recv(client_hello.MAX_BYTES, socket.MSG_PEEK)) < found:
                        raise ConnectionResetError
                    found = client_hello.parse(data)
        except ValueError:
            why = f"port {dialled.port} takes only TLS and SSH here"
            if self._sandbox.decide(dialled).is_allowed:
                why += ", because the policy denies a name or has a credential rule for that port"
            else:
                why += f"; for another protocol, allow the address {dialled}"
            raise Denied(Decision(False, DecisionReason.PROTOCOL, why), dialled) from None
        guest.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        return found

    async def _accept_tls(self, host: str, protocol: str) -> ByteStream:
        return self._own_guest(
            await ByteStream.over(self._guest, self._sandbox.shared.certificates.context(host, protocol))
        )

    def _own_guest(self, stream: ByteStream) -> ByteStream:
        """Cancels the flow soon after the guest closes, so it does not wait for ever on a silent origin."""

        def cancel_later(is_half_closed: bool) -> None:
            if (task := self._flow.task) and not task.done():
                timer = asyncio.get_running_loop().call_later(
                    _HALF_CLOSED_S if is_half_closed else 1, task.cancel
                )
                self._stack.callback(timer.cancel)

        stream.on_end = cancel_later
        return self._own(stream)

    def _own_origin(self, stream: ByteStream) -> ByteStream:
        """Replaces the previous origin connection, since a guest's connection can outlast many of them."""
        self._origin_stack.close()
        self._origin_stack.callback(stream.abort)
        return stream

    def _own(self, stream: ByteStream) -> ByteStream:
        self._stack.callback(stream.abort)
        return stream
