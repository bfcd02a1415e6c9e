"""Whether a sandbox may reach a destination, and why. Nothing else decides that."""

from dataclasses import dataclass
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
    ground: DecisionReason
    reason: str
    rule: str | None = None


@dataclass(frozen=True)
class ConnectionTarget:
    """Where a guest wants to go. With no port, it only wants to look the name up."""

    name: str | None
    port: int | None
    address: Address | None = None
    """The one that would be dialled; None before the name is resolved."""
    is_resolved: bool = True
    """False if the guest picked the address. The name, being only its claim, can then deny but not allow."""
    is_this_host: bool = False
    is_space: bool = False
    """One of Space's own services listens there."""
    is_left_to_proxy: bool = False
    """A proxy resolves the name, so the address is never known."""

    def __str__(self) -> str:
        """As an allow list would have it."""
        if self.name:
            return self.name if self.port in (None, *WEB_PORTS) else f"{self.name}:{self.port}"
        return f"{self.address}:{self.port}"


def judge(policy: Policy, bounds: PolicyLimits, goal: ConnectionTarget) -> Decision:
    """`policy` is the one in force."""
    kind = goal.address and (
        special_kind(goal.address) or ("this host's address" if goal.is_this_host else None)
    )
    if goal.is_space:
        return Decision(False, DecisionReason.PLATFORM, f"{goal} is one of Space's own ports")
    if goal.address and kind and not is_opened(goal.address, bounds.opened) and not _is_mirror(bounds, goal):
        return Decision(
            False, DecisionReason.PLATFORM, f"{goal} is at {kind}, which only the operator can open"
        )

    is_excepted = policy.egress.allow_wins and any(_allows(entry, goal) for entry in policy.egress.allow)
    for entry in () if is_excepted else policy.egress.deny:
        is_named = (goal.name and entry.has_name(goal.name)) or (
            goal.address and entry.has_address(goal.address)
        )
        if is_named and (not entry.ports or goal.port in entry.ports):
            return Decision(
                False, DecisionReason.DENY_RULE, f"{goal} is denied by the rule {entry}", str(entry)
            )
        if goal.is_left_to_proxy and _may_hold(entry, goal):
            why = f"only the proxy knows the address of {goal}, so the rule {entry} may deny it"
            return Decision(False, DecisionReason.DENY_RULE, why, str(entry))

    if bounds.ceiling is not None and not any(_allows(limit, goal) for limit in bounds.ceiling):
        return Decision(False, DecisionReason.CEILING, f"{goal} is beyond the operator's egress ceiling")

    for entry in policy.egress.allow:
        # "Everything" means the public internet, however it is spelt.
        if _allows(entry, goal) and not (kind and entry.network and entry.network.prefixlen == 0):
            return Decision(True, DecisionReason.ALLOW_RULE, f"allowed by the rule {entry}", str(entry))

    if policy.egress.default_action == "allow" and not kind:
        return Decision(True, DecisionReason.DEFAULT, "allowed by default")
    return Decision(
        False,
        DecisionReason.DEFAULT,
        f"{goal} is not in the sandbox's egress policy; add it to the allow list",
    )


def _may_hold(entry: Destination, goal: ConnectionTarget) -> bool:
    """Whether it could be the goal's, if the goal is on the public internet."""
    if not entry.network or entry.network.version != 4 or (entry.ports and goal.port not in entry.ports):
        return False
    return not is_special(entry.network)


def _is_mirror(bounds: PolicyLimits, goal: ConnectionTarget) -> bool:
    by_name = ConnectionTarget(goal.name, goal.port, None, goal.is_resolved)
    return bool(goal.address and is_private(goal.address)) and any(
        _allows(mirror, by_name) for mirror in bounds.mirrors
    )


def _allows(entry: Destination, goal: ConnectionTarget) -> bool:
    by_name = goal.name and goal.is_resolved and entry.has_name(goal.name)
    by_address = goal.address and entry.has_address(goal.address)
    return bool(by_name or by_address) and (goal.port is None or entry.allows_port(goal.port))
