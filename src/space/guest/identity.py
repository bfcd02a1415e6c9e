"""What makes one clone of a snapshot its own machine: entropy, time and name."""

import fcntl
import os
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path

# From <linux/random.h>.
_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
_HOSTS_MARK = b"# this sandbox"


def reseed(entropy: bytes) -> None:
    fd = os.open("/dev/urandom", os.O_WRONLY)
    try:
        fcntl.ioctl(fd, _RNDADDENTROPY, struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy)
        # Otherwise the generator would go on from the snapshot's key for up to a minute.
        fcntl.ioctl(fd, _RNDRESEEDCRNG)
    finally:
        os.close(fd)


def set_clock(now_ns: int, tolerance_ns: int = 0) -> None:
    if abs(time.time_ns() - now_ns) > tolerance_ns:
        time.clock_settime_ns(time.CLOCK_REALTIME, now_ns)


def set_hostname(hostname: str) -> None:
    socket.sethostname(hostname)
    # sudo and many servers look their own name up. A full disk is no reason to fail, though.
    with suppress(OSError):
        Path("/etc/hostname").write_bytes(f"{hostname}\n".encode())
        with Path("/etc/hosts").open("r+b") as hosts:
            lines = [line for line in hosts.read().splitlines() if not line.endswith(_HOSTS_MARK)]
            hosts.seek(0)
            hosts.write(b"\n".join([*lines, f"127.0.1.1 {hostname} ".encode() + _HOSTS_MARK, b""]))
            hosts.truncate()
