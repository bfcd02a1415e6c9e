"""Filesystems of a test's own, which it can fill, or cut the power to."""

import fcntl
import os
import re
import secrets
import shutil
import struct
import subprocess
from contextlib import contextmanager, suppress

from tests.harness.waiting import eventually

# From <linux/ext4.h>: stop at once, and write nothing more, not even the journal.
_SHUTDOWN, _NO_LOG_FLUSH = 0x8004587D, 2


class Disk:
    def __init__(self, directory):
        self.path = directory / "mounted"
        self.image = directory / "image"

    def mount(self):
        subprocess.run(["mount", "-o", "loop", self.image, self.path], check=True)

    def unmount(self):
        # A loop device leaves /sys before it closes its file, so one that is gone may still hold the disk.
        eventually(lambda: subprocess.run(["umount", self.path]).returncode == 0, "the disk to be unused")

    def cut_power(self):
        """What has not been synced is lost."""
        fd = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.ioctl(fd, _SHUTDOWN, struct.pack("I", _NO_LOG_FLUSH))
        finally:
            os.close(fd)


@contextmanager
def mounted(directory, size):
    disk = Disk(directory)
    disk.path.mkdir(parents=True)
    subprocess.run(["mkfs.ext4", "-q", "-m", "0", disk.image, size], check=True)
    disk.mount()
    try:
        yield disk
    finally:
        disk.unmount()
        disk.image.unlink()


@contextmanager
def filled(disk, leaving_mib):
    with (filler := disk / secrets.token_hex(4)).open("wb") as file, suppress(OSError):
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(disk).free - leaving_mib * 2**20)
    try:
        yield
    finally:
        filler.unlink()


def stored_mib(*paths):
    """The disk that these files take together. Blocks that they share count once."""
    extents = []
    for path in paths:
        listing = subprocess.check_output(["filefrag", "-e", "-s", "-b1024", path], text=True)
        found = re.findall(r"^ *\d+: *\d+\.\. *\d+: *(\d+)\.\. *(\d+):", listing, re.MULTILINE)
        extents += [(int(first), int(last) + 1) for first, last in found]
    total_kib = reached = 0
    for start, end in sorted(extents):
        total_kib += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total_kib / 1024
