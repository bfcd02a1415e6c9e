"""gVisor on a server without root, whose one uid can own none of a guest's files and mount no disk.

So the guest's own kernel keeps them: an overlay of the template's read-only image, and a tmpfs whose pages
are in a file on the host. A checkpoint holds all that the guest has written.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

from space.images import erofs, kernel
from space.images.builder import ImageBuilder
from space.linux.netns import NetworkNamespace
from space.model.shape import Shape
from space.rpc.worker.messages import MachineSpec
from space.worker.machines import network
from space.worker.machines.slot import Slot
from space.worker.runtimes import probes
from space.worker.runtimes.gvisor import bundle
from space.worker.runtimes.gvisor.runtime import PROBE_TIMEOUT_S, Gvisor, unpin
from space.worker.storage.template_files import TemplateFiles


class RootlessGvisor(Gvisor):
    # Any change to the bytes of `erofs.make_guest_image` needs a new one.
    snapshot_formats = ("gvisor-rootless-1",)
    overruns_memory = False  # Nothing could make it wait at a limit.
    serves_after_boot = False
    shares_directories = False

    @property
    def has_overlay(self) -> bool:
        return False

    def probe(self) -> None:
        _try_network()
        with tempfile.TemporaryDirectory(dir=self.settings.data_dir) as scratch:
            directory, shape = Path(scratch), Shape(1, 256, 16)
            storage = self._storage(directory, shape)
            bundle.write(directory, shape, storage, None, [f"space_probe={kernel.PROBE_REPLY}"])
            erofs.make_guest_image(self._system, [], image := directory / "image", self.settings)
            jail = self._jail(directory, image).options("--die-with-parent", "--unshare-net")
            runsc = self._runsc("--network=none", "run", "--bundle", bundle.DIRECTORY)
            probes.expect_reply(jail.command(runsc), PROBE_TIMEOUT_S)

    async def boot(self, slot: Slot, spec: MachineSpec, templates: TemplateFiles) -> None:
        await self._start(slot, spec, templates, None)
        unpin(slot)

    async def prepare_template(self, spec: MachineSpec, templates: TemplateFiles) -> None:
        await self._image(spec, templates)

    async def save(self, slot: Slot, spec: MachineSpec) -> list[str]:
        before = set(slot.directory.iterdir())
        await self.pause(slot)
        await self.capture(slot, spec, slot.directory, slot.directory)
        return [path.name for path in set(slot.directory.iterdir()) - before]

    async def restore(self, slot: Slot, spec: MachineSpec, templates: TemplateFiles, snapshot: Path) -> None:
        await self._start(slot, spec, templates, snapshot)

    async def sync_disk(self, slot: Slot, shape: Shape) -> None:
        return

    async def capture(self, slot: Slot, spec: MachineSpec, origin: Path, target: Path) -> None:
        await self._save_memory(slot, target)

    @classmethod
    def _system_image(cls, builder: ImageBuilder) -> str:
        return builder.system_tar

    def _storage(self, directory: Path, shape: Shape) -> bundle.Storage:
        storage = bundle.tmpfs_storage(directory, shape, 0, gofer=self._tmpfs_needs_gofer)
        volumes = " ".join(f"volume{index}" for index in range(len(shape.volumes_mib)))
        return replace(storage, env=[f"space_volumes={volumes}"], script=erofs.ROOTLESS_SCRIPT)

    async def _image(self, spec: MachineSpec, templates: TemplateFiles) -> Path:
        return await templates.guest_image(
            spec, lambda tars, target: erofs.make_guest_image(self._system, tars, target, self.settings)
        )

    async def _start(
        self, slot: Slot, spec: MachineSpec, templates: TemplateFiles, snapshot: Path | None
    ) -> None:
        jail = self._jail(slot.directory, await self._image(spec, templates))
        await self._launch(slot, spec.shape, self._storage(slot.directory, spec.shape), jail, snapshot)


def _try_network() -> None:
    """A kernel may keep nftables or veth from a user namespace."""
    namespace = NetworkNamespace.create()
    try:
        network.seal(namespace)
        network.add_veth(namespace).close()
    finally:
        namespace.close()
