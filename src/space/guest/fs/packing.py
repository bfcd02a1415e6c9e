"""The call that packs a file tree as tar."""

import errno
import os
import re
import stat
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from decimal import Decimal
from functools import cache
from pathlib import Path
from urllib.parse import quote

from space.guest import trust, variables
from space.guest.fs import attributes, mounts
from space.guest.fs.host_connection import HostConnection
from space.guest.fs.members import ATTRIBUTE, SOCKET
from space.guest.fs.registry import handles
from space.guest.fs.writing import TEMPORARY_NAME
from space.guest.patterns.exclusions import Exclusions
from space.guest.protocol import MAX_DATA_BYTES, OK, CallError, FileOp, Message

PORTABLE_ATTRIBUTES = ("user.", "security.capability")

_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}
_EXACT_TYPES = {stat.S_IFCHR: tarfile.CHRTYPE, stat.S_IFBLK: tarfile.BLKTYPE, stat.S_IFSOCK: tarfile.FIFOTYPE}
_LONGEST_PATH_BYTES = 3500
_PAGE_BYTES = 4096
_MAX_SPANS = 400_000  # Their list must fit in a header.


@handles(FileOp.PACK)
def pack(
    host: HostConnection,
    path: str,
    as_template: bool,
    is_exact: bool,
    exclude: Sequence[str] = (),
    gitignore: bool = False,
    **_: object,
) -> Message:
    """A directory is `.` and what it holds; anything else has its own name.

    The system's mounts below are left empty, and in a template or with `is_exact` so are all others.
    With `is_exact`, it has devices, sockets and all attributes too, and leaves holes out.
    """
    top = Path(path)
    real = top.resolve(strict=True)
    # A template has nothing of the sandbox that it was saved from.
    rewritten = trust.original_files() | variables.original_files() if as_template else {}
    exclusions = Exclusions(real, exclude, gitignore) if exclude or gitignore else None
    host.reply(OK)
    packer = _Packer(host, is_exact, keeps_fractions=not as_template)
    enters_mounts = not (as_template or is_exact)
    for found, name in walk(real, enters_mounts, exclusions) if real.is_dir() else [(real, top.name)]:
        if found not in rewritten or rewritten[found] is not None:
            with suppress(FileNotFoundError):
                packer.add(found, name, rewritten.get(found))
    host.send(bytes(2 * tarfile.BLOCKSIZE))
    return OK


def walk(
    top: Path, enters_mounts: bool = False, exclusions: Exclusions | None = None
) -> Iterator[tuple[Path, str]]:
    """Yields each path and its name in an archive. Skips the temporary files of unfinished writes."""
    points = (mounts.system_points() if enters_mounts else mounts.points()) - {top}

    def children(directory: Path, prefix: str) -> Iterator[tuple[Path, str, bool]]:
        with suppress(FileNotFoundError):
            if directory not in points and stat.S_ISDIR(directory.lstat().st_mode):
                # Only names are held: a Path for each of 250,000 children would take 285 MiB.
                names, directories = [], set()
                with os.scandir(directory) as entries:
                    for entry in entries:
                        names.append(entry.name)
                        if entry.is_dir(follow_symlinks=False):  # The listing says so, with no system call.
                            directories.add(entry.name)
                names.sort()
                for name in names:
                    is_excluded = exclusions and exclusions.excludes(prefix + name, name in directories)
                    if not (is_excluded or TEMPORARY_NAME.fullmatch(name)):
                        yield shorten(directory / name), prefix + name, name in directories

    yield top, "."
    stack = [children(top, "")]
    while stack:
        if child := next(stack[-1], None):
            path, name, is_directory = child
            yield path, name
            if is_directory:
                stack.append(children(path, f"{name}/"))
        else:
            stack.pop()


def shorten(path: Path) -> Path:
    """Returns an equivalent path that is short enough for the kernel. Its directories must exist."""
    while len(text := bytes(path)) > _LONGEST_PATH_BYTES:
        if (end := text.rfind(b"/", 0, _LONGEST_PATH_BYTES)) < _LONGEST_PATH_BYTES // 2:
            break  # A name is too long, which the kernel will say.
        path = Path(f"/proc/self/fd/{_open_directory(text[:end])}{os.fsdecode(text[end:])}")
    return path


@cache
def _open_directory(directory: bytes) -> int:
    return os.open(directory, os.O_PATH | os.O_DIRECTORY)


