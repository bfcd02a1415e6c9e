"""Whether a sandbox may reach a destination, and why. Nothing else decides that."""

from dataclasses import dataclass, replace
from enum import StrEnum

from space.model.egress.addresses import Address, is_opened, is_private, is_special, special_kind
from space.model.egress.destinations import WEB_PORTS, Destination
from space.model.egress.policy import Policy, PolicyLimits


class DecisionReason(StrEnum):
    """What a decision rests on, in order of precedence."""

    PLATFORM = "platform"
    DENY_RULE = "deny_rule"
    CEILING = "ceiling"
    ALLOW_RULE = "allow_rule"
    DEFAULT = "default"
    # The gateway's own, for what the policy allows.
    PROTOCOL = "protocol"
    LIMIT = "limit"
    SECRET = "secret"
    ORIGIN = "origin"


@dataclass(frozen=True)
class Decision:
    is_allowed: bool
    code: DecisionReason
    """The API and the metrics call this `ground`."""
    reason: str
    rule: str | None = None


@dataclass(frozen=True)
class ConnectionTarget:
    """Where a guest wants to connect. With no port, it only wants to look the name up."""

    name: str | None
    port: int | None
    address: Address | None = None
    """The address that would be dialled, or None before the name is resolved."""
    is_resolved: bool = True
    """False if the guest picked the address. The name, being only its claim, can then deny but not allow."""
    is_this_host: bool = False
    is_space: bool = False
    """One of Space's own services listens there."""
    is_left_to_proxy: bool = False
    """A proxy resolves the name, so the address is never known."""

    def __str__(self) -> str:
        """Formats it as an entry of an allow list."""
        if self.name:
            return self.name if self.port in (None, *WEB_PORTS) else f"{self.name}:{self.port}"
        return f"{self.address}:{self.port}"


def decide(policy: Policy, limits: PolicyLimits, target: ConnectionTarget) -> Decision:
    """Allows or denies a target. `policy` is the effective one, with its profiles expanded."""
    kind = target.address and (
        special_kind(target.address) or ("this host's address" if target.is_this_host else None)
    )
    if target.is_space:
        return Decision(False, DecisionReason.PLATFORM, f"{target} is one of Space's own ports")
    if (
        target.address
        and kind
        and not is_opened(target.address, limits.opened)
        and not _is_mirror(limits, target)
    ):
        return Decision(
            False, DecisionReason.PLATFORM, f"{target} is at {kind}, which only the operator can open"
        )

    is_excepted = policy.egress.allow_wins and any(_allows(entry, target) for entry in policy.egress.allow)
    for entry in () if is_excepted else policy.egress.deny:
        is_named = (target.name and entry.has_name(target.name)) or (
            target.address and entry.has_address(target.address)
        )
        if is_named and (not entry.ports or target.port in entry.ports):
            return Decision(
                False, DecisionReason.DENY_RULE, f"{target} is denied by the rule {entry}", str(entry)
            )
        if target.is_left_to_proxy and _may_contain(entry, target):
            why = f"only the proxy knows the address of {target}, so the rule {entry} may deny it"
            return Decision(False, DecisionReason.DENY_RULE, why, str(entry))

    if limits.ceiling is not None and not any(_allows(limit, target) for limit in limits.ceiling):
        return Decision(False, DecisionReason.CEILING, f"{target} is beyond the operator's egress ceiling")

    for entry in policy.egress.allow:
        # "Everything" means the public internet, however it is spelt.
        if _allows(entry, target) and not (kind and entry.network and entry.network.prefixlen == 0):
            return Decision(True, DecisionReason.ALLOW_RULE, f"allowed by the rule {entry}", str(entry))

    if policy.egress.default_action == "allow" and not kind:
        return Decision(True, DecisionReason.DEFAULT, "allowed by default")
    return Decision(
        False,
        DecisionReason.DEFAULT,
        f"{target} is not in the sandbox's egress policy; add it to the allow list",
    )


def decide_ssh(policy: Policy, limits: PolicyLimits, target: ConnectionTarget) -> Decision:
    """For SSH on a port that is otherwise inspected. A name without ports allows only HTTP and HTTPS."""

    def beyond_web(entries: list[Destination]) -> list[Destination]:
        return [entry for entry in entries if entry.network or entry.ports]

    if not (decision := decide(policy, limits, target)).is_allowed:
        return decision
    egress = policy.egress.model_copy(update={"allow": beyond_web(policy.egress.allow)})
    ceiling = None if limits.ceiling is None else beyond_web(limits.ceiling)
    decision = decide(policy.model_copy(update={"egress": egress}), replace(limits, ceiling=ceiling), target)
    if decision.is_allowed:
        return decision
    where = "the operator's egress ceiling" if decision.code is DecisionReason.CEILING else "the allow list"
    why = f"{target} is allowed only for HTTPS; for SSH, {where} needs {target.name}:{target.port}"
    return Decision(False, DecisionReason.PROTOCOL, why)


def _may_contain(entry: Destination, target: ConnectionTarget) -> bool:
    """Whether a range could hold the target's unknown address, if that is on the public internet."""
    if not entry.network or entry.network.version != 4 or (entry.ports and target.port not in entry.ports):
        return False
    return not is_special(entry.network)


def _is_mirror(limits: PolicyLimits, target: ConnectionTarget) -> bool:
    by_name = ConnectionTarget(target.name, target.port, None, target.is_resolved)
    return bool(target.address and is_private(target.address)) and any(
        _allows(mirror, by_name) for mirror in limits.mirrors
    )


def _allows(entry: Destination, target: ConnectionTarget) -> bool:
    by_name = target.name and target.is_resolved and entry.has_name(target.name)
    by_address = target.address and entry.has_address(target.address)
    return bool(by_name or by_address) and (target.port is None or entry.allows_port(target.port))
