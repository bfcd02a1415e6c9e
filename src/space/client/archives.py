"""Packs a directory of the user's machine as a tar stream."""

import os
import stat
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from space.client.paths import guest_mode
from space.guest.patterns.exclusions import Exclusions
from space.guest.patterns.wildcards import PatternError
from space.model.errors import InvalidRequest
from space.model.limits import MIB
from space.model.text import printable

PIECE_BYTES = MIB
BLOCK = tarfile.BLOCKSIZE
END_MARKER = bytes(2 * BLOCK)
_JUNCTION_TAG = 0xA0000003


class Choice(Enum):
    KEEP = auto()
    SKIP = auto()
    SEARCH = auto()  # For a directory: keep it only if something in it is kept.


Filter = Callable[[str, bool], Choice]  # Given a relative name, and whether it is a directory.


@dataclass(frozen=True)
class _Entry:
    name: str
    path: Path
    status: os.stat_result


def without(top: Path, patterns: Sequence[str], gitignore: bool) -> Filter | None:
    """Returns a filter that leaves out what the patterns name and, if asked, what git's ignore files do."""
    if not (patterns or gitignore):
        return None
    with _reading(top):
        exclusions = Exclusions(top, patterns, gitignore)
    return lambda name, is_directory: Choice.SKIP if exclusions.excludes(name, is_directory) else Choice.KEEP


def pack(source: Path, keep: Filter | None = None) -> Iterator[bytes]:
    """Packs a directory as "." and its contents, or a file under its own name. Times are in whole seconds."""
    piece = bytearray()
    with _reading(source):
        for entry, member in _members(source, keep):
            for data in _blocks(entry, member):
                piece += data
                while len(piece) >= PIECE_BYTES:
                    yield bytes(piece[:PIECE_BYTES])
                    del piece[:PIECE_BYTES]
    yield bytes(piece) + END_MARKER


def size_of(source: Path, keep: Filter | None = None) -> int:
    """Returns how many bytes `pack` yields, if nothing changes meanwhile."""
    with _reading(source):
        sizes = (len(_header(member)) + _padded(member.size) for _, member in _members(source, keep))
        return sum(sizes) + len(END_MARKER)


@contextmanager
def _reading(source: Path) -> Iterator[None]:
    try:
        yield
    except PatternError as error:
        raise InvalidRequest(printable(str(error)), field="exclude") from None
    except OSError as error:
        shown = printable(str(error.filename or source))
        raise InvalidRequest(f"cannot read {shown}: {error.strerror}") from None


def _walk(source: Path, keep: Filter | None) -> Iterator[_Entry]:
    top = Path(os.path.realpath(source))
    status = source.stat()
    if stat.S_ISREG(status.st_mode):
        yield _Entry(source.name, top, status)
        return
    if not stat.S_ISDIR(status.st_mode):
        raise InvalidRequest(f"{printable(str(source))} is neither a directory nor a regular file")
    yield _Entry(".", top, status)
    listings = [_listing(top, "")]
    searched: list[_Entry] = []  # The innermost open directories, in which nothing was kept so far.
    while listings:
        entry = next(listings[-1], None)
        if entry is None:
            listings.pop()
            del searched[-1:]
            continue
        is_directory = is_real_directory(entry.status)
        choice = keep(_archived(entry.name), is_directory) if keep else Choice.KEEP
        if choice is Choice.KEEP:
            yield from [*searched, entry]
            searched.clear()
        if is_directory and choice is not Choice.SKIP:
            listings.append(_listing(entry.path, entry.name + "/"))
            if choice is Choice.SEARCH:
                searched.append(entry)


def _listing(directory: Path, prefix: str) -> Iterator[_Entry]:
    for name in sorted((path.name for path in directory.iterdir()), key=os.fsencode):
        path = directory / name
        status = path.lstat()
        if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            yield _Entry(prefix + name, path, status)


def _members(source: Path, keep: Filter | None) -> Iterator[tuple[_Entry, tarfile.TarInfo]]:
    first_names: dict[tuple[int, int], str] = {}
    for entry in _walk(source, keep):
        status = entry.status
        member = tarfile.TarInfo(_archived(entry.name))
        member.mode, member.mtime = guest_mode(stat.S_IMODE(status.st_mode)), int(status.st_mtime)
        identity = (status.st_dev, status.st_ino)
        if is_real_directory(status):
            member.type = tarfile.DIRTYPE
        elif not stat.S_ISREG(status.st_mode):
            target = os.readlink(entry.path)  # noqa: PTH115 - Path would tidy it.
            member.type, member.linkname = tarfile.SYMTYPE, _archived(target.replace(os.sep, "/"))
        elif identity in first_names:
            member.type, member.linkname = tarfile.LNKTYPE, first_names[identity]
        else:
            member.size = status.st_size
            if status.st_nlink > 1 and status.st_ino:
                first_names[identity] = member.name
        yield entry, member


def _blocks(entry: _Entry, member: tarfile.TarInfo) -> Iterator[bytes]:
    yield _header(member)
    if not (left := member.size):
        return
    # It may have become a link or a FIFO since it was listed.
    safe_flags = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
    with open(entry.path, "rb", 0, opener=lambda path, flags: os.open(path, flags | safe_flags)) as file:
        while left:
            if not (data := file.read(min(left, PIECE_BYTES))):
                raise InvalidRequest(f"{printable(str(entry.path))} shrank while it was read")
            left -= len(data)
            yield data
    yield bytes(-member.size % BLOCK)


def _header(member: tarfile.TarInfo) -> bytes:
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def _archived(name: str) -> str:
    """Returns a name as the archive has it: the same bytes, whatever the locale."""
    return os.fsencode(name).decode("utf-8", "surrogateescape")


def _padded(size: int) -> int:
    return size + -size % BLOCK


def is_real_directory(status: os.stat_result) -> bool:
    """Windows calls a junction a directory, though it leads elsewhere."""
    return stat.S_ISDIR(status.st_mode) and getattr(status, "st_reparse_tag", 0) != _JUNCTION_TAG
