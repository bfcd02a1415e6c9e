"""Saved volumes as ext4 images, whose blocks the disks of read-only mounts share.

The host mounts copies of these images for gVisor. Only its own kernel has written them, and a guest gets a
clone.
"""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from space.images import volumes
from space.images.ext4 import make_ext4
from space.linux import files
from space.model.limits import MIB
from space.worker.storage import disk_layers, overlay
from space.worker.storage.collector import Cache

_IMAGE, _RECORD = "image", "volume.json"


@dataclass(frozen=True)
class _Record:
    version: Literal[1]
    suits_overlay: bool
    """Whether a guest with an overlay can use all of it. gVisor opens only the pipes that it has made."""


@dataclass(frozen=True)
class VolumeImage:
    """An open image and its place on a disk. It stays usable even if its directory is removed."""

    _directory: Path
    _fd: int
    _record: _Record
    _offset_mib: int

    def clone_into(self, disk: Path) -> None:
        """Replaces an empty working copy in a machine's disk, before the machine starts. It blocks."""
        if disk.name == overlay.DISK and not self._record.suits_overlay:
            return  # The agent then fills it, or reports what the runtime cannot hold.
        files.clone_into(self._fd, disk, self._offset_mib * MIB)
        with suppress(FileNotFoundError):  # It has been replaced by a later save, or deleted.
            disk.with_name(f"volume-at-{self._offset_mib}").hardlink_to(self._directory / _RECORD)


class VolumeCache(Cache):
    def __init__(self, directory: Path) -> None:
        super().__init__("volumes", directory)

    def is_in_use(self, path: Path) -> bool:
        """Each machine that was started with it has a link to its record."""
        return (path / _RECORD).stat().st_nlink > 1


@contextmanager
def opened(directory: Path, offset_mib: int) -> Iterator[VolumeImage]:
    os.utime(directory)
    with (directory / _IMAGE).open("rb", 0) as image:
        record = files.read_record(directory / _RECORD, _Record)
        yield VolumeImage(directory, image.fileno(), record, offset_mib)


async def make(directory: Path, size_mib: int, fill: Callable[[Path], volumes.Report], scratch: Path) -> None:
    """`fill` gets the top of the empty filesystem, in a thread. `directory` appears whole or not at all."""
    made, empty, at = scratch / "made", scratch / "empty", scratch / "mounts"
    for each in (made, empty, at):
        each.mkdir()

    def fill_and_record(top: Path) -> None:
        report = fill(top)
        suits_overlay = report.highest_id < overlay.GUEST_IDS and not (
            report.has_devices_or_pipes or report.lacks_attribute_list
        )
        files.write_record(made / _RECORD, _Record(1, suits_overlay), durable=False)

    await asyncio.to_thread(make_ext4, empty, made / _IMAGE, size_mib)
    await disk_layers.add_layer(made / _IMAGE, None, fill_and_record, at)
    for path in (made / _IMAGE, made / _RECORD, made):
        await asyncio.to_thread(files.sync, path)
    made.rename(directory)
