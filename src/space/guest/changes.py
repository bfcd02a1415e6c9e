"""Imports the files of a gvisor-1 snapshot. Its old agent exports them by this module's name, so keep it.

They come as a tar of all that differs from the template. Each directory lists its names, to convey removals.
"""

import json
import os
import shutil
import stat
import sys
import tarfile
from pathlib import Path

from space.guest.fs import attributes
from space.guest.fs.members import write_sparsely


def apply() -> None:
    directories = []
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|") as archive:
        for member in archive:
            path = Path("/", member.name)
            names, extended = json.loads(member.pax_headers["SPACE.more"])
            if not (member.isdir() and _is_directory(path)):
                _remove(path)
            if member.isreg():
                _write_sparsely(archive, member, path)
            else:
                archive.extract(member, "/", numeric_owner=True, filter="fully_trusted")
            if member.isdir():
                directories.append((path, member.mtime))
                for gone in set(path.iterdir()) - {path / name for name in names}:
                    _remove(gone)
            attributes.write(path, {name: bytes.fromhex(value) for name, value in extended.items()})
    for path, modified in directories:
        os.utime(path, (modified, modified))
    os.sync()  # From now on a start prefers this disk to the snapshot.


def _write_sparsely(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    content = archive.extractfile(member)
    assert content
    with path.open("wb") as file:
        write_sparsely(content, file)
    os.chown(path, member.uid, member.gid)
    path.chmod(member.mode)
    os.utime(path, (member.mtime, member.mtime))


def _is_directory(path: Path) -> bool:
    return os.path.lexists(path) and stat.S_ISDIR(path.lstat().st_mode)


def _remove(path: Path) -> None:
    if _is_directory(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    apply()
