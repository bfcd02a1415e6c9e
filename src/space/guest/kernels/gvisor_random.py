"""Completes gVisor's /proc/sys/kernel/random, whose boot_id all sandboxes of one snapshot would share."""

import os
from pathlib import Path

from space.guest.fs import mounts

_DIRECTORY = Path("/proc/sys/kernel/random")
_BOOT_ID = _DIRECTORY / "boot_id"
# The guest's randomness is the host's, and these are constants on every kernel that a host may have.
_CONSTANTS = {"entropy_avail": 256, "poolsize": 256}
_NEVER_READ = (0, 0)


def mount() -> None:
    if _DIRECTORY in mounts.points():  # The agent has been restarted.
        return
    # Only the kernel can give every reader a UUID of its own, and it does from 20260615.
    uuid = _DIRECTORY / "uuid"
    kernels_uuid = os.open(uuid, os.O_PATH) if uuid.exists() else None
    mounts.mount("random", _DIRECTORY, "tmpfs", mounts.NOSUID, "mode=555,size=64k")
    for name, value in _CONSTANTS.items():
        (_DIRECTORY / name).touch(0o444)
        (_DIRECTORY / name).write_text(f"{value}\n")
    if kernels_uuid is not None:
        uuid.touch()
        mounts.bind(Path(f"/proc/self/fd/{kernels_uuid}"), uuid)
        os.close(kernels_uuid)
    _BOOT_ID.touch(0o444)
    _choose_boot_id()


def renew_boot_id() -> None:
    """Linux chooses it at the first read. So a clone has its own, unless some program knows it already."""
    if not _BOOT_ID.stat().st_atime_ns:
        _choose_boot_id()


def _choose_boot_id() -> None:
    bits = bytearray(os.urandom(16))
    bits[6], bits[8] = bits[6] & 0x0F | 0x40, bits[8] & 0x3F | 0x80  # Version 4 of RFC 9562.
    digits = bits.hex()
    with _BOOT_ID.open("r+b", 0) as file:
        file.write(f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}\n".encode())
        os.utime(file.fileno(), _NEVER_READ)
