"""Adapts a container to crun under gVisor before 20250304, whose /proc runc takes for a forged one.

There crun can neither bring up a loopback device nor make device files, so it is given both.
"""

import ctypes
import os
import stat
from pathlib import Path
from typing import Any

from space.guest.fs import mounts

_CLONE_NEWNS, _CLONE_NEWNET = 0x20000, 0x40000000
_DEV = Path("/run/docker/dev")
_CHARACTER_DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
}
_LINKS = {"fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2", "ptmx": "pts/ptmx"}


def adapt(config: dict[str, Any]) -> None:
    """Call it in the process that becomes crun, or in its parent."""
    linux = config["linux"]
    linux.pop("resources", None)  # gVisor would ignore them, and crun wants a controller for each.
    for namespace in linux["namespaces"]:
        if namespace == {"type": "network"}:
            _unshare(_CLONE_NEWNET)
            namespace["path"] = f"/proc/{os.getpid()}/ns/net"
    for mount in config["mounts"]:
        if (mount["destination"], mount["type"]) == ("/dev", "tmpfs"):
            _make_dev(linux.pop("devices", None) or [])
            if config["process"].get("terminal"):
                (_DEV / "console").touch()  # crun mounts the terminal on it.
            mount.update(type="bind", source=str(_DEV), options=["bind", "nosuid"])


def _make_dev(devices: list[dict[str, Any]]) -> None:
    _unshare(_CLONE_NEWNS)  # So each container has its own, which ends with it.
    _DEV.mkdir(exist_ok=True)
    mounts.mount("dev", _DEV, "tmpfs", mounts.NOSUID, "mode=755,size=64m")
    for name, target in _LINKS.items():
        (_DEV / name).symlink_to(target)
    asked = {
        each["path"].removeprefix("/dev/"): (each["major"], each["minor"])
        for each in devices
        if each["type"] == "c" and each["path"].startswith("/dev/")
    }
    for name, numbers in (asked | _CHARACTER_DEVICES).items():
        if name not in _LINKS:
            (path := _DEV / name).parent.mkdir(parents=True, exist_ok=True)
            os.mknod(path, stat.S_IFCHR, os.makedev(*numbers))
            path.chmod(0o666)


def _unshare(flags: int) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
