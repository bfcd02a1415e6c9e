"""What the control plane needs of a place where sandboxes run."""

import asyncio
import socket
from collections.abc import AsyncIterable
from typing import Protocol
from uuid import UUID

from space.model.runtimes import Menu
from space.model.template import Manifest
from space.rpc.agent import Agent
from space.rpc.messages import (
    Cause,
    DiskSource,
    EnvironmentStatus,
    MachineSpec,
    Made,
    Mount,
    Placing,
    Saved,
    SavedVolume,
    Selected,
    StartPath,
    Status,
    Stored,
    Turn,
)


class Workbench(Protocol):
    """Where builds keep their files. `space.rpc.worker` says what each call does."""

    async def put_blob(self, owner: UUID, parts: AsyncIterable[bytes]) -> str: ...

    async def has_blob(self, owner: UUID, digest: str) -> bool: ...

    async def forget_blobs(self, owner: UUID) -> None: ...

    async def flatten(self, owner: UUID, stack: list[str]) -> Made: ...

    async def import_archive(self, owner: UUID, blob: str) -> Made: ...

    async def export(self, owner: UUID, sandbox_id: str) -> Made: ...

    async def configure(self, template: str, manifest: Manifest) -> Made: ...

    async def select(
        self, owner: UUID, source: str, is_template: bool, patterns: list[str], unpack: bool
    ) -> Selected: ...

    async def place(self, sandbox_id: str, owner: UUID, blob: str, how: Placing) -> None: ...

    async def forget_template(self, digest: str) -> None: ...


class Substrate(Protocol):
    """Calls are safe to repeat, and raise ServiceUnavailable when they should be.

    `space.rpc.worker` says what each does.
    """

    workbench: Workbench
    menu: Menu
    environments: list[EnvironmentStatus]
    changed: asyncio.Event
    """Set when `statuses` may hold news."""

    async def run(self) -> None:
        """Keeps the last three current until it is cancelled."""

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

    async def mount_volumes(self, turn: Turn, mounts: list[Mount], owner: str) -> None: ...

    async def save_volumes(
        self, turn: Turn, mounts: list[Mount], fallback: Saved | None, cause: Cause
    ) -> list[SavedVolume]: ...

    async def forget_volume(self, volume_id: str) -> None: ...

    async def statuses(self) -> list[Status]: ...

    async def listen(self, sandbox_id: str) -> list[socket.socket]: ...

    def agent(self, sandbox_id: str) -> Agent: ...
