"""The read-only root in which a guest that has no disks begins: the system, and places to mount on."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from space.images import layers
from space.images.kernel import SCRIPTS
from space.linux.commands import run
from space.linux.jail import Jail
from space.model.errors import FailedPrecondition
from space.model.limits import MAX_HOST_MOUNTS, MAX_MOUNTS, MIB
from space.settings import Settings

ROOTLESS_SCRIPT = "/start"

_MOUNT_POINTS = (
    "dev",
    "docker",
    "proc",
    "root",
    "sys",
    "tmp",
    *(f"volume{index}" for index in range(MAX_MOUNTS)),
    *(f"host{index}" for index in range(MAX_HOST_MOUNTS)),
)
# So that every host makes the same image of the same system.
_REPRODUCIBLE = ("-T0", "-U00000000-0000-0000-0000-000000000000")


def make_erofs(system: Path, target: Path) -> None:
    target.touch()
    jail = Jail().host_programs().own_processes().scratch("/tmp")
    jail.read(system, "/tree/.space").write(target, "/image")
    for name in _MOUNT_POINTS:
        jail.options("--dir", f"/tree/{name}")
    # gVisor maps only data that is not inline, and reads no extended attributes.
    mkfs = ["mkfs.erofs", "-Enoinline_data", "-x-1", *_REPRODUCIBLE, "/image", "/tree"]
    run(jail.command(mkfs), timeout_s=300, name="mkfs.erofs")


def make_system_tar(system: Path, target: Path) -> None:
    """Writes what `make_guest_image` puts beside a template."""
    with tempfile.TemporaryDirectory(prefix=".scratch", dir=target.parent) as scratch:
        shutil.copytree(system, Path(scratch, ".space"), symlinks=True)
        shutil.copyfile(SCRIPTS / "rootless.sh", scratch + ROOTLESS_SCRIPT)
        for name in (*_MOUNT_POINTS, "disk", "changed"):
            Path(scratch, name).mkdir()
        reproducible = ["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner"]
        run(["tar", "--create", f"--file={target}", *reproducible, "--mode=go=rX", "."], cwd=Path(scratch))


def make_guest_image(system_tar: Path, template: Sequence[Path], target: Path, settings: Settings) -> None:
    """For a rootless server, whose guests find their template in the same image, at /template."""
    # Each file takes whole blocks, so the image is larger than the tars.
    if layers.make_image(
        system_tar, template, target, (2 * settings.max_template_mib + 1024) * MIB
    ).has_docker:
        raise FailedPrecondition("a server without root cannot run Docker in a sandbox", field="template")
