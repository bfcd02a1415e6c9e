"""From what a guest dialled and claims, to the addresses that the gateway may dial for it."""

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
_TRUST = "have the operator list the name in `proxy_trusted_destinations`"


async def by_name(
    sandbox: GatewaySandbox, name: str | None, dialled: ConnectionTarget
) -> list[ConnectionTarget]:
    """For a connection that names its host. An allowed name's addresses are ours, never the guest's."""
    claimed = replace(dialled, name=name, is_resolved=False)
    if name and (decision := sandbox.judge(unresolved := ConnectionTarget(name, dialled.port))).is_allowed:
        return await _resolved(sandbox, unresolved)
    if sandbox.judge(claimed).is_allowed:
        return [claimed]
    raise Denied(decision, unresolved) if name else Denied(sandbox.judge(claimed), claimed)


async def by_address(sandbox: GatewaySandbox, dialled: ConnectionTarget) -> list[ConnectionTarget]:
    """For a connection that names nothing. Its address must be allowed, or be an allowed name's right now."""
    if (decision := sandbox.judge(dialled)).is_allowed:
        given = sandbox.names_given(dialled.address)[:1]
        return [replace(dialled, name=given[0], is_resolved=False)] if given else [dialled]
    hinted = sandbox.names_given(dialled.address)
    listed = [
        entry.domain for entry in sandbox.policy.egress.allow if entry.domain and dialled.port in entry.ports
    ]
    candidates = [ConnectionTarget(name, dialled.port) for name in dict.fromkeys([*hinted, *listed])]
    for named in [goal for goal in candidates if sandbox.judge(goal).is_allowed][:_MAX_CANDIDATES]:
        with suppress(Denied):
            found = await _resolved(sandbox, named)
            # A name may have moved since it was given out, and the guest then goes where the name has.
            if same := [goal for goal in found if goal.address == dialled.address] or (
                named.name in hinted and found
            ):
                return same
    if hinted and not (named_decision := sandbox.judge(candidates[0])).is_allowed:
        raise Denied(named_decision, candidates[0])
    raise Denied(decision, dialled)


async def dial(
    sandbox: GatewaySandbox,
    flow: Flow,
    kind: Kind,
    goals: list[ConnectionTarget],
    *,
    is_verified: bool = False,
) -> socket.socket:
    """`is_verified`: the origin will have to prove its name by TLS before anything is sent to it."""
    client = sandbox.shared.proxy
    await _refuse_the_proxy(sandbox, goals[:_MAX_ATTEMPTS])
    for flow.goal in dict.fromkeys(_as_dialled(sandbox, goal, is_verified) for goal in goals[:_MAX_ATTEMPTS]):
        goal = flow.goal
        # Again, since the policy may have changed meanwhile. From here on, a change cuts the flow.
        if not (decision := sandbox.judge(goal)).is_allowed:
            raise Denied(decision, goal)
        if goal.is_left_to_proxy and not is_verified and not client.trusts(goal):
            why = (
                f"only the proxy knows the address of {goal}, which could be private; use HTTPS, or {_TRUST}"
            )
            raise Denied(Decision(False, DecisionReason.PLATFORM, why), goal)
        await sandbox.record(kind, goal, decision)
        # A name that the guest only claims must not match `no_proxy`.
        is_its_name = goal.is_resolved or goal.name in sandbox.names_given(goal.address)
        proxy = client.choose(goal if is_its_name else replace(goal, name=None))
        # A proxy replaces a request's Host by its URL's, so a request to an address needs a tunnel.
        flow.forwarder = proxy if kind == "http" and goal.is_left_to_proxy else None
        try:
            connection = await sandbox.exit.new_socket()
            if proxy:
                return await client.dial(proxy, goal, connection, tunnels=not flow.forwarder)
            return await sandbox.shared.outside.dial(goal, connection)
        except OSError as error:
            why = error.strerror or "it did not answer"
            if isinstance(error, TunnelRefused) and goal.name and goal.address:
                why += f" for its address; if the proxy takes only names, {_TRUST}"
    raise _unreachable(goals[0], f"cannot connect to {goals[0]}: {why}")


async def _refuse_the_proxy(sandbox: GatewaySandbox, goals: list[ConnectionTarget]) -> None:
    for goal in goals:
        try:
            if await sandbox.shared.proxy.is_proxy(goal):
                raise Denied(Decision(False, DecisionReason.PLATFORM, f"{goal} is the company's proxy"), goal)
        except OSError as error:
            raise _unreachable(goal, f"cannot connect to {goal}: {error.strerror}") from None


def _as_dialled(sandbox: GatewaySandbox, goal: ConnectionTarget, is_verified: bool) -> ConnectionTarget:
    """Many proxies take only names. But a proxy may find another address for a name than the one that was
    judged, so it gets the name only where that can do no harm."""
    client = sandbox.shared.proxy
    if not (goal.name and goal.is_resolved and client.choose(goal) and (is_verified or client.trusts(goal))):
        return goal
    named = ConnectionTarget(goal.name, goal.port, is_left_to_proxy=True)
    return named if client.choose(named) and sandbox.judge(named).is_allowed else goal


async def dial_tls(
    sandbox: GatewaySandbox, flow: Flow, goals: list[ConnectionTarget], *, offers_http2: bool
) -> ByteStream:
    goal, context = goals[0], sandbox.shared.outside.context(offers_http2=offers_http2)
    connection = await dial(sandbox, flow, "tls", goals, is_verified=True)
    try:
        return await ByteStream.over(connection, context, goal.name or str(goal.address))
    except ssl.SSLCertVerificationError as error:
        raise _unreachable(goal, f"the certificate of {goal} is not valid: {error.verify_message}") from None
    except OSError as error:
        raise _unreachable(goal, f"the TLS handshake with {goal} failed: {type(error).__name__}") from None


async def _resolved(sandbox: GatewaySandbox, goal: ConnectionTarget) -> list[ConnectionTarget]:
    assert goal.name
    try:
        found = await sandbox.shared.proxy.resolve(goal.name, goal.port)
    except (NoSuchName, LookupFailed) as error:
        raise _unreachable(goal, str(error)) from None
    if not found:
        raise _unreachable(goal, f"{goal.name} has no IPv4 address")
    if not (allowed := [each for each in found if sandbox.judge(each).is_allowed]):
        raise Denied(sandbox.judge(found[0]), found[0])
    return allowed


def _unreachable(goal: ConnectionTarget, why: str) -> Denied:
    return Denied(Decision(False, DecisionReason.ORIGIN, why), goal, 502)
