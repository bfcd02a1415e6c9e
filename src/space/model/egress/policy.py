"""A sandbox's network policy, and the limits that the operator sets on every policy."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from space.model import limits
from space.model.egress.addresses import Network, is_opened, special_kind
from space.model.egress.credentials import CredentialRule
from space.model.egress.destinations import Destination, StrictModel
from space.model.errors import Forbidden, InvalidRequest

_AnyCase = BeforeValidator(lambda text: text.strip().lower() if isinstance(text, str) else text)
Destinations = Annotated[list[Destination], Field(max_length=limits.MAX_DESTINATIONS)]


def _short_name(name: str) -> str:
    """Not in the pattern, where 128 copies of a Unicode class take every process 60 ms to compile."""
    if len(name) > 128:
        raise ValueError("a profile's name has at most 128 characters")
    return name


_ProfileName = Annotated[str, _AnyCase, Field(pattern=r"^[\w.-]+$"), AfterValidator(_short_name)]


class Egress(StrictModel):
    default_action: Annotated[Literal["allow", "deny"], _AnyCase] = "deny"
    allow: Destinations = Field([])
    deny: Destinations = Field([])
    profiles: list[_ProfileName] = Field(
        [], max_length=limits.MAX_PROFILES, description="The operator's named lists, added to `allow`."
    )
    allow_wins: bool = Field(
        False, exclude_if=lambda wins: not wins, description="Where both lists name a destination."
    )


class Policy(StrictModel):
    version: Literal["v1"] = "v1"
    egress: Egress = Field(default_factory=Egress, description="By default, nothing is allowed.")
    tls_interception: Annotated[Literal["on", "off"], _AnyCase] = "on"
    tls_interception_exemptions: Destinations = Field([])
    network_credential_rules: list[CredentialRule] = Field([], max_length=limits.MAX_CREDENTIAL_RULES)

    @property
    def secret_names(self) -> set[str]:
        rules = self.network_credential_rules
        return {binding.credential_reference_id for rule in rules for binding in rule.bindings}

    def hosts_of(self, secret: str) -> list[str]:
        """Returns the hosts that the policy's rules send a secret to."""
        return sorted(
            {
                str(rule.destination)
                for rule in self.network_credential_rules
                for binding in rule.bindings
                if binding.credential_reference_id == secret
            }
        )

    def headers_of(self, secret: str) -> list[str]:
        return sorted(
            {
                binding.header_name
                for rule in self.network_credential_rules
                for binding in rule.credential_header_bindings
                if binding.credential_reference_id == secret
            }
        )

    def with_allowed(self, more: list[Destination]) -> Self:
        return self.model_copy(
            update={"egress": self.egress.model_copy(update={"allow": [*self.egress.allow, *more]})}
        )

    def is_exempt(self, name: str, port: int) -> bool:
        return self.tls_interception == "off" or any(
            exempt.has_name(name) and (not exempt.ports or port in exempt.ports)
            for exempt in self.tls_interception_exemptions
        )


CLOSED = Policy()


@dataclass(frozen=True)
class PolicyLimits:
    """The operator's limits. They apply at each decision, so also to policies stored before a change."""

    ceiling: list[Destination] | None = None
    opened: list[Network] = field(default_factory=list)
    permits_exemptions: bool = False
    profiles: Mapping[str, list[Destination]] = field(default_factory=dict)
    mirrors: list[Destination] = field(default_factory=list)
    """Names that a policy may allow even though they lead to a private address."""

    def with_profiles(self, stored: Mapping[str, list[Any]]) -> "PolicyLimits":
        """Adds stored profiles. Those from the settings take precedence."""
        parsed = {name: list(map(Destination.model_validate, allow)) for name, allow in stored.items()}
        return replace(self, profiles={**parsed, **self.profiles})

    def effective(self, policy: Policy) -> Policy:
        """Returns the policy with its profiles expanded, and without what the operator no longer permits."""
        policy = policy.with_allowed(
            [entry for name in policy.egress.profiles for entry in self.profiles.get(name, ())]
        )
        if self.permits_exemptions:
            return policy
        return policy.model_copy(update={"tls_interception": "on", "tls_interception_exemptions": []})

    def admit(self, policy: Policy) -> None:
        """Refuses a policy that would not do what it says."""
        if unknown := set(policy.egress.profiles) - self.profiles.keys():
            known = ", ".join(self.profiles) or "none"
            raise InvalidRequest(
                f"there is no egress profile {min(unknown)}; there are {known}",
                field=_field("egress.profiles"),
            )
        if (
            policy.tls_interception == "off" or policy.tls_interception_exemptions
        ) and not self.permits_exemptions:
            raise Forbidden(
                "passing TLS through lets a guest reach other sites on an allowed address; "
                "the operator can permit it with egress_permit_exemptions",
                field=_field(
                    "tls_interception" if policy.tls_interception == "off" else "tls_interception_exemptions"
                ),
            )
        if any(exempt.network for exempt in policy.tls_interception_exemptions):
            raise InvalidRequest("an exemption must be a name", field=_field("tls_interception_exemptions"))
        for entry in policy.egress.allow:
            self._admit_allow(entry)
        allowed = self.effective(policy).egress
        for rule in policy.network_credential_rules:
            host, port = rule.destination.exact_host, rule.destination.port
            if port == 80 or policy.is_exempt(host, port):
                raise InvalidRequest(
                    f"a secret goes only over intercepted TLS, which {host}:{port} would not be",
                    field=_field("network_credential_rules"),
                )
            if allowed.default_action == "deny" and not any(
                entry.has_name(host) and entry.allows_port(port) for entry in allowed.allow
            ):
                raise InvalidRequest(
                    f"a credential rule grants no access; "
                    f"add {host}{'' if port == 443 else f':{port}'} to egress.allow",
                    field=_field("network_credential_rules"),
                )

    def _admit_allow(self, entry: Destination) -> None:
        if self.ceiling is not None and not any(limit.covers(entry) for limit in self.ceiling):
            raise Forbidden(f"{entry} is beyond the operator's egress ceiling", field=_field("egress.allow"))
        if (
            entry.network
            and (kind := special_kind(entry.network[0]))
            and kind == special_kind(entry.network[-1])
        ):
            inside = [opened[0] for opened in self.opened if entry.has_address(opened[0])]
            if not any(is_opened(address, self.opened) for address in (entry.network[0], *inside)):
                raise Forbidden(
                    f"{entry} is {kind}; only the operator can open it, with --egress-private-cidr",
                    field=_field("egress.allow"),
                )


def _field(path: str) -> str:
    return f"network_policy.{path}"
