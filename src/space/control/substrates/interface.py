"""What the control plane needs of a place where sandboxes run."""

import asyncio
import socket
from typing import Protocol

from space.model.runtimes import Menu
from space.model.template import Manifest
from space.rpc.agent import Agent
from space.rpc.messages import (
    DiskSource,
    EnvironmentStatus,
    MachineSpec,
    Saved,
    StartPath,
    Status,
    Stored,
    Turn,
)


class Substrate(Protocol):
    """Calls are safe to repeat, and raise ServiceUnavailable when they should be.

    `space.rpc.worker` says what each does.
    """

    menu: Menu
    environments: list[EnvironmentStatus]
    changed: asyncio.Event
    """Set when `statuses` may hold news."""

    async def run(self) -> None:
        """Keeps these three current until it is cancelled."""

    async def start(self, sandbox_id: str, generation: int, spec: MachineSpec) -> StartPath: ...

    async def remove(self, sandbox_id: str, generation: int) -> None: ...

    async def pause(self, turn: Turn) -> None: ...

    async def resume(self, turn: Turn) -> None: ...

    async def capture(self, turn: Turn, snapshot_id: str, source: Saved | None) -> None: ...

    async def store(self, turn: Turn, snapshot_id: str) -> Stored: ...

    async def restore(self, turn: Turn, saved: Saved, is_new: bool) -> None: ...

    async def start_from_disk(
        self, turn: Turn, spec: MachineSpec, fallback: Saved | None, has_own: bool
    ) -> DiskSource: ...

    async def forget(self, snapshot_id: str, may_be_stored: bool) -> None: ...

    async def store_template(self, digest: str) -> None: ...

    async def import_template(self, digest: str, bucket: str) -> Manifest: ...

    async def statuses(self) -> list[Status]: ...

    async def listen(self, sandbox_id: str) -> list[socket.socket]: ...

    def agent(self, sandbox_id: str) -> Agent: ...
