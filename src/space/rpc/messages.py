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


@dataclass(frozen=True)
class MachineSpec:
    """Machines of one spec come from one base snapshot, and any of them serves a request for it."""

    template: Digest
    environment: Digest
    shape: Shape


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
