"""Turns the address and name that a guest asked for into the addresses that the gateway may dial."""

import socket
import ssl
from contextlib import suppress
from dataclasses import replace

from space.gateway.byte_stream import ByteStream
from space.gateway.proxy import TunnelRefused
from space.gateway.resolver import LookupFailed, NoSuchName
from space.gateway.sandbox import Denied, Flow, GatewaySandbox, Kind
from space.model.egress.decision import ConnectionTarget, Decision, DecisionReason

_MAX_ATTEMPTS = 3
_MAX_CANDIDATES = 8
_HINT = "have the operator list the name in `proxy_trusted_destinations`"


async def by_name(
    sandbox: GatewaySandbox, name: str | None, dialled: ConnectionTarget
) -> list[ConnectionTarget]:
    """Routes a connection that names its host. An allowed name is resolved here, never by the guest."""
    claimed = replace(dialled, name=name, is_resolved=False)
    if name and (decision := sandbox.decide(unresolved := ConnectionTarget(name, dialled.port))).is_allowed:
        return await _resolve(sandbox, unresolved)
    if sandbox.decide(claimed).is_allowed:
        return [claimed]
    raise Denied(decision, unresolved) if name else Denied(sandbox.decide(claimed), claimed)


async def by_address(sandbox: GatewaySandbox, dialled: ConnectionTarget) -> list[ConnectionTarget]:
    """Routes a connection with no name. Its address must be allowed, or belong to an allowed name now."""
    if (decision := sandbox.decide(dialled)).is_allowed:
        names = sandbox.names_for(dialled.address)[:1]
        return [replace(dialled, name=names[0], is_resolved=False)] if names else [dialled]
    hinted = sandbox.names_for(dialled.address)
    listed = [
        entry.domain for entry in sandbox.policy.egress.allow if entry.domain and dialled.port in entry.ports
    ]
    candidates = [ConnectionTarget(name, dialled.port) for name in dict.fromkeys([*hinted, *listed])]
    for named in [target for target in candidates if sandbox.decide(target).is_allowed][:_MAX_CANDIDATES]:
        with suppress(Denied):
            found = await _resolve(sandbox, named)
            # A name may have moved since it was given out, and the guest then goes where the name has.
            if same := [target for target in found if target.address == dialled.address] or (
                named.name in hinted and found
            ):
                return same
    if hinted and not (named_decision := sandbox.decide(candidates[0])).is_allowed:
        raise Denied(named_decision, candidates[0])
    raise Denied(decision, dialled)


async def dial(
    sandbox: GatewaySandbox,
    flow: Flow,
    kind: Kind,
    targets: list[ConnectionTarget],
    *,
    is_verified: bool = False,
) -> socket.socket:
    """`is_verified`: the origin will have to prove its name by TLS before anything is sent to it."""
    client = sandbox.shared.proxy
    await _deny_proxy_itself(sandbox, targets[:_MAX_ATTEMPTS])
    for flow.target in dict.fromkeys(
        _dial_target(sandbox, target, is_verified) for target in targets[:_MAX_ATTEMPTS]
    ):
        target = flow.target
        # Again, since the policy may have changed meanwhile. From here on, a change cuts the flow.
        if not (decision := sandbox.decide(target)).is_allowed:
            raise Denied(decision, target)
        if target.is_left_to_proxy and not is_verified and not client.trusts(target):
            why = (
                f"only the proxy knows the address of {target}, which could be private; use HTTPS, or {_HINT}"
            )
            raise Denied(Decision(False, DecisionReason.PLATFORM, why), target)
        await sandbox.record(kind, target, decision)
        # A name that the guest only claims must not match `no_proxy`.
        is_its_name = target.is_resolved or target.name in sandbox.names_for(target.address)
        proxy = client.choose(target if is_its_name else replace(target, name=None))
        # A proxy replaces a request's Host by its URL's, so a request to an address needs a tunnel.
        flow.forwarder = proxy if kind == "http" and target.is_left_to_proxy else None
        try:
            connection = await sandbox.network.new_socket()
            if proxy:
                return await client.dial(proxy, target, connection, tunnels=not flow.forwarder)
            return await sandbox.shared.upstream.dial(target, connection)
        except OSError as error:
            why = error.strerror or "it did not answer"
            if isinstance(error, TunnelRefused) and target.name and target.address:
                why += f" for its address; if the proxy takes only names, {_HINT}"
    raise _unreachable(targets[0], f"cannot connect to {targets[0]}: {why}")


async def _deny_proxy_itself(sandbox: GatewaySandbox, targets: list[ConnectionTarget]) -> None:
    for target in targets:
        try:
            if await sandbox.shared.proxy.is_proxy(target):
                raise Denied(
                    Decision(False, DecisionReason.PLATFORM, f"{target} is the company's proxy"), target
                )
        except OSError as error:
            raise _unreachable(target, f"cannot connect to {target}: {error.strerror}") from None


def _dial_target(sandbox: GatewaySandbox, target: ConnectionTarget, is_verified: bool) -> ConnectionTarget:
    """Many proxies take only names. But a proxy may find another address for a name than the one that was
    checked, so it gets the name only where that can do no harm."""
    client = sandbox.shared.proxy
    if not (
        target.name
        and target.is_resolved
        and client.choose(target)
        and (is_verified or client.trusts(target))
    ):
        return target
    named = ConnectionTarget(target.name, target.port, is_left_to_proxy=True)
    return named if client.choose(named) and sandbox.decide(named).is_allowed else target


async def dial_tls(
    sandbox: GatewaySandbox, flow: Flow, targets: list[ConnectionTarget], *, offers_http2: bool
) -> ByteStream:
    target, context = targets[0], sandbox.shared.upstream.context(offers_http2=offers_http2)
    connection = await dial(sandbox, flow, "tls", targets, is_verified=True)
    try:
        return await ByteStream.over(connection, context, target.name or str(target.address))
    except ssl.SSLCertVerificationError as error:
        raise _unreachable(
            target, f"the certificate of {target} is not valid: {error.verify_message}"
        ) from None
    except OSError as error:
        raise _unreachable(
            target, f"the TLS handshake with {target} failed: {type(error).__name__}"
        ) from None


async def _resolve(sandbox: GatewaySandbox, target: ConnectionTarget) -> list[ConnectionTarget]:
    assert target.name
    try:
        found = await sandbox.shared.proxy.resolve(target.name, target.port)
    except (NoSuchName, LookupFailed) as error:
        raise _unreachable(target, str(error)) from None
    if not found:
        raise _unreachable(target, f"{target.name} has no IPv4 address")
    if not (allowed := [each for each in found if sandbox.decide(each).is_allowed]):
        raise Denied(sandbox.decide(found[0]), found[0])
    return allowed


def _unreachable(target: ConnectionTarget, why: str) -> Denied:
    return Denied(Decision(False, DecisionReason.ORIGIN, why), target, 502)
