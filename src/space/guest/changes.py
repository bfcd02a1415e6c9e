"""Carries a sandbox's files to another of the same template, where there is no disk image to move.

`export` writes a tar of all that differs from the template, and `import` applies one. Each directory in it
lists its names, which is how removals travel.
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

from space.guest.archives import write_sparsely

# The overlay's upper layer: see overlay.sh.
_CHANGED = Path("/dev/.space/changed")
_WORKLOAD = Path("/sys/fs/cgroup/pids/workload/cgroup.procs")
_MOUNTED = (".space", "dev", "proc", "sys")


def export() -> None:
    _stop_the_rest()
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", format=tarfile.PAX_FORMAT) as archive:
        for path in _changed_paths():
            if member := archive.gettarinfo(path, f".{path}"):  # A socket has none.
                names = sorted(entry.name for entry in path.iterdir()) if member.isdir() else None
                member.pax_headers = {"SPACE.more": json.dumps([names, _attributes(path)])}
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
            names, attributes = json.loads(member.pax_headers["SPACE.more"])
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
            for name, value in attributes.items():
                os.setxattr(path, name, bytes.fromhex(value), follow_symlinks=False)
    for path, modified in directories:
        os.utime(path, (modified, modified))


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


def _attributes(path: Path) -> dict[str, str]:
    with suppress(OSError):
        names = [name for name in os.listxattr(path, follow_symlinks=False) if name.startswith("user.")]
        return {name: os.getxattr(path, name, follow_symlinks=False).hex() for name in names}
    return {}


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
