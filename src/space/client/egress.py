"""The SDK's logic for network policies, secrets and the audit log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Self, TypedDict
from urllib.parse import urlencode

from space.client.http import Http, once, segment
from space.client.sandboxes import all_pages, given, path_of, wait
from space.client.values import fields_of
from space.model.errors import NotFound

Policy = Mapping[str, Any]
"""A network policy, as the API has it: see docs/egress.md."""


class SecretScope(TypedDict, total=False):
    scope: Literal["organization", "project", "sandbox"] | None
    sandbox_id: str | None


class BindOptions(SecretScope, total=False):
    headers: str | Sequence[str] | None


class SecretOptions(BindOptions, total=False):
    hosts: str | Sequence[str] | None
    rate_limit_per_minute: int | None


@dataclass(frozen=True)
class SecretInfo:
    name: str
    scope: str
    sandbox_id: str | None
    hosts: list[str]
    headers: list[str]
    rate_limit_per_minute: int | None
    updated_at: datetime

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
    port: int = 443,
    path_prefix: str | None = None,
    methods: Sequence[str] | None = None,
) -> dict[str, Any]:
    """A rule that adds the secret to requests for `host`. `Authorization` gets `Bearer {}` by default."""
    usual = "Bearer {}" if header.lower() == "authorization" else "{}"
    binding = {
        "header_name": header,
        "credential_reference_id": secret,
        "format": format or usual,
        "basic_user": basic_user,
    }
    return {
        "destination": {"exact_host": host, "port": port, "path_prefix": path_prefix},
        "credential_header_bindings": [binding],
        "supported_http_methods": None if methods is None else _listed(methods),
    }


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


async def get_policy(http: Http, sandbox_id: str) -> dict[str, Any] | None:
    try:
        return dict(await http.call("GET", f"{path_of(sandbox_id)}/network-policy"))
    except NotFound as error:
        if error.details.get("reason") != "no_policy":
            raise
        return None


async def set_policy(http: Http, sandbox_id: str, wanted: Policy | None) -> None:
    change = (
        {"mode": "inherit_template_default"} if wanted is None else {"mode": "set", "policy": dict(wanted)}
    )
    await wait(http, await http.call("PATCH", path_of(sandbox_id), {"network_policy": change}, once()))


async def suggest_policy(http: Http, sandbox_id: str) -> dict[str, Any]:
    return dict(await http.call("GET", f"{path_of(sandbox_id)}/network-policy/suggestion"))


async def events(
    http: Http, sandbox_id: str | None, decision: str | None, after: int, limit: int | None
) -> list[EgressEvent]:
    wanted = {"sandbox_id": sandbox_id, "decision": decision, "after": after}
    query = [(name, str(value)) for name, value in wanted.items() if value is not None]
    return [EgressEvent.from_json(item) for item in await all_pages(http, "/v1/egress-events", query, limit)]


async def profiles(http: Http) -> dict[str, list[dict[str, Any]]]:
    return {item["name"]: item["allow"] for item in await all_pages(http, "/v1/egress-profiles", [])}


async def set_secret(http: Http, name: str, value: str, options: SecretOptions) -> SecretInfo:
    body = _with_lists({"value": value, **given(options, SecretOptions.__optional_keys__)})
    return SecretInfo.from_json(await http.call("PUT", f"/v1/secrets/{segment(name)}", body))


async def bind_secret(http: Http, name: str, hosts: str | Sequence[str], options: BindOptions) -> SecretInfo:
    body = _with_lists({"hosts": hosts, **given(options, BindOptions.__optional_keys__)})
    return SecretInfo.from_json(await http.call("PATCH", f"/v1/secrets/{segment(name)}", body))


def _with_lists(body: dict[str, Any]) -> dict[str, Any]:
    return body | {name: _listed(body[name]) for name in ("hosts", "headers") if body.get(name) is not None}


async def delete_secret(http: Http, name: str, options: SecretScope) -> None:
    await http.delete(
        f"/v1/secrets/{segment(name)}?{urlencode(given(options, SecretScope.__optional_keys__))}"
    )


async def secrets(http: Http) -> list[SecretInfo]:
    return [SecretInfo.from_json(item) for item in await all_pages(http, "/v1/secrets", [])]


def _listed(texts: Sequence[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)
