"""Builds the reply that describes one file."""

import os
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path

from space.guest.accounts import names_by_id
from space.guest.fs import attributes
from space.guest.protocol import MAX_ATTRIBUTE_BYTES, Message, to_wire

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
_names_by_id = cache(names_by_id)


def describe(path: Path, with_details: bool) -> Message:
    status = path.lstat()
    is_link = stat.S_ISLNK(status.st_mode)
    entry = {
        "type": "entry",
        "path": to_wire(str(path)),
        "file_type": _TYPES.get(stat.S_IFMT(status.st_mode), "other"),
        "size_bytes": status.st_size,
        "mode": stat.S_IMODE(status.st_mode),
        "modified_at": status.st_mtime,
        "owner_uid": status.st_uid,
        "owner_gid": status.st_gid,
        "link_count": status.st_nlink,
        "symlink_target": to_wire(os.readlink(path)) if is_link else None,  # noqa: PTH115
        "leads_to_directory": os.path.isdir(path) if is_link else stat.S_ISDIR(status.st_mode),  # noqa: PTH112
    }
    return entry | {"type": "detailed_entry", "details": _details(path, status)} if with_details else entry


def forget_names() -> None:
    """Makes the next call read the names of users and groups again."""
    _names_by_id.cache_clear()


def _details(path: Path, status: os.stat_result) -> Message:
    followed_mode, real_path = None, os.path.realpath(path)
    with suppress(OSError):
        followed_mode = path.stat().st_mode
    return {
        "owner": _names_by_id("passwd").get(uid := str(status.st_uid), uid)[:256],
        "group": _names_by_id("group").get(gid := str(status.st_gid), gid)[:256],
        "own_mode": status.st_mode,
        "followed_mode": followed_mode,
        "real_path": to_wire(real_path) if stat.S_ISLNK(status.st_mode) else None,
        "accessed_at": status.st_atime,
        "changed_at": status.st_ctime,
        "attributes": _user_attributes(Path(real_path)),
    }


def _user_attributes(path: Path) -> dict[str, str]:
    found, room = {}, MAX_ATTRIBUTE_BYTES
    for name, value in attributes.read(path).items():
        if name.startswith("user.") and (size := len(os.fsencode(name)) + len(value)) <= room:
            found[os.fsencode(name).decode(errors="replace")] = value.decode(errors="replace")
            room -= size
    return found
