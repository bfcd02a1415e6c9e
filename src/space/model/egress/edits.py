"""Changes to single rules of a policy, and the allow rules that a deny rule makes useless."""

from pydantic import Field

from space.model import limits
from space.model.egress.destinations import WEB_PORTS, Destination, StrictModel
from space.model.egress.policy import Destinations, Policy
from space.model.errors import Conflict, InvalidRequest

_MAX_NAMED_IN_WARNING = 5


class PolicyEdit(StrictModel):
    """Removals come first. A rule that is there already, or is gone already, is no error."""

    add_allow: list[Destination] = Field([], max_length=limits.MAX_RULES_PER_EDIT)
    add_deny: list[Destination] = Field([], max_length=limits.MAX_RULES_PER_EDIT)
    remove_allow: Destinations = Field([])
    remove_deny: Destinations = Field([])

    def apply(self, policy: Policy) -> Policy:
        """Raises Conflict if a rule of the other list would overrule a new rule."""
        allow = _edited("allow", policy.egress.allow, self.remove_allow, self.add_allow)
        deny = _edited("deny", policy.egress.deny, self.remove_deny, self.add_deny)
        if policy.egress.allow_wins:
            for entry in self.add_deny:
                _refuse(entry, "allowed", [rule for rule in allow if rule.covers(entry)], "add_deny")
        else:
            for entry in self.add_allow:
                _refuse(entry, "denied", [rule for rule in deny if _denies_a_port(rule, entry)], "add_allow")
        egress = policy.egress.model_copy(update={"allow": allow, "deny": deny})
        return policy.model_copy(update={"egress": egress})


def overruled_warning(policy: Policy) -> str | None:
    """Names the allow rules of which the deny list leaves nothing. An exception to a rule is not one."""
    if policy.egress.allow_wins or not policy.egress.deny:
        return None
    # By lookup, since a policy at its limits has a million pairs of rules.
    by_host: dict[str, list[Destination]] = {}
    for rule in policy.egress.deny:
        by_host.setdefault(str(rule.network or rule.domain or rule.wildcard_domain), []).append(rule)
    lengths = sorted({rule.network.prefixlen for rule in policy.egress.deny if rule.network})
    found = []
    for entry in policy.egress.allow:
        rules = (rule for host in _hosts_around(entry, lengths) for rule in by_host.get(host, ()))
        if denying := next((rule for rule in rules if _denies_every_port(rule, entry)), None):
            found.append(f"{entry} stays denied by the rule {denying}")
            if len(found) == _MAX_NAMED_IN_WARNING:
                break
    return f"a deny rule wins over an allow rule, so {', and '.join(found)}" if found else None


def _hosts_around(entry: Destination, prefix_lengths: list[int]) -> list[str]:
    """Returns the names, wildcards and ranges that contain all of the entry's hosts."""
    if network := entry.network:
        return [str(network.supernet(new_prefix=n)) for n in prefix_lengths if n <= network.prefixlen]
    labels = (entry.domain or entry.wildcard_domain or "").split(".")
    return [".".join(labels), *(".".join(["*", *labels[at:]]) for at in range(1, len(labels)))]


def _denies_every_port(rule: Destination, entry: Destination) -> bool:
    ports = entry.ports or (() if entry.network else WEB_PORTS)
    return not rule.ports or (bool(ports) and set(ports) <= set(rule.ports))


def _denies_a_port(rule: Destination, entry: Destination) -> bool:
    if entry.network:
        has_hosts = rule.has_address(entry.network[0]) and rule.has_address(entry.network[-1])
    else:
        has_hosts = rule.has_name(entry.domain or entry.wildcard_domain or "")
    return has_hosts and (not rule.ports or any(map(entry.allows_port, rule.ports)))


def _edited(
    name: str, rules: list[Destination], removed: list[Destination], added: list[Destination]
) -> list[Destination]:
    gone = set(map(str, removed))
    by_text = {str(rule): rule for rule in rules if str(rule) not in gone}
    by_text |= {str(rule): rule for rule in added}
    if len(by_text) > limits.MAX_DESTINATIONS:
        raise InvalidRequest(
            f"the {name} list holds at most {limits.MAX_DESTINATIONS} rules", field=f"add_{name}"
        )
    return list(by_text.values())


def _refuse(entry: Destination, outcome: str, rules: list[Destination], field: str) -> None:
    if rules:
        raise Conflict(
            f"{entry} would stay {outcome} by the rule {rules[0]}; remove that rule too",
            reason="overruled",
            rules=" ".join(map(str, rules)),
            field=field,
        )
