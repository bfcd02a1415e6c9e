"""E2B's network options as a policy and its secrets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, ValidationError

from space.api.context import RequestContext
from space.api.e2b.addresses import ENVD_PORT
from space.api.e2b.requests import E2bBody, unsupported
from space.api.schemas.fields import Port, text_up_to
from space.control.db import secrets
from space.control.plane import ControlPlane
from space.control.records.sandboxes import SandboxRecord
from space.control.records.secrets import SecretLocation, SecretRecord
from space.model import limits
from space.model.egress.credentials import is_bound_to, may_go_in
from space.model.egress.destinations import Destination, host_name
from space.model.egress.policy import Policy, PolicyLimits
from space.model.errors import InvalidRequest
from space.model.template import PACKAGES_PROFILE
from space.model.text import printable

_PLACEHOLDER = re.compile(r"\$\{e2b\.([^{}]*)\}")
_PLAIN_HEADER = re.compile(r"(?i)accept(-.*)?|content-type|cache-control|user-agent|origin|.*-version")
_OWN_SECRETS = "e2b-header-"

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

    def shown(self) -> dict[str, Any]:
        """Without the headers whose values may be secrets."""
        rules = {
            host.lower(): [
                {"transform": {"headers": {k: v for k, v in headers.items() if _is_shown(k, v)}}}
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
        """One that was not made through this edge has no public port."""
        inbound = sandbox.e2b_settings.inbound
        return cls.model_validate({"allowPublicTraffic": False} if inbound is None else inbound)

    def kept(self) -> dict[str, Any]:
        if ENVD_PORT in (self.https_ports or ()):
            raise InvalidRequest(f"network.httpsPorts cannot hold {ENVD_PORT}")
        return self.model_dump(by_alias=True, exclude_none=True, include=set(InboundOptions.model_fields))


class Network(OutboundOptions, InboundOptions):
    pass


@dataclass(frozen=True)
class HeaderValue:
    text: str = field(repr=False)
    hosts: Sequence[str]
    headers: Sequence[str]


@dataclass(frozen=True)
class EgressSetup:
    policy: Policy
    values: dict[str, HeaderValue]
    """Of the headers that were given outright, by the names of the secrets that are to hold them."""

    @property
    def named_secrets(self) -> set[str]:
        return self.policy.secret_names - self.values.keys()

    @classmethod
    def of(
        cls,
        asked: OutboundOptions,
        has_internet: bool | None,
        bounds: PolicyLimits,
        edition: str,
        known: set[str],
    ) -> "EgressSetup":
        """Each `edition` has secrets of its own, so that no old rule ever sends a new value."""
        allow, deny = _destinations(asked.allow_out, "allowOut"), _destinations(asked.deny_out, "denyOut")
        if named := next((entry for entry in deny if not entry.network), None):
            raise InvalidRequest(f"network.denyOut takes addresses and ranges, not a name such as {named}")
        is_closed = has_internet is False or _has_everything(deny)
        if not deny and not is_closed and any(not entry.network for entry in allow):
            raise InvalidRequest(
                "a name in network.allowOut shuts nothing out; put ALL_TRAFFIC in denyOut too"
            )
        is_open = not is_closed or _has_everything(allow)
        has_mirrors = not deny and not is_closed and PACKAGES_PROFILE in bounds.profiles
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
        for written, listed in (asked.rules or {}).items():
            host = _rule_host(written)
            headers = {k.lower(): v for rule in listed for k, v in rule.transform.headers.items()}
            bindings = [_binding(name, value, values, edition, known) for name, value in headers.items()]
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
        return cls(
            policy,
            {
                name: HeaderValue(values[name], policy.hosts_of(name), policy.headers_of(name))
                for name in used
            },
        )


async def egress_of(
    context: RequestContext,
    asked: OutboundOptions,
    has_internet: bool | None,
    edition: str,
    sandbox: SandboxRecord | None = None,
) -> EgressSetup:
    """Refuses rules whose requests the gateway would refuse. It binds nothing."""
    plane, caller = context.plane, context.caller
    if not asked.rules:
        return EgressSetup.of(asked, has_internet, plane.policy_limits, edition, set())
    async with plane.database.connection() as connection:
        egress = EgressSetup.of(
            asked, has_internet, plane.policy_limits, edition, await secrets.list_names(connection, caller)
        )
        for secret in await secrets.resolve(connection, sandbox or caller, egress.named_secrets):
            if secret.hosts or secret.bound_by != caller.key_id:
                _require_bound(secret, egress.policy)
    return egress


async def bind_secrets(context: RequestContext, sandbox: SandboxRecord, egress: EgressSetup) -> None:
    """The caller's own that have no hosts yet, once the sandbox has these rules."""
    if not (names := egress.named_secrets):
        return
    policy = egress.policy
    async with context.plane.database.transaction() as connection:
        unbound = [each for each in await secrets.resolve(connection, sandbox, names) if not each.hosts]
        for secret in unbound:
            await secrets.bind_if_own_and_unbound(
                connection,
                context.caller,
                secret.id,
                policy.hosts_of(secret.name),
                policy.headers_of(secret.name),
            )
        # Another request may have bound one meanwhile.
        for secret in await secrets.resolve(connection, sandbox, names):
            _require_bound(secret, policy)
    for secret in unbound:
        await context.plane.gateways.grant_users_of(sandbox.organization_id, secret.name)


