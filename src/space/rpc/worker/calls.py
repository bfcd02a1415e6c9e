"""Every call to a worker, with its arguments and the type of its reply. Each is safe to repeat.

The worker is root and its caller faces the internet, so the worker validates the arguments by these types.
Hosts of two releases meet during an upgrade, so no `method` or name on the wire (an `alias`) may change.
"""

from dataclasses import dataclass
from typing import Annotated
from uuid import UUID

from pydantic import Field

from space.model.dockerfile.selectors import Selector
from space.model.environment import Digest
from space.model.host_mounts import HostMountRequest
from space.model.nodes import PeerRole
from space.model.object_keys import ObjectKeys
from space.model.shape import Shape
from space.model.template import Manifest
from space.rpc.call import Call, Reply
from space.rpc.worker.messages import (
    BuiltTemplate,
    Cause,
    DiskSource,
    DiskUsage,
    FencingToken,
    Heartbeat,
    MachineSpec,
    MachineStatus,
    MemoryShortage,
    PodRef,
    PoolState,
    SandboxId,
    SavedVolume,
    SelectedFiles,
    SnapshotId,
    SnapshotRef,
    StartPath,
    StoredSnapshot,
    UnpackOptions,
    VolumeAttachment,
    VolumeId,
    WorkerInfo,
)

# A first start may unpack a large template and boot it under emulation.
_START_S = 1800
_TRANSFER_S = 6 * 3600
_ANY_API = (PeerRole.CONTROLLER, PeerRole.DATA_PLANE)

_Token = Annotated[FencingToken, Field(alias="turn")]


class WorkerCall(Call[Reply]):
    pass


# The node


class Describe(WorkerCall[WorkerInfo], method="describe"):
    pass


class ListMachines(WorkerCall[list[MachineStatus]], method="statuses"):
    pass


class GetHeartbeat(WorkerCall[Heartbeat], method="pulse"):
    pass


class ExtendLease(WorkerCall[None], method="extend", callers=()):
    """Local only, since a lease comes only in reply to a heartbeat.

    A fenced worker first removes every sandbox but `sandbox_ids`, and then thaws those.
    """

    until_s: float
    sandbox_ids: Annotated[list[str] | None, Field(alias="keeps")]


class GetMemoryMib(WorkerCall[int], method="memory_mib"):
    """Returns the most host memory that such a machine takes, its runtime included."""

    environment: Digest
    shape: Shape


class CheckHostMounts(WorkerCall[None], method="check_host_mounts", callers=()):
    """Raises the reason why a directory cannot be shared live. Local only, since a cluster shares none."""

    environment: Digest
    mounts: list[HostMountRequest]


class GetDiskUsage(WorkerCall[DiskUsage], method="disk_usage"):
    pass


class CollectDisk(WorkerCall[int], method="collect_disk", timeout_s=_START_S):
    """Shrinks the disk cache to its budget, or to what is in use. Returns how many bytes it removed."""

    everything: bool


class WaitMemoryShortage(WorkerCall[MemoryShortage], method="memory_shortage"):
    """Returns once the node is short of memory or slows a sandbox, or else after `wait_s`."""

    wait_s: Annotated[int, Field(ge=0, le=30)]


class SetPools(WorkerCall[None], method="set_pools"):
    pools: list[PoolState]
    keys: dict[str, ObjectKeys] | None = None
    """For fetching their templates, by digest."""


class WarmPod(WorkerCall[None], method="warm", timeout_s=_START_S):
    """Starts a machine in a Pod, for the first sandbox that is started there."""

    pod: Annotated[PodRef, Field(alias="berth")]
    spec: MachineSpec
    keys: ObjectKeys | None = None


class ExpectReuse(WorkerCall[None], method="expect_reuse"):
    """Has the spec's first sandbox make the base snapshot, instead of leaving that to the second."""

    spec: MachineSpec


class PrefetchTemplate(WorkerCall[None], method="prefetch", timeout_s=_TRANSFER_S):
    """Fetches and unpacks a template."""

    digest: Digest
    keys: ObjectKeys | None


class GetCachedShare(WorkerCall[float], method="cached_share"):
    """Returns how much of a template the node has: 1 for all, or less for some of its layers."""

    digest: Digest
    layers: list[Digest]


# A sandbox's lifecycle


class Start(WorkerCall[StartPath], method="start", timeout_s=_START_S):
    sandbox_id: SandboxId
    generation: int
    spec: MachineSpec
    pod: Annotated[PodRef | None, Field(alias="berth")] = None
    keys: ObjectKeys | None = None
    shared_volumes: tuple[VolumeAttachment, ...] = ()
    """Saved volumes that it only reads. Their working copies share the blocks of the node's one image."""


