"""The filesystem for disks and snapshots, which must be able to clone files."""

import asyncio
import secrets
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from space.installation import Installation
from space.linux import files
from space.linux.commands import run
from space.model.errors import HostError
from space.model.limits import MIB

_MIN_IMAGE_MIB = 4096
_UNMOUNT_TIMEOUT_S = 10


class LocalStore:
    def __init__(self, installation: Installation) -> None:
        self._root = installation.store_dir
        self._needs_clones = not installation.is_private  # Its machines have no disks.
        self._image = installation.data_dir / "store.btrfs"
        self.machines_dir = self._root / "machines"
        self.bases_dir = self._root / "bases"
        self.snapshots_dir = self._root / "snapshots"
        self.scratch_dir = self._root / "scratch"
        """Emptied when a worker starts."""
        self.roots_dir = self._root / "roots"
        self.disks_dir = self._root / "disks"
        self.volumes_dir = self._root / "volumes"
        self.blobs_dir = self._root / "blobs"
        self.sizes_file = self._root / "sizes.json"
        self.make_room: Callable[[int], Awaitable[None]] = lambda spare_mib: asyncio.sleep(0)
        """Evicts until that many MiB are free beyond the reserve, if it can. The worker sets it."""

    def open(self) -> None:
        """Mounts a sparse btrfs image, unless the data directory can clone files by itself."""
        self._root.mkdir(mode=0o700, exist_ok=True)
        is_unmounted = self._needs_clones and not self._root.is_mount()
        if is_unmounted and (self._image.exists() or not _can_clone(self._root)):
            if not self._image.exists():
                self._make_image()
            run(["mount", "-t", "btrfs", "-o", "loop,noatime,discard=async", self._image, self._root])
            self._root.chmod(0o700)
        # On btrfs: copy a block once when it is shared, not at every write, or guests' disks would
        # fragment until cloning one took a second. Other filesystems have no such flag and need none.
        with suppress(HostError):
            run(["chattr", "+C", self._root])
        for directory in (
            self.machines_dir,
            self.bases_dir,
            self.snapshots_dir,
            self.scratch_dir,
            self.roots_dir,
            self.disks_dir,
            self.volumes_dir,
            self.blobs_dir,
        ):
            directory.mkdir(exist_ok=True)

    def close(self) -> None:
        deadline = time.monotonic() + _UNMOUNT_TIMEOUT_S
        while self._root.is_mount() and self._is_attached():
            try:
                run(["umount", self._root], timeout_s=300)
            except HostError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    @asynccontextmanager
    async def scratch(self) -> AsyncIterator[Path]:
        (directory := self.scratch_dir / secrets.token_hex(8)).mkdir()
        try:
            yield directory
        finally:
            await asyncio.to_thread(files.remove, directory)

    def total_bytes(self) -> int:
        return shutil.disk_usage(self._root).total

    def free_mib(self) -> int:
        store = shutil.disk_usage(self._root)
        if not self._image.exists():
            return store.free // MIB
        # The image is sparse, so the filesystem beneath it fills first, and may not have allocated all of it.
        unallocated = max(store.used - self._image.stat().st_blocks * 512, 0)
        return min(store.free, shutil.disk_usage(self._image).free - unallocated) // MIB

    def give_back(self) -> None:
        """Returns the space of removed files to the host now, and not in a few minutes."""
        files.sync_tree(self._root)
        if self._image.exists():
            run(["fstrim", self._root], timeout_s=300)

    def _is_attached(self) -> bool:
        """Whether the mount is ours and not the operator's, even if someone has removed the image."""
        names = (bytes(self._image) + b"\n", bytes(self._image) + b" (deleted)\n")
        for backing in Path("/sys/block").glob("loop*/loop/backing_file"):
            with suppress(OSError):
                if backing.read_bytes() in names:
                    return True
        return self._image.exists()

    def _make_image(self) -> None:
        with files.building(self._image) as partial:
            with partial.open("xb") as image:
                image.truncate(max(shutil.disk_usage(partial).total, _MIN_IMAGE_MIB * MIB))
            partial.chmod(0o600)
            run(["mkfs.btrfs", "--quiet", "--metadata=single", "--nodiscard", partial])


def _can_clone(directory: Path) -> bool:
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        Path(scratch, "original").write_bytes(bytes(4096))
        try:
            files.clone(Path(scratch, "original"), Path(scratch, "copy"))
        except OSError:
            return False
        return True