class _Packer:
    def __init__(self, host: HostConnection, is_exact: bool, keeps_fractions: bool) -> None:
        self._host = host
        self._is_exact = is_exact
        self._keeps_fractions = keeps_fractions
        self._types = _TYPES | _EXACT_TYPES if is_exact else _TYPES
        self._has_records = attributes.has_records()
        self._first_names: dict[tuple[int, int], str] = {}

    def add(self, path: Path, name: str, content: bytes | None) -> None:
        if stat.S_IFMT((status := path.lstat()).st_mode) not in self._types:
            return
        member, identity = self._member(path, name, status), (status.st_dev, status.st_ino)
        may_be_linked = status.st_nlink > 1 and (member.isreg() or (self._is_exact and not member.isdir()))
        if may_be_linked and identity in self._first_names:
            member.type, member.linkname = tarfile.LNKTYPE, self._first_names[identity]
        if not member.isreg():
            self._host.send(member.tobuf(tarfile.PAX_FORMAT))
        elif content is not None:
            member.size = len(content)
            self._host.send(member.tobuf(tarfile.PAX_FORMAT) + content)
        else:
            self._send_file(path, member)
        self._host.send(bytes(-member.size % tarfile.BLOCKSIZE))
        if may_be_linked:
            self._first_names.setdefault(identity, name)

    def _member(self, path: Path, name: str, status: os.stat_result) -> tarfile.TarInfo:
        member = tarfile.TarInfo(name)
        member.type, member.mode = self._types[stat.S_IFMT(status.st_mode)], stat.S_IMODE(status.st_mode)
        member.uid, member.gid, member.mtime = status.st_uid, status.st_gid, int(status.st_mtime)
        member.devmajor, member.devminor = os.major(status.st_rdev), os.minor(status.st_rdev)
        if member.issym():
            member.linkname = os.readlink(path)  # noqa: PTH115 - A Path would tidy the text.
        headers = {
            ATTRIBUTE + _escape_key(key): os.fsdecode(value)
            for key, value in attributes.read(path, may_have_record=self._has_records).items()
            if self._is_exact or key.startswith(PORTABLE_ATTRIBUTES)
        }
        if self._keeps_fractions and status.st_mtime_ns % 10**9:  # It costs each file two more blocks.
            headers["mtime"] = f"{Decimal(status.st_mtime_ns).scaleb(-9):f}"
        member.pax_headers = headers | ({SOCKET: "1"} if stat.S_ISSOCK(status.st_mode) else {})
        return member

    def _send_file(self, path: Path, member: tarfile.TarInfo) -> None:
        with path.open("rb", 0) as file:
            status = os.fstat(file.fileno())
            spans = [(0, status.st_size)]
            if self._is_exact and status.st_size > 2 * _PAGE_BYTES:
                with self._host.heartbeats() if status.st_size > MAX_DATA_BYTES else nullcontext():
                    spans = _data_spans(file.fileno(), status.st_size)
            if spans != [(0, status.st_size)]:  # GNU tar's sparse format 0.1.
                spans.append((status.st_size, 0))
                member.pax_headers = {
                    **member.pax_headers,
                    "GNU.sparse.realsize": str(status.st_size),
                    "GNU.sparse.numblocks": str(len(spans)),
                    "GNU.sparse.map": ",".join(f"{offset},{size}" for offset, size in spans),
                }
            member.size = sum(size for _, size in spans)
            self._host.send(member.tobuf(tarfile.PAX_FORMAT))
            try:
                for offset, size in spans:
                    self._host.send_file(file.fileno(), offset, size)
            except EOFError:
                raise CallError("conflict", f"{member.name[-300:]} shrank while it was being read") from None


def _escape_key(key: str) -> str:
    return re.sub("[%=\udc80-\udcff]", lambda match: quote(os.fsencode(match[0])), key)


def _data_spans(fd: int, size: int) -> list[tuple[int, int]]:
    """Finds the spans that are not holes. It reads them too, since gVisor reports no file's holes."""
    spans: list[tuple[int, int]] = []
    offset, zeros = 0, bytes(MAX_DATA_BYTES)
    while offset < size:
        try:
            offset = os.lseek(fd, offset, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        if not (block := os.pread(fd, min(MAX_DATA_BYTES, max(size - offset, 0)), offset)):
            break
        for at in () if zeros.startswith(block) else range(0, len(block), _PAGE_BYTES):
            if not zeros.startswith(page := block[at : at + _PAGE_BYTES]):
                joins = spans and (sum(spans[-1]) == offset + at or len(spans) == _MAX_SPANS)
                start = spans.pop()[0] if joins else offset + at
                spans.append((start, offset + at + len(page) - start))
        offset += len(block)
    return spans
