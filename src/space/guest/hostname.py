"""The sandbox's name."""

import socket
from contextlib import suppress
from pathlib import Path

HOSTS_MARK = b"# this sandbox"


def set_hostname(hostname: str) -> None:
    socket.sethostname(hostname)
    # sudo and many servers look their own name up. A full disk is no reason to fail, though.
    with suppress(OSError):
        Path("/etc/hostname").write_bytes(f"{hostname}\n".encode())
        with Path("/etc/hosts").open("r+b") as hosts:
            lines = [line for line in hosts.read().splitlines() if not line.endswith(HOSTS_MARK)]
            hosts.seek(0)
            hosts.write(b"\n".join([*lines, f"127.0.1.1 {hostname} ".encode() + HOSTS_MARK, b""]))
            hosts.truncate()
