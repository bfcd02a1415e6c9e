"""The call that puts a directory of the host in its place. The runtime has brought it to the guest."""

from pathlib import Path

from space.guest.fs import mounts
from space.guest.fs.host_connection import HostConnection
from space.guest.fs.registry import handles
from space.guest.protocol import OK, FileOp, Message


@handles(FileOp.MOUNT_HOST_DIRECTORY)
def mount_host_directory(host: HostConnection, index: int, path: str, **_: object) -> Message:
    (point := Path(path)).mkdir(parents=True, exist_ok=True)
    mounts.bind(Path(f"/dev/.space/host{index}"), point)
    return OK
