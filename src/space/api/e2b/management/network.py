"""Translates E2B's network options to a policy and its secrets."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, ValidationError

from space.api.dependencies import CurrentCaller, Egress, Secrets, construct
from space.api.e2b.addresses import ENVD_PORT
from space.api.e2b.requests import E2bBody, unsupported
from space.api.schemas.fields import Port, text_up_to
from space.control.records.sandboxes import SandboxRecord
from space.control.records.secrets import SecretValue
from space.model import limits
from space.model.egress.destinations import Destination, host_name
from space.model.egress.policy import Policy, PolicyLimits
from space.model.errors import InvalidRequest
from space.model.template import PACKAGES_PROFILE
from space.model.text import printable

_PLACEHOLDER = re.compile(r"\$\{e2b\.([^{}]*)\}")
_PUBLIC_HEADER = re.compile(r"(?i)accept(-.*)?|content-type|cache-control|user-agent|origin|.*-version")
_INLINE_PREFIX = "e2b-header-"

Text = Annotated[str, text_up_to(1024)]
Listed = Annotated[list[Text], Field(max_length=limits.MAX_DESTINATIONS)]


class Transform(E2bBody):
    prefix = "network.rules.transform."

    headers: dict[Text, str] = Field({}, max_length=limits.MAX_BINDINGS, repr=False)


class Rule(E2bBody):
    prefix = "network.rules."

    transform: Transform = Transform()


class OutboundOptions(E2bBody):
    prefix = "network."

    allow_out: Listed | None = None
    deny_out: Listed | None = None
    rules: dict[Text, Annotated[list[Rule], Field(max_length=limits.MAX_BINDINGS)]] | None = Field(
        None, max_length=limits.MAX_CREDENTIAL_RULES
    )

    def redacted(self) -> dict[str, Any]:
        """Returns the options without the headers whose values may be secrets."""
        rules = {
            host.lower(): [
                {"transform": {"headers": {k: v for k, v in headers.items() if _is_echoed(k, v)}}}
                if (headers := rule.transform.headers)
                else {}
                for rule in listed
            ]
            for host, listed in (self.rules or {}).items()
        }
        given = {"allowOut": self.allow_out, "denyOut": self.deny_out, "rules": rules}
        return {name: value for name, value in given.items() if value}


class InboundOptions(E2bBody):
    allow_public_traffic: bool = True
    expose_localhost_ports: bool = True
    mask_request_host: str | None = Field(None, pattern=r"^([A-Za-z0-9._:\[\]-]|\$\{PORT\}){0,256}$")
    https_ports: list[Port] | None = Field(None, max_length=1024)

    @classmethod
    def of(cls, sandbox: SandboxRecord) -> "InboundOptions":
        """A sandbox that was created through the native API has no public port."""
        inbound = sandbox.e2b_settings.inbound
        return cls.model_validate({"allowPublicTraffic": False} if inbound is None else inbound)

    def to_stored(self) -> dict[str, Any]:
        if ENVD_PORT in (self.https_ports or ()):
            raise InvalidRequest(f"network.httpsPorts cannot hold {ENVD_PORT}")
        return self.model_dump(by_alias=True, exclude_none=True, include=set(InboundOptions.model_fields))


class Network(OutboundOptions, InboundOptions):
    pass


@dataclass(frozen=True)
class EgressSetup:
    policy: Policy
    inline: dict[str, SecretValue]
    """The header values that the rules write out, by the names of the secrets that are to hold them."""

    @property
    def named_secrets(self) -> set[str]:
        return self.policy.secret_names - self.inline.keys()

    @classmethod
    def of(
        cls,
        options: OutboundOptions,
        has_internet: bool | None,
        policy_limits: PolicyLimits,
        revision: str,
        known: set[str],
    ) -> "EgressSetup":
        """Each `revision` has secrets of its own, so that no old rule ever sends a new value."""
        allow, deny = _destinations(options.allow_out, "allowOut"), _destinations(options.deny_out, "denyOut")
        if named := next((entry for entry in deny if not entry.network), None):
            raise InvalidRequest(f"network.denyOut takes addresses and ranges, not a name such as {named}")
        is_closed = has_internet is False or _has_everything(deny)
        if not deny and not is_closed and any(not entry.network for entry in allow):
            raise InvalidRequest(
                "a name in network.allowOut shuts nothing out; put ALL_TRAFFIC in denyOut too"
            )
        is_open = not is_closed or _has_everything(allow)
        has_mirrors = not deny and not is_closed and PACKAGES_PROFILE in policy_limits.profiles
        deny = [] if is_closed or _has_everything(allow) else deny
        egress = {
            "default_action": "allow" if is_open else "deny",
            "allow": [entry for entry in allow if not _has_everything([entry])],
            "deny": deny,
            "allow_wins": bool(allow and deny),
            "profiles": [PACKAGES_PROFILE] * has_mirrors,
        }
        values: dict[str, str] = {}
        rules = []
        for host_text, listed in (options.rules or {}).items():
            host = _rule_host(host_text)
            headers = {k.lower(): v for rule in listed for k, v in rule.transform.headers.items()}
            bindings = [_binding(name, value, values, revision, known) for name, value in headers.items()]
            # A rule grants nothing, so one for a host that is not allowed does nothing.
            if bindings and (is_open or any(each.has_name(host) and each.allows_port(443) for each in allow)):
                rules.append({"destination": {"exact_host": host}, "credential_header_bindings": bindings})
            elif bindings and any(entry.network for entry in allow):
                raise InvalidRequest(f"for its rule to apply, put {host} in network.allowOut by name")
        try:
            policy = Policy.model_validate({"egress": egress, "network_credential_rules": rules})
        except ValidationError as invalid:
            problem = invalid.errors()[0]
            raise InvalidRequest(f"network.rules: {problem['loc'][-1]}: {problem['msg']}") from None
        used = values.keys() & policy.secret_names
        inline = {
            name: SecretValue(values[name], policy.hosts_of(name), policy.headers_of(name)) for name in used
        }
        return cls(policy, inline)


@dataclass
class NetworkPlanner:
    secrets: Secrets
    egress: Egress
    caller: CurrentCaller

    async def plan(
        self,
        options: OutboundOptions,
        has_internet: bool | None,
        revision: str,
        sandbox: SandboxRecord | None = None,
    ) -> EgressSetup:
        """Translates the options, and refuses rules that the gateway would refuse. It changes nothing."""
        known = await self.secrets.list_names(self.caller) if options.rules else set()
        setup = EgressSetup.of(options, has_internet, self.egress.limits, revision, known)
        if options.rules:
            await self.secrets.require_bindable(self.caller, sandbox, setup.policy, setup.named_secrets)
        return setup


Planner = Annotated[NetworkPlanner, construct(NetworkPlanner)]


def _destinations(listed: list[str] | None, name: str) -> list[Destination]:
    try:
        return [Destination.model_validate("0.0.0.0/0" if text == "*" else text) for text in listed or ()]
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        why = problem["msg"].removeprefix("Value error, ")
        raise InvalidRequest(f"network.{name}: {printable(str(problem['input']), 100)}: {why}") from None


def _has_everything(listed: list[Destination]) -> bool:
    return any(entry.cidr == "0.0.0.0/0" and not entry.ports for entry in listed)


def _rule_host(text: str) -> str:
    if "*" in text:
        raise unsupported(
            "a wildcard in network.rules, which would send a secret to hosts that nobody named,"
        )
    try:
        return host_name(text)
    except ValueError as error:
        raise InvalidRequest(f"network.rules: {printable(text, 100)} {error}") from None


def _is_echoed(header: str, value: str) -> bool:
    return bool(_PLACEHOLDER.search(value)) or _is_public(header, value)


def _is_public(header: str, value: str) -> bool:
    """Whether a header is surely no secret. Masking `application/json` as one would garble every reply."""
    return bool(_PUBLIC_HEADER.fullmatch(header) and re.fullmatch("[^{}]{0,254}", value))


def _binding(
    header: str, value: str, values: dict[str, str], revision: str, known: set[str]
) -> dict[str, str]:
    where = f"the header {printable(header, 64)} in network.rules"
    if len(value) > limits.MAX_SECRET_CHARS or not re.fullmatch("[ -~]*", value := value.strip()):
        raise InvalidRequest(f"{where} must be at most {limits.MAX_SECRET_CHARS} printable ASCII characters")
    if not (named := _PLACEHOLDER.findall(value)):
        # The token alone is the secret, so that it is masked even where it comes back without its scheme.
        scheme = re.match("(?i)((bearer|basic|token) +)?", value)
        plain = value if _is_public(header, value) else scheme[0] if scheme else ""
        values[name := f"{_INLINE_PREFIX}{revision}-{len(values)}"] = value.removeprefix(plain)
        return {"header_name": header, "credential_reference_id": name, "format": plain + "{}"}
    if any(not each.startswith("secrets.") for each in named):
        raise unsupported(f"an identity token, as in {where},")
    if len(named) > 1:
        raise unsupported(f"more than one secret in a header, as in {where},")
    # E2B's own names are in lower case, and those that were set natively need not be.
    name = name if (name := named[0].removeprefix("secrets.")) in known else name.lower()
    return {"header_name": header, "credential_reference_id": name, "format": _PLACEHOLDER.sub("{}", value)}
