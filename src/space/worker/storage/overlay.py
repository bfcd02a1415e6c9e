"""A sandbox's files as the host's kernel keeps them, for a runtime that takes a directory and not a disk.

The template's unpacked layers are the lower ones of an overlay. The upper layer and each volume have an ext4
of their own in one image, laid out like a virtual machine's disk. Only the host's kernel writes that image.
"""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from space.guest import docker
from space.images.ext4 import repair_ext4
from space.linux import files, libc, loop, mounts
from space.linux.mounts import IdRange, MountNamespace
from space.model.errors import HostError
from space.model.limits import MIB
from space.model.shape import Shape

DISK = "overlay-disk"
"""The image's name. A virtual machine's `disk` is written by its guest, and must never be mounted."""

DOCKER = "disk/docker"
"""Beside the upper layer, for a template that `has_docker`: an overlay cannot hold another's layers."""

_HALF = 2**31
GUEST_IDS = _HALF - 2
"""How many ids of users and of groups a guest has."""
_SPARE_INODES = 4
# With data written before the journal commits, one fsync of a directory makes all earlier writes durable.
# A small write of the agent's relies on that, so data that cannot be written must fail the commit.
_EXT4 = "nodelalloc,data_err=abort,discard,noinit_itable,errors=remount-ro"
_OVERLAY = "upperdir=disk/upper,workdir=disk/work,redirect_dir=on,metacopy=on,index=off"
_FLAGS = libc.MS_NOSUID | libc.MS_NODEV | libc.MS_NOATIME


def id_ranges(uid: int) -> list[IdRange]:
    """The guest's root is the slot's user. Its other users are ids that no account of a host has."""
    return [IdRange(0, uid, 1), IdRange(1, _HALF + 1, GUEST_IDS - 1)]


def names(shape: Shape) -> list[str]:
    """Returns the names of the directories that `mounted` makes."""
    return ["root", *(f"volume{index}" for index in range(len(shape.volumes_mib)))]


def has_docker(layers: Sequence[Path]) -> bool:
    """A layer's symbolic link would lead to the host's files, so it does not count."""
    marker = docker.MARKER.lstrip("/")
    found = (layer.resolve() / marker for layer in layers if os.access(layer / marker, os.F_OK))
    return any(path.resolve() == path for path in found)


async def repaired_copy(image: Path, shape: Shape, directory: Path) -> Path:
    """Copies and repairs an image that may have been in use when its host crashed or ran out of disk."""
    copy, at = directory / DISK, directory / "devices"

    def repair() -> None:
        files.clone(image, copy)
        at.mkdir()
        libc.mount("devices", at, "tmpfs", libc.MS_NOSUID)
        for offset_mib, size_mib in shape.filesystems_mib:
            with loop.attached(copy, offset_mib * MIB, size_mib * MIB, at / "device"):
                repair_ext4(at / "device")

    async with mounts.private() as namespace:
        await namespace.call(repair)
    return copy


@asynccontextmanager
async def mounted(
    layers: Sequence[Path] | None, image: Path, shape: Shape, at: Path, uid: int | None
) -> AsyncIterator[MountNamespace]:
    """Yields a mount namespace in which `at` holds the files. With a uid, `id_ranges` maps their owners.

    `layers` are trees in one directory, lowest first.
    """
    at.mkdir(exist_ok=True)
    async with mounts.private() as namespace:
        await namespace.call(lambda: _mount(layers or [at / "disk/empty"], image, shape, at, uid))
        yield namespace


def _mount(layers: Sequence[Path], image: Path, shape: Shape, at: Path, uid: int | None) -> None:
    libc.mount("mounts", at, "tmpfs", libc.MS_NOSUID, "mode=755")
    root, *volumes = (at / name for name in names(shape))
    for point, (offset_mib, size_mib) in zip((at / "disk", *volumes), shape.filesystems_mib, strict=True):
        point.mkdir()
        with loop.attached(image, offset_mib * MIB, size_mib * MIB, at / "device"):
            libc.mount(str(at / "device"), point, "ext4", _FLAGS, _EXT4)
    for directory in (root, at / "layers", at / "disk/upper", at / "disk/work", at / "disk/empty"):
        directory.mkdir(exist_ok=True)
    if has_docker(layers):
        (at / DOCKER).mkdir(0o710, exist_ok=True)
    libc.mount(str(layers[0].parent), at / "layers", "", libc.MS_BIND)  # One bind maps any number of layers.
    if uid is not None:
        _map_owners([at / "layers", at / "disk", *volumes], uid)
    # Mounting makes a few files, for which a guest that has used every inode would leave no room.
    spares = [at / f"disk/spare{number}" for number in range(_SPARE_INODES)]
    for spare in spares:
        spare.unlink(missing_ok=True)
    os.chdir(at)  # Only this thread's. Relative paths need no quoting in the options.
    # The kernel refuses a directory twice, and the higher place of a repeated layer hides the lower anyway.
    lower = ":".join(dict.fromkeys(f"layers/{layer.name}" for layer in reversed(layers)))
    libc.mount("overlay", root, "overlay", _FLAGS, f"lowerdir={lower},{_OVERLAY}")
    os.chdir("/")
    # A jail gets `at`, and must not see other templates. The overlay has its own reference to each layer.
    while (at / "layers").is_mount():
        libc.unmount(at / "layers")
    with suppress(OSError):
        for spare in spares:
            spare.touch()


def _map_owners(points: list[Path], uid: int) -> None:
    # The overlay makes its own files as the host's root, which therefore needs an id on the disk.
    with mounts.id_mapping([*id_ranges(uid), IdRange(GUEST_IDS, 0, 1)]) as mapping:
        for point in points:
            try:
                libc.bind_idmapped(point, mapping)
            except OSError as error:
                raise HostError(
                    f"cannot map the owners of a sandbox's files: {error.strerror}",
                    hint="That needs Linux 5.19 or later, and a data directory on ext4, XFS or btrfs.",
                ) from None
