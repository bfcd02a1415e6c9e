"""What the control plane and a worker tell each other."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

from pydantic import Field

from space.model.environment import Digest, Environment
from space.model.ids import UUID_PATTERN
from space.model.runtimes import Menu
from space.model.shape import Shape
from space.model.template import Manifest

SandboxId = Annotated[str, Field(pattern=f"^sbx_{UUID_PATTERN}$")]
SnapshotId = Annotated[str, Field(pattern=f"^snap_{UUID_PATTERN}$")]


@dataclass(frozen=True)
class MachineSpec:
    """Machines of one spec come from one base snapshot, and any of them serves a request for it."""

    template: Digest
    environment: Digest
    shape: Shape


@dataclass(frozen=True)
class Turn:
    """Whose call it is. A worker refuses one from an earlier generation than the last that it saw."""

    sandbox_id: SandboxId
    generation: int
    operation_id: str = ""


@dataclass(frozen=True)
class Saved:
    """A sandbox's snapshot."""

    id: SnapshotId
    spec: MachineSpec
    digest: Digest | None
    """Its manifest's. One that has none is only in its worker's cache."""


@dataclass(frozen=True)
class Stored:
    digest: str
    size_bytes: int


class DiskSource(StrEnum):
    """Where the files of a sandbox that was started anew came from."""

    OWN = "own"
    SNAPSHOT = "snapshot"
    TEMPLATE = "template"


class StartPath(StrEnum):
    POOL = "pool"
    RESTORE = "restore"
    BOOT = "boot"


@dataclass(frozen=True)
class Pool:
    spec: MachineSpec
    size: int
    ready: int = 0
    is_filling: bool = False
    problem: str | None = None
    """Why the last attempt to add a machine failed."""


@dataclass(frozen=True)
class EnvironmentStatus:
    digest: str
    environment: Environment | None
    problem: dict[str, Any] | None
    """The error of the check that it fails, as JSON."""


@dataclass(frozen=True)
class Description:
    menu: Menu
    environments: list[EnvironmentStatus]
    tags: dict[str, str]
    templates: dict[str, Manifest]
    pools: list[Pool]


@dataclass(frozen=True)
class Status:
    sandbox_id: str
    generation: int
    ended: str | None
    """Why its machine no longer runs."""
    is_paused: bool = False
    was_stopped: bool = False
    """It ended with its host or its server, and not of itself."""
    has_disk: bool = False