class StartFromDisk(WorkerCall[DiskSource], method="start_from_disk", timeout_s=_TRANSFER_S):
    """Boots from the disk that the sandbox's last machine left, or else `fallback`'s, or the template."""

    token: _Token
    spec: MachineSpec
    fallback: SnapshotRef | None
    has_own_disk: Annotated[bool, Field(alias="has_own")]
    shared_volumes: tuple[VolumeAttachment, ...] = ()
    """As in `Start`, for a start from the template."""


class Pause(WorkerCall[None], method="pause", timeout_s=_START_S):
    token: _Token


class Resume(WorkerCall[None], method="resume", timeout_s=_START_S):
    token: _Token


class CheckResize(WorkerCall[bool], method="check_resize"):
    """Refuses a shape that is too large for this host. Returns whether `Resize` could apply it."""

    sandbox_id: SandboxId
    environment: Digest
    shape: Shape


class Resize(WorkerCall[str | None], method="resize", timeout_s=_TRANSFER_S):
    """Gives a running sandbox another shape, with its processes. If it cannot, the reply says why."""

    token: _Token
    shape: Shape


class RemoveSandbox(WorkerCall[None], method="remove", timeout_s=_START_S):
    sandbox_id: SandboxId
    generation: int


# Snapshots


class CaptureSnapshot(WorkerCall[str | None], method="capture", timeout_s=_TRANSFER_S):
    """Adds a snapshot to the worker's cache: a copy of `source`, or else one of the paused machine.

    If the snapshot has the files and not the processes, the reply says why.
    """

    token: _Token
    snapshot_id: SnapshotId
    source: SnapshotRef | None


class CaptureDisk(WorkerCall[str | None], method="capture_disk", timeout_s=_TRANSFER_S):
    """As `CaptureSnapshot`, without the processes. If files may be missing, the reply says why."""

    token: _Token
    snapshot_id: SnapshotId
    source: SnapshotRef | None


class StoreSnapshot(WorkerCall[StoredSnapshot], method="store", timeout_s=_TRANSFER_S):
    """Returns once the snapshot, its template and its environment are durable in the object store."""

    token: _Token
    snapshot_id: SnapshotId


class RestoreSnapshot(WorkerCall[bool | None], method="restore", timeout_s=_TRANSFER_S):
    """Replaces the sandbox's machine. Returns whether the snapshot had its processes, if the worker says."""

    token: _Token
    snapshot: Annotated[SnapshotRef, Field(alias="saved")]
    is_new: bool
    """A new sandbox gets its own hostname."""


class DeleteSnapshot(WorkerCall[None], method="forget", timeout_s=_START_S):
    snapshot_id: SnapshotId
    may_be_stored: bool


# Volumes


class MountVolumes(WorkerCall[str | None], method="mount_volumes", timeout_s=None):
    """Fills each working copy that is not filled yet. A volume that was never saved belongs to `owner`.

    Returns a warning if a mount hides files that a process is using.
    """

    token: _Token
    mounts: list[VolumeAttachment]
    owner: str


class SaveVolumes(WorkerCall[list[SavedVolume]], method="save_volumes", timeout_s=None):
    """Saves from the sandbox's machine, its disk or else `fallback`. On success its commands stay stopped.

    What the guest does not give is read from a copy of its disk. With a cause, a volume that cannot be read
    there either fails alone and the call succeeds, so that the sandbox does not outlive its deadline.
    """

    token: _Token
    mounts: list[VolumeAttachment]
    fallback: SnapshotRef | None
    cause: Cause


class BackUpVolumes(WorkerCall[dict[str, SavedVolume]], method="back_up_volumes", timeout_s=None):
    """Saves the changed volumes from `snapshot`, or else the sandbox's disk, and leaves the sandbox running.

    The reply has each volume that has a new mark, by id.
    """

    sandbox_id: SandboxId
    mounts: list[VolumeAttachment]
    snapshot: SnapshotRef | None
    keys: ObjectKeys


class DeleteVolume(WorkerCall[None], method="forget_volume", timeout_s=_START_S):
    volume_id: VolumeId


class DeleteVolumeImages(WorkerCall[None], method="delete_volume_images", timeout_s=_START_S):
    """Removes what the node has prepared for a deleted volume's readers."""

    volume_id: VolumeId


# The object store. Re-encrypting puts the stored copy under the current key, and removes any plaintext.


