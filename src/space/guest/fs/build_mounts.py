"""The calls that set up the mounts of a build's RUN, and remove them without a trace.

What is mounted lies on the disk beneath the mount at /.space, where neither a command nor an export sees it.
Secrets lie in memory.
"""

import json
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from space.guest.fs import mounts
from space.guest.fs.handlers import handles
from space.guest.fs.host_connection import HostConnection
from space.guest.protocol import BUILD_DISK, BUILD_MEMORY, OK, FileOp, Message

_BARE_ROOT = Path(BUILD_MEMORY, "root")
_RECORD = Path(BUILD_MEMORY, "step/mounted.json")


@handles(FileOp.OPEN_BUILD_STORAGE)
def open_build_storage(request: Message, host: HostConnection) -> Message:
    if _BARE_ROOT not in mounts.points():
        _BARE_ROOT.parent.mkdir(mode=0o700, parents=True)
        _BARE_ROOT.mkdir()
        mounts.bind(Path("/"), _BARE_ROOT)
    for top in (BUILD_DISK, BUILD_MEMORY):
        Path(top, "step").mkdir(parents=True, exist_ok=True)
    return OK


@handles(FileOp.MOUNT_FOR_STEP)
def mount_for_step(request: Message, host: HostConnection) -> Message:
    requested = sorted(request["mounts"], key=lambda mount: mount["target"])
    mounted = [_mount(mount) for mount in requested]
    # Last, so that one mount can have a place made for it within another.
    for mount, (target, _) in zip(requested, mounted, strict=True):
        if mount["is_read_only"]:
            mounts.make_read_only(Path(target))
    _RECORD.write_text(json.dumps(mounted))
    return OK


@handles(FileOp.UNMOUNT_AFTER_STEP)
def unmount_after_step(request: Message, host: HostConnection) -> Message:
    for target, created in reversed(json.loads(_RECORD.read_text())):
        mounts.unmount(Path(target))
        for path in map(Path, created):
            with suppress(OSError):  # The step has put something there.
                path.rmdir() if path.is_dir() else path.unlink()
    with host.heartbeats():
        for top in (BUILD_DISK, BUILD_MEMORY):
            shutil.rmtree(Path(top, "step"))
    return OK


def _mount(mount: Message) -> tuple[str, list[str]]:
    """Returns the mount point, and the paths that were created for it, the deepest first."""
    target, source = Path(mount["target"]).resolve(), Path(mount["source"]) if mount["source"] else None
    created = [str(path) for path in (target, *target.parents) if not path.exists()]
    if source and mount["access"]:
        mode, uid, gid = mount["access"]
        os.chown(source, uid, gid)
        source.chmod(mode)
    if source is None or source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
    elif created:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch()
    if source:
        mounts.bind(source, target)
    else:
        size = f",size={mount['size_bytes']}" if mount["size_bytes"] else ""
        mode = 0o1777 if created else stat.S_IMODE(target.stat().st_mode)
        mounts.mount("tmpfs", target, "tmpfs", mounts.NOSUID, f"mode={mode:o}{size}")
    return str(target), created
