"""gVisor: a kernel in user space, for hosts where KVM does not work."""

import asyncio
import datetime
import logging
import os
import random
import shlex
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from space.guest import protocol
from space.guest.waiting import wait_readable
from space.images import kernel
from space.images.builder import ImageBuilder
from space.images.ext4 import make_ext4
from space.linux import files, hardware, libc
from space.linux.commands import Argv, run
from space.linux.jail import NOBODY, Jail, as_user
from space.linux.processes import ProcessId, parent_of
from space.model.environment import BootProfile, Environment, RuntimeBinding, SnapshotProfile
from space.model.errors import HostError
from space.model.limits import MIB
from space.model.runtimes import Isolation
from space.model.shape import Shape
from space.rpc.worker.messages import MachineSpec
from space.worker.machines import network
from space.worker.machines.memory_guard import MARGIN_BYTES
from space.worker.machines.slot import Slot
from space.worker.runtimes import probes
from space.worker.runtimes.gvisor import bundle, checkpoint, release, stubs
from space.worker.runtimes.interface import Runtime
from space.worker.shares import mounting
from space.worker.storage import overlay
from space.worker.storage.template_files import TemplateFiles

_FLAGS = (
    "--platform=systrap",
    "--ignore-cgroups",  # The worker has already put it in one.
    "--directfs",  # Without it, every sandbox runs as the host's `nobody`.
    "--net-disconnect-ok",
    "--net-raw",  # For Docker, and only in gVisor's own network stack. It adds nothing on the host.
)
# A clone's uid differs from its snapshot's, which releases since late 2024 would refuse.
_SKIP_VALIDATION_FLAG = "--restore-spec-validation=ignore"
# From 20250820. It changes ids only in the guest's kernel: to the host, the files stay nosuid.
_SETUID_FLAG = "--allow-suid"

_POLLS_UNTIL = "20260622"
# The earliest release known to give the root of a user namespace no power over the guest's network.
_SAFE_USER_NAMESPACES_FROM = "20260817"
_CONTAINER = "sandbox"
_FORMAT_1, _FORMAT_1_IMAGE = "gvisor-1", "image"
_MOUNTS = "mounts"
PROBE_TIMEOUT_S = 120
_CONTROL_TIMEOUT_S = 1800
# The kernel's own heap, and room for a memory hog's growth until the agent has killed it.
_OVERHEAD_MIB = 160
# A guest's process takes about 350 KiB of the host's memory, as cgroup v2 counts it.
_KIB_PER_TASK = 384

logger = logging.getLogger(__name__)


