"""Secrets. A stored one holds its value only in encrypted form."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID


@dataclass(frozen=True)
class SecretLocation:
    """A secret's name and scope. With no project and no sandbox, the scope is the organization."""

    organization_id: UUID
    project_id: UUID | None
    sandbox_id: str | None
    name: str

    @property
    def context(self) -> str:
        """The associated data of the value's encryption."""
        return f"{self.organization_id}/{self.project_id}/{self.sandbox_id}/{self.name}"


@dataclass(frozen=True)
class SecretValue:
    """What to store. None keeps what was stored, and a rate limit of 0 removes it."""

    value: str = field(repr=False)
    hosts: Sequence[str] | None = None
    headers: Sequence[str] | None = None
    per_minute: int | None = None
    metadata: dict[str, str] | None = None
    query_parameters: Sequence[str] | None = None


@dataclass(frozen=True)
class SecretRecord(SecretLocation):
    id: UUID
    key_id: str
    """The keyring's key that encrypted the value."""
    sealed: bytes = field(repr=False)
    rate_limit_per_minute: int | None
    created_at: datetime
    updated_at: datetime
    version: int
    metadata: dict[str, str]
    hosts: list[str]
    headers: list[str]
    query_parameters: list[str]
    bound_by: UUID | None
    """The API key that chose the hosts, headers and parameters, or has yet to. None if Space chose them."""
