"""Sandboxes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self
from uuid import UUID

from space.control.keyring import Keyring
from space.control.records.callers import Caller
from space.control.records.e2b import E2bSettings
from space.control.records.encryption import ENV, Encrypted
from space.model import lifecycle
from space.model.deadlines import Deadline
from space.model.egress.policy import Policy
from space.model.host_mounts import HostMount
from space.model.idle import DEFAULT_IDLE_POLICY, ActivitySource, IdlePolicy
from space.model.lifecycle import OperationKind, State
from space.model.memory import PressureEffect
from space.model.runtimes import Isolation, RuntimeInfo
from space.model.shape import ResourceRequest, Shape
from space.rpc.worker.messages import MachineSpec

Metadata = dict[str, str | int | bool]


@dataclass(frozen=True)
class MountRecord:
    """A sandbox's working copy of a volume. The volume's own record says which sandbox is its writer."""

    volume_id: str
    name: str
    size_mib: int
    path: str
    is_read_only: bool


@dataclass(frozen=True)
class StoredPolicy:
    """A network policy. It is parsed on demand, since it can be large and most requests do not need it."""

    document: dict[str, Any]

    @classmethod
    def decode(cls, stored: dict[str, Any]) -> Self:
        return cls(stored)

    def encode(self) -> dict[str, Any]:
        return self.document

    def parse(self) -> Policy:
        return Policy.model_validate(self.document)


@dataclass(frozen=True)
class SandboxConfig:
    """The settings that a snapshot copies from its sandbox, and passes on to sandboxes created from it."""

    template: str
    template_digest: str
    runtime: str
    isolation: Isolation
    environment: str
    requested: ResourceRequest
    vcpu: int
    memory_mib: int
    disk_mib: int
    env: Encrypted = field(repr=False)
    """A plaintext value is encrypted when the sandbox is inserted."""
    mounts: list[MountRecord]
    host_mounts: list[HostMount]

    @property
    def spec(self) -> MachineSpec:
        volumes_mib = tuple(mount.size_mib for mount in self.mounts)
        shape = Shape(self.vcpu, self.memory_mib, self.disk_mib, volumes_mib)
        return MachineSpec(self.template_digest, self.environment, shape, tuple(self.host_mounts))

    @property
    def next_shape(self) -> Shape:
        """The shape that a start gives it. It differs from the present one while a resize is pending."""
        return self.requested.applied_to(self.spec.shape)

    @property
    def runtime_info(self) -> RuntimeInfo:
        return RuntimeInfo(self.runtime, self.isolation, self.environment)

    @property
    def writable_mounts(self) -> list[MountRecord]:
        return [mount for mount in self.mounts if not mount.is_read_only]


@dataclass(frozen=True)
class NewSandboxRecord:
    owner: Caller
    config: SandboxConfig
    name: str | None = None
    metadata: Metadata = field(default_factory=dict)
    network_policy: StoredPolicy | None = None
    idle_policy: IdlePolicy | None = None
    lifetime_ends_at: datetime | None = None
    snapshot_id: str | None = None
    deadline: Deadline | None = None
    e2b: E2bSettings | None = None
    helper_for: str | None = None


@dataclass(frozen=True)
class SandboxRecord(SandboxConfig):
    id: str
    organization_id: UUID
    project_id: UUID
    name: str | None
    metadata: Metadata
    network_policy: StoredPolicy | None
    idle_policy: IdlePolicy | None
    desired_state: State
    state: State
    failure: str | None
    snapshot_id: str | None
    generation: int
    created_at: datetime
    updated_at: datetime
    accessed_at: datetime
    commanded_at: datetime
    lifetime_ends_at: datetime | None
    deadline: Deadline | None
    """The timeout of a sandbox that was created through the E2B API."""
    deadline_at: datetime | None
    e2b: E2bSettings | None
    node: str | None
    pod: str | None
    frozen_from: State | None
    """The state when its node was lost, to which it returns if the node does."""
    was_lost: bool
    helper_for: str | None
    """The id of the build or the volume that Space created it for."""
    memory_pressure: PressureEffect | None
    was_stopped_on_request: bool
    """A stop, and no crash, ended its last machine. So its last snapshot has all of its files."""

    @property
    def is_stored(self) -> bool:
        """Whether all of it is in its last snapshot, and none on a node."""
        return self.state == State.SUSPENDED or (self.state == State.STOPPED and self.was_stopped_on_request)

    @property
    def owner(self) -> Caller:
        return Caller(self.organization_id, self.project_id)

    @property
    def is_away_for_memory(self) -> bool:
        """Whether its host is suspending it to free memory, has done so, or is waking it again."""
        is_chosen = self.memory_pressure in (PressureEffect.SUSPENDED_IDLE, PressureEffect.SUSPENDED_BUSY)
        return is_chosen and self.state in (State.SUSPENDING, State.SUSPENDED, State.RESTORING)

    @property
    def is_suspended_for_memory(self) -> bool:
        """Whether its host suspended it to free memory. Any use wakes it."""
        return self.is_away_for_memory and self.state != State.RESTORING

    @property
    def apparent_state(self) -> State:
        """Its state for its deadline and for E2B's API, neither of which a suspension for memory affects."""
        return State.RUNNING if self.is_suspended_for_memory else self.state

    @property
    def deadline_action(self) -> tuple[datetime, OperationKind] | None:
        """When the deadline next acts, and with which operation."""
        if not self.deadline or not self.deadline_at:
            return None
        state = State.SUSPENDED if self.state == State.STOPPED and self.is_stored else self.apparent_state
        return self.deadline.next(state, self.deadline_at)

    @property
    def effective_idle_policy(self) -> IdlePolicy:
        return self.idle_policy or DEFAULT_IDLE_POLICY

    @property
    def e2b_settings(self) -> E2bSettings:
        return self.e2b or E2bSettings()

    @property
    def secret_names(self) -> set[str]:
        """The secrets that its network policy names."""
        return self.network_policy.parse().secret_names if self.network_policy else set()

    @property
    def active_at(self) -> dict[ActivitySource, datetime]:
        return {ActivitySource.ACCESS: self.accessed_at, ActivitySource.COMMAND: self.commanded_at}

    def variables(self, keyring: Keyring) -> dict[str, str]:
        return dict(ENV.decrypt(keyring, self.organization_id, self.env))

    def require(self, *states: State, why: str | None = None) -> None:
        """Raises Conflict unless the sandbox is in one of these states."""
        state = State.DELETING if self.desired_state == State.DELETED and not self.failure else self.state
        if state not in states:
            message = ": ".join(filter(None, (f"the sandbox is {state}", why or self.failure)))
            raise lifecycle.conflict(message, "sandbox_not_running", state, self.id)


@dataclass(frozen=True)
class SandboxFilter:
    states: Sequence[State] = ()
    metadata: Sequence[tuple[str, str]] = ()
    name: str | None = None
    # Only E2B's listing has these. A template with no tag matches any tag.
    templates: list[str] | None = None
    since: datetime | None = None
    is_oldest_first: bool = False


def metadata_as_text(metadata: Metadata) -> dict[str, str]:
    """Returns the values in the form that metadata filters compare."""
    return {
        key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in metadata.items()
    }
