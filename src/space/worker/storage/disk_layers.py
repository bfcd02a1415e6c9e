"""Writes a template's layers into a virtual machine's disk image, so that images can share their blocks.

The host mounts these images. Only its own kernel has written them: `mkfs.ext4` saw none of their files, and
a guest gets a clone.
"""

import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from space.linux import libc, loop, mounts

# `discard` keeps the files that a layer removes out of the image.
_EXT4 = "discard,noinit_itable,data_err=abort,errors=remount-ro"
_FLAGS = libc.MS_NOSUID | libc.MS_NODEV | libc.MS_NOATIME
_REMOUNT_READ_ONLY = os.ST_RDONLY | 32


async def add_layer(image: Path, tree: Path | None, extract: Callable[[Path], None], at: Path) -> None:
    """`extract` unpacks the layer over a directory. All but the lowest need their unpacked `tree` too."""

    def add() -> None:
        libc.mount("mounts", at, "tmpfs", libc.MS_NOSUID)
        (root := at / "root").mkdir()
        with loop.attached(image, 0, 0, at / "device"):
            libc.mount(str(at / "device"), root, "ext4", _FLAGS, _EXT4)
        if tree:
            _visit(tree, root, _make_way)
        extract(root)
        if tree:
            _visit(tree, root, _remove_whiteouts)
        # Whatever the tar says of the top directory, as in a container and in an overlay.
        os.chown(root, 0, 0)
        root.chmod(0o755)
        libc.syncfs(root)  # Which reports a failed write.
        libc.mount("", root, "", _REMOUNT_READ_ONLY | _FLAGS)  # Which empties the journal.

    async with mounts.private() as namespace:
        await namespace.call(add)


def _visit(tree: Path, root: Path, work: Callable[[int, int], list[str]]) -> None:
    """Calls `work` with a directory of the layer and the same one of the image, and then for those it names.

    Every step is one name from a descriptor, so no symlink is followed.
    """

    def visit(layer: int, image: int) -> None:
        for name in work(layer, image):
            with _opened(name, layer) as inner_layer, _opened(name, image) as inner_image:
                visit(inner_layer, inner_image)

    with _opened(tree) as layer, _opened(root) as image:
        visit(layer, image)


def _make_way(layer: int, image: int) -> list[str]:
    """Removes what the layer replaces."""
    for attribute in os.listxattr(image):
        if attribute.startswith("user.") or attribute == "security.capability":
            os.removexattr(image, attribute)
    merged = []
    for entry in list(os.scandir(layer)):
        with suppress(FileNotFoundError):
            if not stat.S_ISDIR(os.lstat(entry.name, dir_fd=image).st_mode):
                os.unlink(entry.name, dir_fd=image)
            elif entry.is_dir(follow_symlinks=False):
                merged.append(entry.name)
            else:
                shutil.rmtree(entry.name, dir_fd=image)
    return merged


def _remove_whiteouts(layer: int, image: int) -> list[str]:
    directories, extracted = [], os.fstat(image)
    for entry in list(os.scandir(layer)):
        if entry.is_dir(follow_symlinks=False):
            directories.append(entry.name)
        elif not entry.is_file(follow_symlinks=False) and _is_whiteout(entry.stat(follow_symlinks=False)):
            os.unlink(entry.name, dir_fd=image)
            os.utime(image, ns=(extracted.st_atime_ns, extracted.st_mtime_ns))
    return directories


def _is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and not status.st_rdev


@contextmanager
def _opened(directory: str | Path, parent: int | None = None) -> Iterator[int]:
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield fd
    finally:
        os.close(fd)
