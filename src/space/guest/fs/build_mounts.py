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

from space.guest.fs.host_connection import HostConnection
from space.guest.fs.mounts import NOSUID, bind, make_read_only, mount, points, unmount
from space.guest.fs.registry import handles
from space.guest.protocol import BUILD_DISK, BUILD_MEMORY, OK, FileOp, Message, StepMount, from_message

_BARE_ROOT = Path(BUILD_MEMORY, "root")
_RECORD = Path(BUILD_MEMORY, "step/mounted.json")


@handles(FileOp.OPEN_BUILD_STORAGE)
def open_build_storage(host: HostConnection, **_: object) -> Message:
    if _BARE_ROOT not in points():
        _BARE_ROOT.parent.mkdir(mode=0o700, parents=True)
        _BARE_ROOT.mkdir()
        bind(Path("/"), _BARE_ROOT)
    for top in (BUILD_DISK, BUILD_MEMORY):
        Path(top, "step").mkdir(parents=True, exist_ok=True)
    return OK


@handles(FileOp.MOUNT_FOR_STEP)
def mount_for_step(host: HostConnection, mounts: list[Message], **_: object) -> Message:
    requested = sorted((from_message(StepMount, each) for each in mounts), key=lambda each: each.target)
    mounted = [_mount(each) for each in requested]
    # Last, so that one mount can have a place made for it within another.
    for each, (target, _created) in zip(requested, mounted, strict=True):
        if each.is_read_only:
            make_read_only(Path(target))
    _RECORD.write_text(json.dumps(mounted))
    return OK


@handles(FileOp.UNMOUNT_AFTER_STEP)
def unmount_after_step(host: HostConnection, **_: object) -> Message:
    for target, created in reversed(json.loads(_RECORD.read_text())):
        unmount(Path(target))
        for path in map(Path, created):
            with suppress(OSError):  # The step has put something there.
                path.rmdir() if path.is_dir() else path.unlink()
    with host.heartbeats():
        for top in (BUILD_DISK, BUILD_MEMORY):
            shutil.rmtree(Path(top, "step"))
    return OK


def _mount(wanted: StepMount) -> tuple[str, list[str]]:
    """Returns the mount point, and the paths that were created for it, the deepest first."""
    target, source = Path(wanted.target).resolve(), Path(wanted.source) if wanted.source else None
    created = [str(path) for path in (target, *target.parents) if not path.exists()]
    if source and wanted.access:
        mode, uid, gid = wanted.access
        os.chown(source, uid, gid)
        source.chmod(mode)
    if source is None or source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
    elif created:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch()
    if source:
        bind(source, target)
    else:
        size = f",size={wanted.size_bytes}" if wanted.size_bytes else ""
        mode = 0o1777 if created else stat.S_IMODE(target.stat().st_mode)
        mount("tmpfs", target, "tmpfs", NOSUID, f"mode={mode:o}{size}")
    return str(target), created