def _require_bound(secret: SecretRecord, policy: Policy) -> None:
    name = secret.name
    missing = [
        *(
            f"--host {host}"
            for host in policy.hosts_of(name)
            if not is_bound_to(tuple(secret.hosts), host, 443)
        ),
        *(
            f"--header {header}"
            for header in policy.headers_of(name)
            if not may_go_in(secret.headers, header)
        ),
    ]
    if missing:
        raise InvalidRequest(
            f"network.rules: the secret {name} is not bound to all that its rules name. "
            f"It needs {' '.join(missing)}, beside what `space secret ls` shows: "
            f"use `space secret set {name}`, or as an admin `space secret bind {name}`"
        )


async def store_values(plane: ControlPlane, sandbox: SandboxRecord, values: dict[str, HeaderValue]) -> None:
    """Until then, a request that needs one is refused."""
    if values:
        async with plane.database.transaction() as connection:
            for name, value in values.items():
                await secrets.upsert(
                    connection,
                    plane.gateways.keyring(),
                    _place(sandbox, name),
                    value.text,
                    hosts=value.hosts,
                    headers=value.headers,
                    key_id=None,
                    is_inline=True,
                )


async def values_of(plane: ControlPlane, sandbox: SandboxRecord) -> dict[str, HeaderValue]:
    if not (names := _secret_names(sandbox)):
        return {}
    async with plane.database.connection() as connection:
        names &= await secrets.list_inline_names(connection, sandbox.id)
        opened = await secrets.decrypt_for_sandbox(connection, plane.gateways.keyring(), sandbox, names)
    return {name: HeaderValue(secret.value, secret.hosts, secret.headers) for name, secret in opened.items()}


async def forget_values(plane: ControlPlane, sandbox: SandboxRecord, names: list[str] | None = None) -> None:
    """By default, those of the policy that this row has."""
    async with plane.database.connection() as connection:
        await secrets.delete_inline(
            connection, sandbox.id, _secret_names(sandbox) if names is None else names
        )


def _secret_names(sandbox: SandboxRecord) -> set[str]:
    return sandbox.network_policy.parse().secret_names if sandbox.network_policy else set()


def _place(sandbox: SandboxRecord, name: str) -> SecretLocation:
    return SecretLocation(sandbox.organization_id, sandbox.project_id, sandbox.id, name)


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


def _is_shown(header: str, value: str) -> bool:
    return bool(_PLACEHOLDER.search(value)) or _is_plain(header, value)


def _is_plain(header: str, value: str) -> bool:
    """Any other value may be a secret. To mask `application/json` as one would garble every reply."""
    return bool(_PLAIN_HEADER.fullmatch(header) and re.fullmatch("[^{}]{0,254}", value))


def _binding(
    header: str, value: str, values: dict[str, str], edition: str, known: set[str]
) -> dict[str, str]:
    where = f"the header {printable(header, 64)} in network.rules"
    if len(value) > limits.MAX_SECRET_CHARS or not re.fullmatch("[ -~]*", value := value.strip()):
        raise InvalidRequest(f"{where} must be at most {limits.MAX_SECRET_CHARS} printable ASCII characters")
    if not (named := _PLACEHOLDER.findall(value)):
        # The token alone is the secret, so that it is masked even where it comes back without its scheme.
        scheme = re.match("(?i)((bearer|basic|token) +)?", value)
        plain = value if _is_plain(header, value) else scheme[0] if scheme else ""
        values[name := f"{_OWN_SECRETS}{edition}-{len(values)}"] = value.removeprefix(plain)
        return {"header_name": header, "credential_reference_id": name, "format": plain + "{}"}
    if any(not each.startswith("secrets.") for each in named):
        raise unsupported(f"an identity token, as in {where},")
    if len(named) > 1:
        raise unsupported(f"more than one secret in a header, as in {where},")
    # E2B's own names are in lower case, and those that were set natively need not be.
    name = name if (name := named[0].removeprefix("secrets.")) in known else name.lower()
    return {"header_name": header, "credential_reference_id": name, "format": _PLACEHOLDER.sub("{}", value)}
