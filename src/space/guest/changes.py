"""Carries the files of a sandbox that has no disk to another. Old agents have this module too: keep its name.

They go as a tar of all that differs from the template. Each directory lists its names, to convey removals.
"""

import json
import os
import shutil
import signal
import stat
import sys
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from space.guest.fs import attributes
from space.guest.fs.members import write_sparsely

_CHANGED = Path("/dev/.space/changed")  # The overlay's upper layer: see rootless.sh.
_WORKLOAD = Path("/sys/fs/cgroup/pids/workload/cgroup.procs")
_MOUNTED = (".space", "dev", "proc", "sys")


def export() -> None:
    _stop_the_rest()
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", format=tarfile.PAX_FORMAT) as archive:
        for path in _changed_paths():
            if member := archive.gettarinfo(path, f".{path}"):  # A socket has none.
                names = sorted(entry.name for entry in path.iterdir()) if member.isdir() else None
                own = {
                    name: value.hex()
                    for name, value in attributes.read(path).items()
                    if name.startswith("user.")
                }
                member.pax_headers = {"SPACE.more": json.dumps([names, own])}
                if member.isreg():
                    with path.open("rb") as content:
                        archive.addfile(member, content)
                else:
                    archive.addfile(member)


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


def _stop_the_rest() -> None:
    """So that no file changes as it is read. This machine is thrown away afterwards."""
    stopped = {os.getpid()}
    while running := set(map(int, _WORKLOAD.read_bytes().split())) - stopped - {0}:
        for pid in running:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
        stopped |= running


def _changed_paths() -> Iterator[Path]:
    yield Path("/")
    for parent, directories, others in os.walk(_CHANGED):
        if parent == str(_CHANGED):
            directories[:] = set(directories) - set(_MOUNTED)
        for name in sorted([*directories, *others]):
            if os.path.lexists(path := "/" / Path(parent, name).relative_to(_CHANGED)):
                yield path
    for volume in sorted(_CHANGED.parent.glob("volume*")):
        for parent, directories, others in os.walk(volume):
            yield from (Path(parent, name) for name in sorted([*directories, *others]))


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
    {"export": export, "import": apply}[sys.argv[1]]()
