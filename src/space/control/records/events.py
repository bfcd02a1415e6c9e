"""Entries of the lifecycle, egress and audit logs. The API passes on the first two's `event` as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID

from space.control.records.callers import Caller
from space.model.tenancy import AuditOutcome


@dataclass(frozen=True)
class EventRecord:
    sequence: int
    sandbox_id: str
    operation_id: str | None
    event_type: str
    event: dict[str, Any]
    created_at: datetime


@dataclass(frozen=True)
class EventFilter:
    caller: Caller
    sandbox_id: str | None = None
    operation_id: str | None = None
    metadata: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True)
class EgressEventRecord:
    id: int
    sandbox_id: str
    at: datetime
    count: int
    is_allowed: bool
    event: dict[str, Any]


@dataclass(frozen=True)
class EgressFilter:
    caller: Caller
    sandbox_id: str | None = None
    is_allowed: bool | None = None
    after: int = 0
    is_newest_first: bool = False


@dataclass(frozen=True)
class DeniedDestination:
    name: str | None
    address: str | None
    port: int | None


@dataclass(frozen=True)
class AuditedRequest:
    """Stored as JSON under these names, so a new field needs a default for the rows that lack it."""

    action: str
    method: str
    path: str
    subject: str | None
    status: int
    actor: str
    key_id: str
    by_console: bool
    address: str | None
    request_id: str


@dataclass(frozen=True)
class AuditEntry:
    id: UUID
    organization_id: UUID
    at: datetime
    event: AuditedRequest


@dataclass(frozen=True)
class AuditFilter:
    words: Sequence[str] = ()
    key_id: UUID | None = None
    outcome: AuditOutcome | None = None
    since: datetime | None = None
    until: datetime | None = None


@dataclass(frozen=True)
class AuditPage:
    entries: list[AuditEntry]
    stopped_at: UUID | None
    """The last entry that a search looked at, if it gave up before the end of the log."""
