"""Loop devices that go away with their last user."""

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# From <linux/loop.h>.
_CTL_GET_FREE, _CONFIGURE = 0x4C82, 0x4C0A
_AUTOCLEAR, _DIRECT_IO = 4, 16
_CONFIG = struct.Struct("II 24x QQ 12x I 240x")
_BLOCK_BYTES = 4096


@contextmanager
def attached(image: Path, offset: int, size: int, node: Path) -> Iterator[None]:
    """Makes `node` a device for that part of the image. A container's /dev would not get a new device."""
    with image.open("r+b", 0) as backing, Path("/dev/loop-control").open("r+b", 0) as control:
        config = _CONFIG.pack(backing.fileno(), _BLOCK_BYTES, offset, size, _AUTOCLEAR | _DIRECT_IO)
        while True:
            number = Path(f"/sys/block/loop{fcntl.ioctl(control, _CTL_GET_FREE)}/dev").read_text()
            os.mknod(node, stat.S_IFBLK | 0o600, os.makedev(*map(int, number.split(":"))))
            try:
                if (device := _configure(node, config)) is not None:
                    try:
                        yield
                    finally:
                        os.close(device)
                    return
            finally:
                node.unlink()


def _configure(node: Path, config: bytes) -> int | None:
    """Returns the open device, or None if another process has taken it first."""
    device = None
    try:
        fcntl.ioctl(device := os.open(node, os.O_RDWR), _CONFIGURE, config)
    except OSError as error:
        if device is not None:
            os.close(device)
        if error.errno not in (errno.EBUSY, errno.ENXIO):
            raise
        return None
    return device
