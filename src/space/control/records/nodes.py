"""A cluster's nodes and certificates."""

from dataclasses import dataclass
from datetime import datetime

from space.model.lifecycle import State
from space.model.nodes import Peer


@dataclass(frozen=True)
class NodeRecord:
    name: str
    ticket: str = ""
    """The node's certificates name this. A new one voids them all."""
    address: str | None = None
    incarnation: str | None = None
    problem: str | None = None
    capacity_mib: int = 0
    committed_mib: int = 0
    used_mib: int | None = None
    heard_at: datetime | None = None
    is_lost: bool = False
    is_fenced: bool = False
    is_cordoned: bool = False
    is_draining: bool = False
    is_leaving: bool = False

    @property
    def free_mib(self) -> int:
        """Its capacity, less the mean of what is used and of what is promised up to that capacity."""
        promised_mib = min(self.committed_mib, self.capacity_mib)
        return (
            self.capacity_mib
            - (promised_mib + (promised_mib if self.used_mib is None else self.used_mib)) // 2
        )

    @property
    def is_evacuating(self) -> bool:
        return self.is_draining or self.is_leaving

    @property
    def is_schedulable(self) -> bool:
        return not (self.is_lost or self.is_fenced or self.is_cordoned or self.is_evacuating or self.problem)


@dataclass(frozen=True)
class ExpectedMachine:
    """A sandbox with no operation in progress, which has a machine unless its node has been lost."""

    id: str
    generation: int
    state: State
    frozen_from: State | None


@dataclass(frozen=True)
class CertificateRecord:
    id: str
    node: str | None
    authority: str | None
    created_at: datetime
    expires_at: datetime
    revoked_at: datetime | None

    @property
    def peer(self) -> Peer:
        return Peer.from_id(self.id)


@dataclass(frozen=True)
class AuthorityRecord:
    id: str
    is_pending: bool
    """Whether it has yet to start signing."""
    is_retired: bool
