"""Harbor's network modes as Space's policies."""

from collections.abc import Collection, Sequence
from typing import Any

from harbor.models.task.config import NetworkMode, NetworkPolicy

from space import policy
from space.integrations.harbor.options import Credential
from space.model.template import PACKAGES_PROFILE


def policy_for(
    network: NetworkPolicy, credentials: Sequence[Credential], profiles: Collection[str]
) -> dict[str, Any]:
    """`profiles` are those that the server has. A credential never opens a host that the task has closed."""
    if network.network_mode == NetworkMode.PUBLIC:
        mirrors = [PACKAGES_PROFILE] if PACKAGES_PROFILE in profiles else []
        return policy(["*"], profiles=mirrors, credentials=[each.rule() for each in credentials])
    hosts = network.allowed_hosts  # Empty for `no-network`.
    return policy(hosts, credentials=[each.rule() for each in credentials if _is_listed(each.host, hosts)])


def _is_listed(host: str, entries: Sequence[str]) -> bool:
    name = host.lower().removesuffix(".")
    return any(name == entry or (entry.startswith("*.") and name.endswith(entry[1:])) for entry in entries)
