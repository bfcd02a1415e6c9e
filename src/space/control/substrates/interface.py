"""What the control plane needs of a place where sandboxes run."""

import asyncio
import socket
from typing import Protocol

from space.model.runtimes import Menu
from space.rpc.agent import Agent
from space.rpc.messages import EnvironmentStatus, MachineSpec, StartPath, Status


class Substrate(Protocol):
    """Calls are safe to repeat, and raise ServiceUnavailable when they should be."""

    menu: Menu
    environments: list[EnvironmentStatus]
    changed: asyncio.Event
    """Set when `statuses` may hold news."""

    async def run(self) -> None:
        """Keeps these three current until it is cancelled."""

    async def start(self, sandbox_id: str, generation: int, spec: MachineSpec) -> StartPath: ...

    async def remove(self, sandbox_id: str, generation: int) -> None: ...

    async def statuses(self) -> list[Status]: ...

    async def listen(self, sandbox_id: str) -> list[socket.socket]: ...

    def agent(self, sandbox_id: str) -> Agent: ...
