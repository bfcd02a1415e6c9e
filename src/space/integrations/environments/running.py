"""One running copy of a project."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from space import AsyncSandbox, policy
from space.integrations.environments.service import Service


@dataclass
class Running:
    services: dict[str, Service] = field(default_factory=dict)
    """In the file's order, without those that have finished."""
    sandboxes: list[AsyncSandbox] = field(default_factory=list)
    connected: list[AsyncSandbox] = field(default_factory=list)
    """Those with a service that the file gives a route out."""

    async def set_network_policy(self, network_policy: Mapping[str, Any] | None) -> None:
        """None closes the network. A service that the file gives no route out never has one."""
        for sandbox in self.connected:
            await sandbox.set_network_policy(network_policy or policy())

    async def delete(self) -> None:
        """Tries every sandbox before it raises the first error."""
        deletions = (sandbox.delete(missing_ok=True) for sandbox in self.sandboxes)
        for outcome in await asyncio.gather(*deletions, return_exceptions=True):
            if outcome:
                raise outcome
