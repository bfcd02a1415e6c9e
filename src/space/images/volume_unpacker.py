"""The program that fills an empty filesystem with a volume's tar. `space.images.volumes` runs it in a jail.

It imports only the standard library and `members`. The tar is a guest's, so no path in it reaches the
kernel: the program changes directory one name at a time, and follows no symbolic link.
"""

import errno
import io
import json
import os
import shutil
import stat
import sys
import tarfile
from pathlib import Path
from typing import TextIO

from space.guest.fs import members

# The layout of a working copy, as `space.guest.fs.volumes` expects it.
_DATA, _FILLED = "data", "filled"
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

Report = dict[str, object]


class _Cursor:
    """Moves the working directory. A directory that it leaves gets back the time that it had."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._times_ns: list[int] = []

    def reach(self, member_name: str) -> Path:
        """Enters the member's directory, and returns the member's name there."""
        *directory, last = (_DATA, *(name for name in member_name.split("/") if name not in ("", ".")))
        if ".." in (*directory, last):
            raise ValueError("a name leaves its directory")
        while self._names != directory[: len(self._names)]:
            os.utime(".", ns=(self._times_ns[-1], self._times_ns.pop()))
            os.chdir("..")
            self._names.pop()
        for name in directory[len(self._names) :]:
            os.fchdir(fd := os.open(name, _DIRECTORY))
            self._names.append(name)
            self._times_ns.append(os.fstat(fd).st_mtime_ns)
            os.close(fd)
        return Path(last)


def unpack(stream: io.BufferedIOBase, listing: Path) -> Report:
    """Creates the files in the working directory, and lists their attributes for `set_attributes`.

    `listing` is on another filesystem, since the files may fill this one.
    """
    cursor, has_devices_or_pipes, highest_id, namespaces = _Cursor(), False, 0, set[str]()
    Path(_DATA).mkdir()
    with listing.open("w") as lines:
        for archive, member in members.read(stream):
            if member.islnk():
                _link(cursor, member)
            elif member.isreg() or member.isdir() or member.issym() or member.isdev():
                _create(archive, member, cursor.reach(member.name))
                has_devices_or_pipes |= member.isdev() and members.SOCKET not in member.pax_headers
                highest_id = max(highest_id, member.uid, member.gid)
                namespaces |= _list_attributes(member, lines)
    cursor.reach(".")
    Path(_FILLED).touch()
    return {
        "has_devices_or_pipes": has_devices_or_pipes,
        "highest_id": highest_id,
        "namespaces": sorted(namespaces),
    }


def set_attributes(listing: Path) -> Report:
    """Like the agent, it leaves out an attribute that the filesystem does not take."""
    cursor = _Cursor()
    with listing.open() as lines:
        for name, values in map(json.loads, lines):
            path = cursor.reach(name)
            for key, value in values.items():
                try:
                    os.setxattr(path, key, os.fsencode(value), follow_symlinks=False)
                except OSError as error:
                    if error.errno in (errno.ENOSPC, errno.EIO, errno.EROFS):
                        raise
    cursor.reach(".")
    return {"lacks_attribute_list": not _copy_if_room(listing, Path(members.ATTRIBUTE_LIST))}


def _copy_if_room(source: Path, target: Path) -> bool:
    try:
        shutil.copyfile(source, target)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        target.unlink(missing_ok=True)
        return False
    return True


def _create(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    """Only a directory may exist already, so whatever is changed below is of the member's own type."""
    if member.isdir():
        if not (os.path.lexists(path) and stat.S_ISDIR(path.lstat().st_mode)):
            path.mkdir()
    elif member.isreg():
        with path.open("xb") as file:
            members.write_content(archive, member, file)
    elif member.issym():
        os.symlink(member.linkname, path)  # noqa: PTH211 - A Path would tidy the text.
    else:
        members.make_node(member, path)
    os.lchown(path, member.uid, member.gid)
    if not member.issym():
        path.chmod(stat.S_IMODE(member.mode))
    modified_ns = members.modified_ns_of(member)
    os.utime(path, ns=(modified_ns, modified_ns), follow_symlinks=False)


def _link(cursor: _Cursor, member: tarfile.TarInfo) -> None:
    source = cursor.reach(member.linkname)
    directory = os.open(".", _DIRECTORY)
    try:
        os.link(source, cursor.reach(member.name), src_dir_fd=directory, follow_symlinks=False)
    finally:
        os.close(directory)


def _list_attributes(member: tarfile.TarInfo, lines: TextIO) -> set[str]:
    """Returns their namespaces."""
    found = members.attributes_of(member).items()
    known = ("user.", "system.", "security.", "trusted.")
    if values := {key: value for key, value in found if key.startswith(known)}:
        print(json.dumps([member.name, values]), file=lines)
    return {key.partition(".")[0] for key in values}


def main() -> None:
    step, top, listing = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    os.chdir(top)
    try:
        if step == "unpack":
            report = unpack(io.BufferedReader(io.FileIO(0)), listing)
        else:
            report = set_attributes(listing)
    except OSError as error:
        report = {"error": error.strerror, "errno": error.errno}
    except (*members.ERRORS, MemoryError, RecursionError) as error:
        report = {"error": str(error)[:200] or type(error).__name__}
    print(json.dumps(report))
