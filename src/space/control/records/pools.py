"""Warm pools."""

from dataclasses import dataclass
from uuid import UUID

from space.settings import PoolSetting


@dataclass(frozen=True)
class PoolRecord:
    id: UUID | None
    """None for a pool that comes from the settings."""
    organization_id: UUID
    organization: str
    setting: PoolSetting


@dataclass(frozen=True)
class CreateCounts:
    """How many creates of one kind of machine there were, and how many of them a pool served."""

    template_digest: str
    runtime: str
    vcpu: int
    memory_mib: int
    disk_mib: int
    creates: int
    hits: int
