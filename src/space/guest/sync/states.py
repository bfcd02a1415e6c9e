"""The state of each name in a directory: a string that is equal on both sides if they need no copy.

Its first character is the kind. A file's continues with the sha256 of its content, and a link's with its
target. A name that does not exist has the empty state.
"""

import errno
import hashlib
import os
import re
import stat
import time
from collections.abc import Container

from space.guest.sync.directory import Directory, is_directory

ABSENT, FILE, PROGRAM, DIRECTORY, LINK = "", "f", "x", "d", "l"
SPECIAL = "s"
"""A socket, a named pipe, a device or a guest's mount. It is never copied, replaced or removed."""
UNREADABLE = "?"
"""The reason follows. Nothing is known about the name, or about what is below it."""

MAX_ENTRIES = 500_000
MAX_DEPTH = 100
# A change within one tick of a filesystem's clock leaves the times as they are. FAT's tick is 2 s.
_CLOCK_TICK_NS = 3 * 10**9
_TEMPORARY_NAME = re.compile(r"\.space-(new|again)-[0-9a-f]{12,16}")

States = dict[str, str]
Digests = dict[str, str]
"""The digests of files, by their inode, size and times."""


class TooManyEntries(Exception):
    def __str__(self) -> str:
        return f"a synced directory can have at most {MAX_ENTRIES} entries"


def scan(
    top: Directory, known: Digests, rereads_from_ns: int | None = None, mount_points: Container[str] = ()
) -> tuple[States, Digests]:
    """Returns the states by relative path, and the digests for the next scan.

    A write through a memory map can leave a file's times unchanged. So a file that was modified after
    `rereads_from_ns` is read even if its digest is known.
    """
    states: States = {}
    digests: Digests = {}
    settled_ns = time.time_ns() - _CLOCK_TICK_NS

    def file_state(directory: Directory, name: str, status: os.stat_result) -> str:
        is_suspect = rereads_from_ns is not None and status.st_mtime_ns >= rereads_from_ns
        if is_suspect or not (digest := known.get(stamp_of(status))):
            digest = _digest(directory, name)
        if status.st_ino and max(status.st_mtime_ns, status.st_ctime_ns) < settled_ns:
            digests[stamp_of(status)] = digest
        return file_kind(status.st_mode) + digest

    def add(directory: Directory, prefix: str) -> None:
        for name in directory.names():
            if len(states) >= MAX_ENTRIES:
                raise TooManyEntries
            path = prefix + name
            if path in mount_points:  # What a mount hides has not been deleted.
                states[path] = SPECIAL
                continue
            try:
                if _TEMPORARY_NAME.fullmatch(name) or not (status := directory.status(name)):
                    continue
                is_file = stat.S_ISREG(status.st_mode)
                states[path] = (file_state if is_file else state_of)(directory, name, status)
                if states[path] == DIRECTORY:
                    if prefix.count("/") + 1 >= MAX_DEPTH:
                        raise OSError(errno.ENAMETOOLONG, f"it is {MAX_DEPTH} directories deep")
                    with directory.child(name) as child:
                        add(child, f"{path}/")
            except FileNotFoundError:
                states.pop(path, None)
            except OSError as error:
                states[path] = f"{UNREADABLE}{error.strerror}"

    add(top, "")
    return states, digests


def state_of(directory: Directory, name: str, status: os.stat_result | None) -> str:
    if not status:
        return ABSENT
    if stat.S_ISREG(status.st_mode):
        return file_kind(status.st_mode) + _digest(directory, name)
    if stat.S_ISLNK(status.st_mode):
        return LINK + os.readlink(directory.at(name), dir_fd=directory.fd).replace(os.sep, "/")
    return DIRECTORY if is_directory(status) else SPECIAL


def is_file(state: str) -> bool:
    return state.startswith((FILE, PROGRAM))


def same_content(first: str, second: str) -> bool:
    return first[1:] == second[1:] if is_file(first) and is_file(second) else first == second


def file_kind(mode: int) -> str:
    return PROGRAM if mode & stat.S_IXUSR else FILE


def stamp_of(status: os.stat_result | None) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}" if status else ""


def temporary_name() -> str:
    return f".space-new-{os.urandom(8).hex()}"


def _digest(directory: Directory, name: str) -> str:
    with directory.open_file(name) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