class Gvisor(Runtime):
    name = "gvisor"
    isolations = (Isolation.USERSPACE_KERNEL,)
    snapshot_formats: ClassVar[tuple[str, ...]] = (_FORMAT_1, "gvisor-2")
    overruns_memory = True
    serves_after_boot = True
    shares_directories = True

    @classmethod
    def install(cls, builder: ImageBuilder, isolation: Isolation) -> Environment:
        *preferred, last = release.sources(builder)
        for source in preferred:
            try:
                environment = cls._environment(builder, source())
                cls(environment, builder.settings).probe()
                return environment
            except HostError as error:
                builder.notes.append(f"using Debian's gVisor, not the official release: {error.message}")
        return cls._environment(builder, last())

    @classmethod
    def _environment(cls, builder: ImageBuilder, programs: Path) -> Environment:
        if not (programs / "runsc").is_file():
            raise HostError("gVisor's files include no runsc")
        version = run([programs / "runsc", "--version"]).decode(errors="replace").partition("\n")[0]
        known = run(["sh", "-c", '"$0" flags 2>&1', programs / "runsc"]).decode(errors="replace").split()
        optional = (_SKIP_VALIDATION_FLAG, _SETUID_FLAG)
        flags = (*_FLAGS, *(flag for flag in optional if flag[1:].partition("=")[0] in known))
        return Environment(
            schema_version=1,
            host=hardware.host_platform(),
            runtime=RuntimeBinding(
                name=cls.name,
                version=version.removeprefix("runsc version "),
                binaries=builder.artifacts.add(programs),
            ),
            guest=hardware.host_platform(),
            boot=BootProfile(
                kernel=None, initramfs=None, system_image=cls._system_image(builder), arguments=flags
            ),
            isolation=Isolation.USERSPACE_KERNEL,
            snapshot=SnapshotProfile(format=cls.snapshot_formats[-1], cpu_features=hardware.cpu_features()),
        )

    @classmethod
    def _system_image(cls, builder: ImageBuilder) -> str:
        return builder.system_erofs

    @property
    def has_overlay(self) -> bool:
        return self.environment.snapshot.format != _FORMAT_1

    def probe(self) -> None:
        async def try_in(directory: Path) -> None:
            shape, image, at = Shape(1, 256, 16), directory / overlay.DISK, directory / _MOUNTS
            storage = bundle.overlay_storage(shape, NOBODY)
            bundle.write(directory, shape, storage, None, [f"space_probe={kernel.PROBE_REPLY}"])
            make_ext4(directory / "empty", image, shape.disk_mib)
            jail = self._jail(directory, self._system).write(at, bundle.FILES)
            jail.options("--die-with-parent", "--unshare-net")
            runsc = self._runsc("--network=none", "run", "--bundle", bundle.DIRECTORY)
            async with overlay.mounted(None, image, shape, at, NOBODY) as namespace:
                await namespace.call(lambda: probes.expect_reply(jail.command(runsc), PROBE_TIMEOUT_S))

        with tempfile.TemporaryDirectory(dir=self.settings.data_dir) as scratch:
            Path(scratch).chmod(0o755)
            try:
                asyncio.run(try_in(Path(scratch)))
            except OSError as error:
                raise HostError(f"cannot mount a test guest's files: {error}") from None

    def advice(self) -> list[str]:
        return release.advice_on(self.environment.runtime.version, datetime.datetime.now(datetime.UTC).date())

    @property
    def accelerator(self) -> str:
        return "systrap"

    def memory_mib(self, shape: Shape) -> int:
        return shape.memory_mib + _OVERHEAD_MIB + protocol.max_tasks(shape.memory_mib) * _KIB_PER_TASK // 1024

    def max_host_pids(self, shape: Shape) -> int:
        # Each process of the guest's is one on the host, with a thread or two of its own.
        return 1024 + 4 * protocol.max_tasks(shape.memory_mib) + 8 * hardware.cores()

    def can_resize(self, old: Shape, new: Shape) -> bool:
        # Its kernel takes the size of memory from each restore, but the count of processors from its boot.
        # With less memory than they hold, processes would be killed.
        return self.has_overlay and new.vcpu == old.vcpu and new.memory_mib > old.memory_mib

    def make_link(self, slot: Slot) -> None:
        slot.guest_network = network.add_veth(slot.network)

    def restless_process(self, slot: Slot) -> ProcessId | None:
        """Returns gVisor's kernel, which in some releases wakes 2,500 times a second."""
        for pid in slot.cgroup.pids():
            with suppress(FileNotFoundError, ProcessLookupError):
                if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"runsc-sandbox\0"):
                    return ProcessId.of(pid)
        return None

    @property
    def polls(self) -> bool:
        return bool((date := release.date_of(self.environment.runtime.version)) and date < _POLLS_UNTIL)

    def guest_processes(self, slot: Slot) -> list[int]:
        return stubs.find(slot.cgroup)

    async def boot(self, slot: Slot, spec: MachineSpec, templates: TemplateFiles) -> None:
        await templates.clone_overlay_disk(spec.shape, slot.directory / overlay.DISK)
        await self._start(slot, spec, templates, None)
        unpin(slot)

    async def save(self, slot: Slot, spec: MachineSpec) -> list[str]:
        before = set(slot.directory.iterdir())
        await self.pause(slot)
        if reason := await self._checkpoint(slot, slot.directory):
            logger.warning("each sandbox of template %s will have to boot: %s", spec.template, reason)
        await self.sync_disk(slot, spec.shape)
        return [overlay.DISK, *(path.name for path in set(slot.directory.iterdir()) - before)]

    async def restore(self, slot: Slot, spec: MachineSpec, templates: TemplateFiles, snapshot: Path) -> None:
        if self.has_overlay:
            await templates.clone_saved_disk(snapshot / overlay.DISK, slot.directory / overlay.DISK)
            await self._start(slot, spec, templates, snapshot)
        else:
            storage = bundle.tmpfs_storage(
                slot.directory, spec.shape, slot.uid, gofer=self._tmpfs_needs_gofer
            )
            jail = self._jail(slot.directory, snapshot / _FORMAT_1_IMAGE)
            await self._launch(slot, spec.shape, storage, jail, snapshot)

    async def pause(self, slot: Slot) -> None:
        await self._control(slot, "pause", is_done_if="in state paused")

    async def resume(self, slot: Slot) -> None:
        await self._control(slot, "resume", is_done_if="in state running")

    async def sync_disk(self, slot: Slot, shape: Shape) -> None:
        for name in overlay.names(shape):
            await asyncio.to_thread(
                libc.syncfs, Path(f"/proc/{_first_process(slot)}/root{bundle.FILES}/{name}")
            )

    def capture_mib(self, slot: Slot, spec: MachineSpec, origin: Path) -> int:
        return (slot.cgroup.held_bytes() + self._deleted_bytes(slot)) // MIB

    async def capture(self, slot: Slot, spec: MachineSpec, origin: Path, target: Path) -> str | None:
        warning = await self._checkpoint(slot, target)
        if self.has_overlay:
            await self.sync_disk(slot, spec.shape)
            await asyncio.to_thread(files.clone, slot.directory / overlay.DISK, target / overlay.DISK)
        else:
            (target / _FORMAT_1_IMAGE).hardlink_to(origin / _FORMAT_1_IMAGE)
        return warning

    @property
    def _system(self) -> Path:
        return self.artifacts.path(self.environment.boot.system_image)

    @property
    def _tmpfs_needs_gofer(self) -> bool:
        return _SKIP_VALIDATION_FLAG in self.environment.boot.arguments

    async def _checkpoint(self, slot: Slot, target: Path) -> str | None:
        """Writes the paused sandbox's memory to `target`, or else says why this release cannot."""
        # Later releases read deleted files into their heap, and would end if those did not fit.
        room_bytes = slot.cgroup.stall_limit_bytes() - MARGIN_BYTES - slot.cgroup.held_bytes()
        if (deleted_bytes := self._deleted_bytes(slot)) > max(room_bytes // 2, MIB):
            return f"its processes hold {deleted_bytes // MIB} MiB of deleted files, too much for its memory"
        try:
            await self._save_memory(slot, target)
        except checkpoint.HoldsDeletedFile as held:
            return (
                f"a process holds {held.path}, which was deleted or replaced, and "
                f"gVisor {self.environment.runtime.version} cannot save such a process"
            )
        return None

    async def _save_memory(self, slot: Slot, target: Path) -> None:
        for abandoned in slot.directory.glob("capture-*"):
            await asyncio.to_thread(files.remove, abandoned)
        await checkpoint.with_retries(lambda: self._write_checkpoint(slot, target))

    async def _write_checkpoint(self, slot: Slot, target: Path) -> None:
        with tempfile.TemporaryDirectory(prefix="capture-", dir=slot.directory) as scratch:
            image_path = f"--image-path={bundle.DIRECTORY / Path(scratch).name}"
            await self._control(slot, "checkpoint", "--leave-running", "--compression=none", image_path)
            for saved in Path(scratch).iterdir():
                # The sandbox lives on, and may have kept the descriptor that it wrote to.
                await asyncio.to_thread(files.move_or_clone, saved, target / saved.name)

    def _deleted_bytes(self, slot: Slot) -> int:
        sizes = {}
        if self.has_overlay and (kernel_process := self.restless_process(slot)):
            for link in Path(f"/proc/{kernel_process.pid}/fd").iterdir():
                with suppress(FileNotFoundError):
                    name = str(link.readlink())
                    if name.endswith(" (deleted)") and not name.startswith("/memfd:"):
                        # It may be in a host directory, whose server can be frozen, busy or gone.
                        identity, size = libc.cached_size(link)
                        sizes[identity] = size
        return sum(sizes.values())

    def _jail(self, directory: Path, image: Path) -> Jail:
        """Returns the jail for runsc itself.

        The sandbox then enters an empty root and namespaces of its own.
        """
        jail = Jail().host_programs().own_processes().scratch("/tmp").options("--proc", "/proc")
        jail.read(self.binaries, "/gvisor").read(Path("/sys"))
        jail.write(directory, bundle.DIRECTORY).read(image, bundle.IMAGE)
        jail.read(directory / "meminfo", "/proc/meminfo")
        # Older releases take any namespace that has these files for the host's, and recent kernels' all do.
        return jail.options("--tmpfs", "/proc/sys/net")

    def _runsc(self, *command: str | Path) -> Argv:
        state = f"--root={bundle.DIRECTORY}/runsc"
        return [
            "/gvisor/runsc",
            state,
            "--panic-log=/proc/self/fd/2",
            *self.environment.boot.arguments,
            *command,
            _CONTAINER,
        ]

    async def _control(self, slot: Slot, command: str, *options: str, is_done_if: str | None = None) -> None:
        """Runs runsc in the sandbox's jail."""
        argv = [
            "nsenter",
            f"--target={_first_process(slot)}",
            "--mount",
            "--pid",
            *self._runsc(command, *options),
        ]
        try:
            await asyncio.to_thread(run, argv, timeout_s=_CONTROL_TIMEOUT_S, name=f"runsc {command}")
        except HostError as error:
            if not is_done_if or is_done_if not in error.message:
                raise

    async def _start(
        self, slot: Slot, spec: MachineSpec, templates: TemplateFiles, snapshot: Path | None
    ) -> None:
        image, at = slot.directory / overlay.DISK, slot.directory / _MOUNTS
        jail = self._jail(slot.directory, self._system).write(at, bundle.FILES)
        async with (
            templates.leased_layers(spec.template) as (layers, leases),
            overlay.mounted(layers, image, spec.shape, at, slot.uid) as namespace,
        ):
            if spec.host_mounts:
                user = templates.manifest(spec.template).user
                await namespace.call(
                    lambda: mounting.mount_all(self.settings, slot, spec.host_mounts, at, user)
                )
            has_docker = overlay.has_docker(layers)
            storage = bundle.overlay_storage(spec.shape, slot.uid, spec.host_mounts, has_docker=has_docker)
            await self._launch(slot, spec.shape, storage, jail, snapshot, namespace.command, leases)

    async def _launch(
        self,
        slot: Slot,
        shape: Shape,
        storage: bundle.Storage,
        jail: Jail,
        snapshot: Path | None,
        wrap: Callable[[Argv], Argv] = list,
        kept_open: tuple[int, ...] = (),
    ) -> None:
        assert slot.guest_network
        env = ["space_has_setuid=1"] if _SETUID_FLAG in self.environment.boot.arguments else []
        if (date := release.date_of(self.environment.runtime.version)) and date >= _SAFE_USER_NAMESPACES_FROM:
            env.append("space_has_user_namespaces=1")
        bundle.write(slot.directory, shape, storage, f"/proc/self/fd/{slot.guest_network.fileno()}", env)
        action = ["restore", "--image-path=/snapshot"] if snapshot else ["run"]
        runsc = self._runsc(*action, "--detach", "--bundle", bundle.DIRECTORY)
        if snapshot:
            jail.read(snapshot, "/snapshot")
        else:
            # The guest counts the processors that it boots on. It keeps the count, and then runs on any.
            cores = random.sample(sorted(os.sched_getaffinity(0)), min(shape.vcpu, hardware.cores()))
            runsc = ["taskset", "--cpu-list", ",".join(map(str, cores)), *runsc]

        started, report = os.pipe()
        try:
            with os.fdopen(report, "wb", 0):
                # runsc ends once the sandbox runs, and the shell becomes an unprivileged `cat`. The guest's
                # input is a pipe to that, which makes the jail last exactly as long as the sandbox.
                cat = shlex.join(map(str, as_user(slot.uid, slot.uid, ["cat"])))
                script = f'exec {cat} >/dev/null < <("$@" <&1 >&2 && echo >&{report})'
                script = f"ulimit -e 0; {script}"  # Or it could undo `stubs.lower_priority` for some stubs.
                # gVisor's files are sparse: they grow a gibibyte at a time, and by 16 MiB for each process.
                max_file_mib = 2 * shape.storage_mib + 16 * self.max_host_pids(shape) + 4096
                slot.launch(
                    wrap(jail.command(["bash", "-c", script, "bash", *runsc])),
                    max_file_bytes=max_file_mib * MIB,
                    pass_fds=(report, slot.guest_network.fileno(), *kept_open),
                )
            slot.guest_network.close()
            await wait_readable(started)
        finally:
            os.close(started)
        if date and date < stubs.FIXED_IN:
            stubs.lower_priority(slot.cgroup)


def unpin(slot: Slot) -> None:
    cores = os.sched_getaffinity(0)
    # A thread that starts meanwhile may still inherit the old set.
    for _ in range(2):
        for pid in slot.cgroup.pids():
            with suppress(FileNotFoundError, ProcessLookupError):
                for thread in Path(f"/proc/{pid}/task").iterdir():
                    with suppress(ProcessLookupError):
                        os.sched_setaffinity(int(thread.name), cores)


def _first_process(slot: Slot) -> int:
    for pid in slot.cgroup.pids():
        if parent_of(pid) == slot.launched.result().pid:
            return pid
    raise HostError("the sandbox's runtime process has ended")
