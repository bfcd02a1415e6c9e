"""Network policies, and the records of secrets and of the egress log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Self, TypedDict

from space.client.http import fields_of
from space.model.errors import InvalidRequest

Policy = Mapping[str, Any]
"""A network policy, as the API has it: see docs/egress.md."""


class SecretScope(TypedDict, total=False):
    scope: Literal["organization", "project", "sandbox"] | None
    sandbox_id: str | None


class BindOptions(SecretScope, total=False):
    headers: str | Sequence[str] | None
    query_parameters: str | Sequence[str] | None


class SecretOptions(BindOptions, total=False):
    hosts: str | Sequence[str] | None
    rate_limit_per_minute: int | None
    """0 removes the limit. None keeps it."""
    replace: bool
    """If false, a secret of this name and scope is a Conflict."""
    reinstate: bool
    """If false, a revoked secret of this name and scope is a Conflict. By default it is a warning."""


@dataclass(frozen=True)
class SecretInfo:
    name: str
    scope: str
    sandbox_id: str | None
    hosts: list[str]
    headers: list[str]
    rate_limit_per_minute: int | None
    updated_at: datetime
    query_parameters: list[str]

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        return cls(**fields_of(cls, body, "updated_at"))


@dataclass(frozen=True)
class EgressEvent:
    id: int
    sandbox_id: str
    at: datetime
    count: int
    decision: Literal["allow", "deny"]
    kind: str
    name: str | None
    address: str | None
    port: int | None
    ground: str
    rule: str | None
    reason: str
    method: str | None
    path: str | None
    secrets: list[str]

    @property
    def destination(self) -> str:
        host = self.name or self.address or "?"
        return f"{host}:{self.port}" if self.port else host

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        return cls(**fields_of(cls, body, "at"))


def credential(
    secret: str,
    host: str,
    *,
    header: str = "Authorization",
    format: str | None = None,  # noqa: A002
    basic_user: str | None = None,
    query_parameter: str | None = None,
    port: int = 443,
    path_prefix: str | None = None,
    methods: Sequence[str] | None = None,
) -> dict[str, Any]:
    """A rule that adds the secret to requests for `host`. `Authorization` gets `Bearer {}` by default."""
    rule = {
        "destination": {"exact_host": host, "port": port, "path_prefix": path_prefix},
        "supported_http_methods": None if methods is None else _listed(methods),
    }
    if query_parameter is not None:
        if (header, format, basic_user) != ("Authorization", None, None):
            raise InvalidRequest("query_parameter cannot go with header, format or basic_user")
        in_query = {"parameter_name": query_parameter, "credential_reference_id": secret}
        return {**rule, "credential_query_bindings": [in_query]}
    usual = "Bearer {}" if header.lower() == "authorization" else "{}"
    binding = {
        "header_name": header,
        "credential_reference_id": secret,
        "format": format or usual,
        "basic_user": basic_user,
    }
    return {**rule, "credential_header_bindings": [binding]}


def policy(
    allow: Sequence[str] = (),
    *,
    deny: Sequence[str] = (),
    profiles: Sequence[str] = (),
    credentials: Sequence[Mapping[str, Any]] = (),
) -> dict[str, Any]:
    """A network policy. `*` allows the public internet, and each credential's host is allowed too."""
    allowed = _listed(allow)
    for destination in (rule["destination"] for rule in credentials):
        port = destination.get("port", 443)
        allowed.append(destination["exact_host"] + ("" if port == 443 else f":{port}"))
    egress = {
        "default_action": "allow" if "*" in allowed else "deny",
        "allow": [entry for entry in dict.fromkeys(allowed) if entry != "*"],
        "deny": _listed(deny),
        "profiles": _listed(profiles),
    }
    return {"egress": egress, "network_credential_rules": list(credentials)}


def with_lists(body: dict[str, Any]) -> dict[str, Any]:
    lists = ("hosts", "headers", "query_parameters")
    return body | {name: _listed(body[name]) for name in lists if body.get(name) is not None}


def _listed(texts: Sequence[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)