class StoreTemplate(WorkerCall[None], method="store_template", timeout_s=_TRANSFER_S):
    digest: Digest
    keys: ObjectKeys | None = None
    """Only the host's own templates need none."""
    is_published: bool = False
    """A published copy opens for anyone who knows the digest."""


class ImportTemplate(WorkerCall[Manifest], method="import_template", timeout_s=_TRANSFER_S):
    digest: Digest
    bucket: str
    keys: ObjectKeys


class DeleteTemplate(WorkerCall[None], method="forget_template", timeout_s=_START_S):
    digest: Digest


class ReencryptSnapshot(WorkerCall[None], method="reencrypt_snapshot", timeout_s=_TRANSFER_S):
    snapshot_id: SnapshotId
    digest: Digest
    keys: ObjectKeys


class ReencryptVolume(WorkerCall[None], method="reencrypt_volume", timeout_s=_TRANSFER_S):
    volume_id: VolumeId
    keys: ObjectKeys
    may_be_plaintext: bool
    is_saved: bool


class ReencryptTemplate(WorkerCall[None], method="reencrypt_template", timeout_s=_TRANSFER_S):
    digest: Digest
    users: list[ObjectKeys]


class CollectGarbage(WorkerCall[int], method="sweep", timeout_s=_TRANSFER_S):
    """Returns how many chunks it removed."""


# Builds. `owner` is the organization. A new template has no configuration until ConfigureTemplate.


@dataclass(frozen=True)
class BaseLayers:
    """The layers that a new template begins with: those of `template`, or its lowest `depth`."""

    template: Digest
    keys: ObjectKeys
    depth: Annotated[int, Field(ge=1)] | None = None


class HasBlob(WorkerCall[bool], method="has_blob"):
    owner: UUID
    digest: Digest


class DeleteBlobs(WorkerCall[None], method="forget_blobs", timeout_s=_START_S):
    owner: UUID


class StackLayers(WorkerCall[BuiltTemplate], method="flatten", timeout_s=_TRANSFER_S):
    owner: UUID
    stack: list[Digest]
    """The blobs of an image's layers, lowest first."""
    base: BaseLayers | None = None
    pull: UUID | None = None
    """The owner of the blobs, if that is not the organization."""


class ImportArchive(WorkerCall[BuiltTemplate], method="import_archive", timeout_s=_TRANSFER_S):
    owner: UUID
    blob: Digest


class ExportDirectory(WorkerCall[BuiltTemplate], method="export", timeout_s=_TRANSFER_S):
    owner: UUID
    sandbox_id: SandboxId
    directory: str
    base: BaseLayers | None = None


class ExportClone(WorkerCall[BuiltTemplate], method="export_clone", timeout_s=_TRANSFER_S):
    """Exports the files of a sandbox that is in use, from a clone of its disk. It is paused for the clone."""

    owner: UUID
    sandbox_id: SandboxId


class ConfigureTemplate(WorkerCall[BuiltTemplate], method="configure", timeout_s=_TRANSFER_S):
    """Makes a template with the files of `template` and the configuration of `manifest`."""

    template: Digest
    manifest: Manifest
    keys: ObjectKeys


class SelectFiles(WorkerCall[SelectedFiles], method="select", timeout_s=_TRANSFER_S):
    """Makes a blob of the matching files of a blob or a template."""

    owner: UUID
    source: Digest
    is_template: bool
    selector: Selector
    keys: ObjectKeys


class UnpackBlob(WorkerCall[None], method="place", timeout_s=_TRANSFER_S):
    sandbox_id: SandboxId
    owner: UUID
    blob: Digest
    options: Annotated[UnpackOptions, Field(alias="how")]


# Calls that carry a stream or sockets besides their reply. The client has a method for each.


class PutBlob(WorkerCall[str], method="put_blob", timeout_s=None):
    owner: UUID


class ReadBlob(WorkerCall[None], method="read_blob", timeout_s=None):
    owner: UUID
    digest: Digest


class WatchMachines(WorkerCall[MachineStatus], method="watch", timeout_s=None, callers=_ANY_API):
    """Gets an empty reply at once, and then a status for each change."""


class ConnectAgent(WorkerCall[None], method="connect", callers=_ANY_API):
    sandbox_id: SandboxId


class Listen(WorkerCall[None], method="listen", callers=()):
    """Local only, since listeners never leave their host."""

    sandbox_id: SandboxId


class OpenGateway(WorkerCall[None], method="gateway"):
    """Served by the relay, which then passes the connection's calls to that gateway process."""

    key: str
