"""What a runtime must do. docs/runtimes.md is the guide to writing one."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from space.images.artifacts import Artifacts
from space.images.builder import ImageBuilder
from space.linux.processes import ProcessId
from space.model.environment import Environment
from space.model.errors import FailedPrecondition
from space.model.limits import MAX_VCPU
from space.model.runtimes import Isolation
from space.model.shape import Shape
from space.rpc.worker.messages import MachineSpec
from space.settings import Settings
from space.worker.machines import network
from space.worker.machines.slot import Slot
from space.worker.storage.template_files import TemplateFiles


class Runtime(ABC):
    """One instance runs the machines of one environment.

    The worker owns all that runtimes have in common: the slot, deadlines, the agent, and clean-up.
    """

    name: ClassVar[str]
    isolations: ClassVar[tuple[Isolation, ...]]
    """The isolation classes that it can provide, where the host allows."""
    snapshot_formats: ClassVar[tuple[str, ...]]
    """The formats that it can restore, oldest first. A change that breaks old snapshots adds one."""
    has_disk_image: ClassVar[bool] = False
    """Whether a machine's files are in an ext4 image named `disk`, which `boot` gets from `clone_disk`."""
    serves_after_boot: ClassVar[bool] = False
    """Whether a machine that was booted, and never restored, can be paused and captured."""
    overruns_memory: ClassVar[bool] = False
    """Whether its guest can take more memory than it has, until the agent kills the process that did."""
    shares_directories: ClassVar[bool] = False
    """Whether a guest has its spec's `host_mounts`, at `/dev/.space/hostN`. It needs `serves_after_boot`."""
    max_vcpu: ClassVar[int] = MAX_VCPU

    def __init__(self, environment: Environment, settings: Settings) -> None:
        self.environment = environment
        self.settings = settings
        self.artifacts = Artifacts(settings.installation.artifacts_dir)

    @cached_property
    def binaries(self) -> Path:
        return self.artifacts.path(self.environment.runtime.binaries)

    @property
    def has_overlay(self) -> bool:
        """Whether the host keeps a machine's files, as `space.worker.storage.overlay` does."""
        return False

    @classmethod
    @abstractmethod
    def install(cls, builder: ImageBuilder, isolation: Isolation) -> Environment:
        """Gathers its artifacts. Raises HostError, with the reason, if this host cannot have them."""

    @abstractmethod
    def probe(self) -> None:
        """Runs a real guest, under a deadline. Raises HostError, with the reason, if it does not run."""

    def advice(self) -> list[str]:
        """Warnings for `space doctor`."""
        return []

    @property
    @abstractmethod
    def accelerator(self) -> str:
        """What runs the guest's instructions, for reports."""

    @abstractmethod
    def memory_mib(self, shape: Shape) -> int:
        """The most that a machine may take of the host's memory, the runtime's own use included."""

    def check_shape(self, shape: Shape) -> None:
        if shape.vcpu > self.max_vcpu:
            raise FailedPrecondition(
                f"runtime {self.name} gives a sandbox at most {self.max_vcpu} vCPUs", field="resources.vcpu"
            )

    def can_resize(self, old: Shape, new: Shape) -> bool:
        """Whether `restore` runs a capture of the old shape in the new one, and the guest then sees that."""
        return False

    def max_host_pids(self, shape: Shape) -> int:
        return 256

    def restless_process(self, slot: Slot) -> ProcessId | None:
        """A process that wakes while the guest is idle, which the worker may stop or throttle then."""
        return None

    @property
    def polls(self) -> bool:
        """Whether `restless_process` wakes by itself, and not just for the guest agent's timers."""
        return False

    def guest_processes(self, slot: Slot) -> list[int]:
        """With a `restless_process`, the host's processes that run the guest's code, in a stable order."""
        return []

    def make_link(self, slot: Slot) -> None:
        """Creates the guest's network link. It runs in a thread, once the slot's network is sealed."""
        network.add_tap(slot.network, slot.uid)

    async def prepare_template(self, spec: MachineSpec, templates: TemplateFiles) -> None:
        """Does the slow work that `restore` needs for the template, before the restore's deadline begins."""
        if self.has_overlay:
            await templates.unpack(spec.template)

    @abstractmethod
    async def boot(self, slot: Slot, spec: MachineSpec, templates: TemplateFiles) -> None:
        """Starts the template afresh. The agent need not be listening yet."""

    @abstractmethod
    async def save(self, slot: Slot, spec: MachineSpec) -> list[str]:
        """Stops a booted machine for good, and names the files in the slot's directory that hold it."""

    @abstractmethod
    async def restore(self, slot: Slot, spec: MachineSpec, templates: TemplateFiles, snapshot: Path) -> None:
        """Runs a copy of the machine whose files are in `snapshot`. It must not be able to write to them."""

    async def pause(self, slot: Slot) -> None:
        """Stops a restored machine's processors. Like `resume`, it is safe to repeat."""
        raise FailedPrecondition(f"runtime {self.name} cannot pause a sandbox")

    async def resume(self, slot: Slot) -> None:
        return

    async def sync_disk(self, slot: Slot, shape: Shape) -> None:
        """Brings to the disk image whatever the guest's own sync() leaves out."""
        return

    def capture_mib(self, slot: Slot, spec: MachineSpec, origin: Path) -> int:
        """The most of the host's disk that `capture` takes now, apart from the files. It runs in a thread."""
        return spec.shape.memory_mib

    async def capture(self, slot: Slot, spec: MachineSpec, origin: Path, target: Path) -> str | None:
        """Puts in `target` the files from which `restore` runs this paused machine. It stays paused.

        `origin` holds the snapshot that it was restored from. The runtime's process must have no way
        to change the files afterwards. One that has an overlay may save only that, and return the reason.
        """
        raise FailedPrecondition(f"runtime {self.name} cannot save a sandbox")
