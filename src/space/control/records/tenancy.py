"""Organizations, their projects and API keys, and their usage."""

from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from space.model.tenancy import Role

KEY_REVOKED = "revoked"
"""The notification topic for the revocation of any API key. Each key's id is a topic too."""


@dataclass(frozen=True)
class OrganizationRecord:
    id: UUID
    name: str
    quotas: dict[str, int]
    requests_per_second: int | None
    created_at: datetime


@dataclass(frozen=True)
class ProjectRecord:
    id: UUID
    organization_id: UUID
    name: str
    created_at: datetime


@dataclass(frozen=True)
class ApiKeyRecord:
    id: UUID
    name: str
    organization_id: UUID
    organization: str
    project: str
    role: Role
    is_operator: bool
    created_at: datetime
    expires_at: datetime | None


@dataclass(frozen=True)
class UsageTotals:
    running_seconds: float
    vcpu_seconds: float
    memory_mib_seconds: float


@dataclass(frozen=True)
class SandboxTotals(UsageTotals):
    sandbox_id: str
