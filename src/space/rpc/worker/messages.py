"""The records in the arguments and replies of `space.rpc.worker.calls`."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import Field, with_config

from space.model.environment import Digest, Environment
from space.model.host_mounts import HostMount
from space.model.ids import UUID_PATTERN
from space.model.object_keys import ObjectKeys
from space.model.runtimes import AvailableRuntimes
from space.model.shape import Shape
from space.model.template import Manifest

MAX_REPORTED_MIB = 2**31 - 1
_ANY_UUID = "[0-9a-f-]{36}"

SandboxId = Annotated[str, Field(pattern=f"^sbx_{UUID_PATTERN}$")]
SnapshotId = Annotated[str, Field(pattern=f"^snap_{UUID_PATTERN}$")]
VolumeId = Annotated[str, Field(pattern=f"^vol_{UUID_PATTERN}$")]


@dataclass(frozen=True)
class MachineSpec:
    """Machines of one spec come from one base snapshot, and any of them serves a request for it."""

    template: Digest
    environment: Digest
    shape: Shape
    host_mounts: Annotated[tuple[HostMount, ...], Field(exclude_if=lambda mounts: not mounts)] = ()
    """A machine that has any is booted for its sandbox, and shares no base snapshot."""


@dataclass(frozen=True)
class PodRef:
    """A Kubernetes Pod on the worker's node, for a machine to run in."""

    pod_uid: Annotated[str, Field(pattern=f"^{_ANY_UUID}$")]
    container_id: Annotated[str, Field(pattern="^[0-9a-f]{32,64}$")]


@dataclass(frozen=True)
class FencingToken:
    """Identifies the operation that makes a call. A worker refuses a generation below the highest seen."""

    sandbox_id: SandboxId
    generation: int
    operation_id: str = ""
    pod_ref: Annotated[PodRef | None, Field(alias="berth")] = None
    """The Pod for any machine that the call starts."""
    keys: ObjectKeys | None = None
    """The organization's keys, for whatever the call stores or fetches."""


@dataclass(frozen=True)
class SnapshotRef:
    id: SnapshotId
    spec: MachineSpec
    digest: Digest | None
    """The digest of its manifest. None if the snapshot is only in its worker's cache."""


@dataclass(frozen=True)
class StoredSnapshot:
    digest: str
    size_bytes: int


@dataclass(frozen=True)
class VolumeAttachment:
    index: int
    """The index in the shape's `volumes_mib`."""
    volume_id: VolumeId
    name: str
    path: str
    is_read_only: bool
    is_saved: bool
    mark: str = ""
    """The worker's fingerprint of the working copy at its last save."""
    is_outdated: bool = False
    """The working copy is older than the last save, and is to be filled again."""
    last_save: int = 0
    """The number of the last save that the database knows. An earlier one is refused."""


@dataclass(frozen=True)
class SavedVolume:
    stored_bytes: int | None
    failure: str | None = None
    """Why it was not saved."""
    mark: str = ""
    took_s: float = 0
    number: int | None = None


Cause = Literal["idle", "timeout", "max_lifetime"] | None
"""Why a sandbox is being deleted, if nobody asked."""


@dataclass(frozen=True)
class BuiltTemplate:
    """A template that a build has added to the worker."""

    digest: str
    manifest: Manifest
    image_config: dict[str, Any] | None = None


@dataclass(frozen=True)
class SelectedFiles:
    """The files that one COPY takes."""

    blob: str
    content: str
    """A digest of the files that ignores their times."""
    is_single_file: bool
    is_empty: bool
    """Nothing matched."""


@dataclass(frozen=True)
class UnpackOptions:
    """The arguments of `FilesClient.unpack`."""

    path: str
    owner: str | None
    parents_mode: int | None
    name: str | None
    is_layer: bool = False


class DiskSource(StrEnum):
    """Where a sandbox's files came from, when it was booted again."""

    OWN = "own"
    SNAPSHOT = "snapshot"
    TEMPLATE = "template"


class StartPath(StrEnum):
    POOL = "pool"
    RESTORE = "restore"
    BOOT = "boot"


@dataclass(frozen=True)
class PoolState:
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


@with_config(serialize_by_alias=True)  # The database stores it too.
@dataclass(frozen=True)
class WorkerInfo:
    runtimes: Annotated[AvailableRuntimes, Field(alias="menu")]
    environments: list[EnvironmentStatus]
    tags: dict[str, str]
    templates: dict[str, Manifest]
    pools: list[PoolState]


@dataclass(frozen=True)
class MachineStatus:
    sandbox_id: str
    generation: int
    ended: str | None
    """Why its machine no longer runs."""
    is_paused: bool = False
    was_stopped: bool = False
    """The machine ended because its host or server stopped."""
    has_disk: bool = False
    paused_because: str | None = None
    """Set if the worker paused it on its own initiative."""
    waits_for_memory: bool = False
    """Set only in a notice that the machine is frozen, which is repeated and leaves its calls open."""


@dataclass(frozen=True)
class Heartbeat:
    incarnation: Annotated[str, Field(max_length=64)]
    """Changes at each start of the worker."""
    at_s: float
    """By the host's own clock. A lease counts from here, so no delay on the way can lengthen it."""
    capacity_mib: Annotated[int, Field(ge=0, le=MAX_REPORTED_MIB)]
    committed_mib: Annotated[int, Field(ge=0, le=MAX_REPORTED_MIB)]
    is_fenced: bool
    """Its lease has run out, and its machines are frozen."""
    is_leaving: bool
    used_mib: Annotated[int, Field(ge=0, le=MAX_REPORTED_MIB)] | None = None
    """What its machines hold. A worker of the last release does not measure it."""


@dataclass(frozen=True)
class KindUsage:
    count: int
    size_bytes: int
    unused_bytes: int
    """What the collector could remove now."""


@dataclass(frozen=True)
class DiskUsage:
    free_bytes: int
    budget_bytes: int
    cached_bytes: int
    """What counts against the budget."""
    kinds: Annotated[dict[Annotated[str, Field(pattern="^[a-z_]{1,32}$")], KindUsage], Field(max_length=32)]


@dataclass(frozen=True)
class MemoryShortage:
    short_mib: int
    """How much the node needs freed, if any."""
    is_urgent: bool
    """Running sandboxes need it, or a wake has waited long. So even a busy sandbox may be suspended."""
    held_mib: dict[str, int]
    """By sandbox, if any memory is needed."""
    slowed: list[str]
    """The sandboxes that are frozen because they grew, or were a moment ago."""


@dataclass(frozen=True)
class Lease:
    length_s: float
    sandbox_ids: Annotated[list[str] | None, Field(alias="keeps")]
    """For a fenced worker: the sandboxes that are still its own."""


@dataclass(frozen=True)
class NodeRegistration:
    address: str
    incarnation: Annotated[str, Field(max_length=64)]
    description: WorkerInfo
    shared_settings: dict[str, str]
    """A digest of each setting that must be the same on every host."""
