"""Writes a tar stream from a guest that may be hostile to the user's machine.

Unpacking stays within the destination because, for every member, the filesystem is asked afresh whether
each directory above it is a real one, and nothing that exists is ever opened: it is renamed over. No
decision rests on two names being different, so it holds where case is ignored too. It does assume that no
other process rearranges the destination meanwhile, as Windows has no calls relative to a directory.
"""

import errno
import os
import re
import secrets
import stat
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import dropwhile
from pathlib import Path
from typing import BinaryIO, Self

from space.client.archives import BLOCK, END_MARKER, Choice, Filter, is_real_directory
from space.client.paths import local_mode
from space.model.errors import GuestError, HostError, InvalidRequest
from space.model.limits import MAX_PATH_BYTES, MIB
from space.model.text import printable

MAX_HEADER_BYTES = MIB  # Of one extended header, which may carry attributes besides two paths.
MAX_DEPTH = 256
MAX_ENTRIES = 1_000_000
MAX_NAMES_BYTES = 256 * MIB  # Names are remembered until the end.
MAX_TRAILER_BYTES = MIB

_MAX_MTIME_S = 2**33
_ON_WINDOWS = os.name == "nt"
# Separators, drives and streams; endings that Windows drops; devices.
INVALID_ON_WINDOWS = re.compile(
    r'[\x00-\x1f\\:<>"|?*]|[. ]\Z|\A(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\.|\Z)', re.I
)
_LONG_NAMES = {tarfile.GNUTYPE_LONGNAME: b"path", tarfile.GNUTYPE_LONGLINK: b"linkpath"}
_RECORD = re.compile(rb"([0-9]{1,8}) ([^=\n]+)=")


class Unpacker:
    """Writes an archive into `destination` as it arrives. `max_bytes` bounds the sum of its files' sizes.

    After a failure, the members that were complete stay and no temporary file does. A member that `keep`
    skips is a failure, since the guest was asked to leave it out. Without `outside_links`, symbolic links
    that could lead out of the destination are left out.
    """

    def __init__(
        self,
        destination: Path,
        *,
        max_bytes: int | None = None,
        keep: Filter | None = None,
        outside_links: bool = True,
    ) -> None:
        self._keep = keep
        self._outside_links = outside_links
        self._destination = destination
        self._tree = _Tree(Path(os.path.realpath(destination)))
        self._max_bytes = max_bytes
        self._total_bytes = 0
        self._buffer = bytearray()
        self._extension: tarfile.TarInfo | None = None  # An extended header whose body comes next.
        self._overrides: dict[bytes, bytes] = {}
        self._content_left = 0
        self._padding_left = 0
        self._trailer_bytes = 0
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def feed(self, data: bytes) -> None:
        with self._writing():
            self._buffer += data
            while self._buffer and self._advance():
                pass

    def finish(self) -> None:
        with self._writing():
            if self._trailer_bytes < len(END_MARKER):
                raise GuestError("the archive was cut short")
            self._tree.finish()
        self._close()

    def _close(self) -> None:
        self._is_closed = True
        self._tree.discard()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if self._is_closed:
            raise GuestError("the archive has already ended or failed")
        try:
            yield
        except BaseException as error:
            self._close()
            if not isinstance(error, OSError):
                raise
            shown = printable(str(error.filename2 or error.filename or self._destination))
            kind = GuestError if error.errno in (errno.ENAMETOOLONG, errno.EILSEQ) else HostError
            raise kind(f"cannot write {shown}: {error.strerror}") from None

    def _advance(self) -> bool:
        """Processes the next part of the buffer. Returns False if that needs more bytes."""
        if self._content_left:
            data = self._take(self._content_left)
            self._content_left -= len(data)
            self._tree.write(data, is_last=not self._content_left)
        elif self._padding_left:
            self._padding_left -= len(self._take(self._padding_left))
        elif self._trailer_bytes:
            self._read_trailer(self._take(len(self._buffer)))
        elif len(self._buffer) < (self._extension.size if self._extension else BLOCK):
            return False
        elif self._extension:
            self._extend(self._extension.type, self._take(self._extension.size))
            self._padding_left, self._extension = -self._extension.size % BLOCK, None
        elif any(block := self._take(BLOCK)):
            self._start(block)
        else:
            self._read_trailer(block)
        return True

    def _take(self, size: int) -> bytes:
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def _read_trailer(self, data: bytes) -> None:
        self._trailer_bytes += len(data)
        if self._trailer_bytes > MAX_TRAILER_BYTES or data.strip(b"\0"):
            raise GuestError("the archive goes on after its end")

    def _extend(self, kind: bytes, body: bytes) -> None:
        if kind in _LONG_NAMES:
            self._overrides[_LONG_NAMES[kind]] = body.rstrip(b"\0")
            return
        for key, value in _records(body):
            if key.startswith(b"GNU.sparse."):
                raise GuestError("the archive holds a sparse member")
            if kind == tarfile.XHDTYPE and key in (b"path", b"linkpath", b"size", b"mtime"):
                self._overrides[key] = value

    def _start(self, block: bytes) -> None:
        try:
            member = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
        except tarfile.HeaderError:
            raise GuestError("the archive has a damaged header") from None
        if member.type in (tarfile.XHDTYPE, tarfile.XGLTYPE, *_LONG_NAMES):
            if not 0 <= member.size <= MAX_HEADER_BYTES:
                raise GuestError(f"the archive has a header of more than {MAX_HEADER_BYTES} bytes")
            self._tree.count_header()
            self._extension = member
            return
        _override(member, self._overrides)
        self._overrides = {}
        if member.type == tarfile.GNUTYPE_SPARSE:
            raise GuestError("the archive holds a sparse member")
        if member.isreg():
            self._total_bytes += member.size
            if self._max_bytes is not None and self._total_bytes > self._max_bytes:
                raise too_large(self._max_bytes)
            self._content_left, self._padding_left = member.size, -member.size % BLOCK
        self._require_wanted(member)
        if member.issym() and not self._outside_links and not _stays_inside(member):
            self._tree.count(member.name)
        else:
            self._tree.add(member)

    def _require_wanted(self, member: tarfile.TarInfo) -> None:
        if not (self._keep and _relative(member.name)):
            return
        parts = [part for part in member.name.split("/") if part not in ("", ".")]
        for count in range(1, len(parts) + 1):
            if self._keep("/".join(parts[:count]), count < len(parts) or member.isdir()) is Choice.SKIP:
                raise GuestError(f"the archive holds {printable(member.name)}, which was excluded")


def too_large(max_bytes: int) -> GuestError:
    return GuestError(
        f"the download has more than {max_bytes} bytes; "
        "if that is expected, raise max_bytes, or --max-size of `space cp`"
    )


def _records(body: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Parses PAX records. Each is "LENGTH KEY=VALUE" and a newline, where the length counts it all."""
    at = 0
    while at < len(body):
        found = _RECORD.match(body, at)
        at += int(found[1]) if found else 0
        if not found or at <= found.end() or body[at - 1 : at] != b"\n":
            raise GuestError("the archive has a damaged extended header")
        yield found[2], body[found.end() : at - 1]


def _override(member: tarfile.TarInfo, overrides: dict[bytes, bytes]) -> None:
    values = {key: value.decode("utf-8", "surrogateescape") for key, value in overrides.items()}
    member.name = values.get(b"path", member.name)
    member.linkname = values.get(b"linkpath", member.linkname)
    try:
        member.size = int(values.get(b"size", member.size))
        mtime = float(values.get(b"mtime", member.mtime))
    except ValueError:
        raise GuestError("the archive has a damaged extended header") from None
    if member.size < 0:
        raise GuestError("the archive has a member of negative size")
    # In this order, NaN is clamped too.
    member.mtime = max(-_MAX_MTIME_S, min(_MAX_MTIME_S, mtime))


def _local(name: str) -> str:
    raw = name.encode("utf-8", "surrogateescape")
    if not raw or b"\0" in raw:
        raise GuestError("the archive has a name that is empty or holds a NUL")
    if len(raw) > MAX_PATH_BYTES:
        raise GuestError(f"the archive has a name of more than {MAX_PATH_BYTES} bytes")
    try:
        return os.fsdecode(raw)
    except UnicodeDecodeError:
        raise GuestError(f"{printable(name)} cannot be a name on this system") from None


def _relative(name: str) -> str:
    """Returns a name that stays within the destination. The destination's own name is empty."""
    parts = [part for part in _local(name).split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts:
        raise GuestError(f"{printable(name)} is outside the destination")
    if len(parts) > MAX_DEPTH:
        raise GuestError(f"the archive is more than {MAX_DEPTH} directories deep")
    if _ON_WINDOWS and any(map(INVALID_ON_WINDOWS.search, parts)):
        raise GuestError(f"{printable(name)} cannot be a name on Windows")
    return "/".join(parts)


def _stays_inside(link: tarfile.TarInfo) -> bool:
    """Whether a link goes up through its own real parents and then only down, where all links do the same.

    A later `..` could follow another link, and so lead anywhere.
    """
    target = _local(link.linkname)
    parts = [part for part in target.split("/") if part not in ("", ".")]
    down = list(dropwhile("..".__eq__, parts))
    if target.startswith("/") or ".." in down or (_ON_WINDOWS and any(map(INVALID_ON_WINDOWS.search, down))):
        return False
    return len(parts) - len(down) <= _relative(link.name).count("/")


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.lstat()
    except FileNotFoundError:
        return None


class _Tree:
    """Everything that is done to the destination."""

    def __init__(self, top: Path) -> None:
        self._top = top
        self._made_top: bool | None = None
        self._headers = self._entries = self._names_bytes = 0
        self._files: set[str] = set()
        self._installed_names: set[str] = set()
        self._installed_inodes: set[tuple[int, int]] = set()
        self._directories: dict[str, tuple[int, float]] = {}
        self._temporary: Path | None = None
        self._open: tuple[BinaryIO, Path, tarfile.TarInfo] | None = None

    def add(self, member: tarfile.TarInfo) -> None:
        name = _relative(member.name)
        self.count(name)
        self._make_top()
        if member.isdir():
            self._directory(name, member)
        elif not name:
            raise GuestError("the archive would replace the destination with what is not a directory")
        elif member.isreg():
            self._file(name, member)
        elif member.issym():
            self._symlink(name, member)
        elif member.islnk():
            self._hard_link(name, member)
        elif not member.isdev():
            raise GuestError(f"{printable(name)} is of an unknown type")

    def count_header(self) -> None:
        self._headers += 1
        if self._headers > 2 * MAX_ENTRIES:
            raise GuestError(f"the archive has more than {2 * MAX_ENTRIES} extended headers")

    def write(self, data: bytes, is_last: bool) -> None:
        assert self._open
        assert self._temporary
        file, path, member = self._open
        file.write(data)
        if is_last:
            file.close()
            os.utime(self._temporary, (member.mtime, member.mtime))
            self._temporary.chmod(local_mode(member.mode & 0o777))
            self._install(path, member)

    def finish(self) -> None:
        self._make_top()
        # Deepest first, since a mode may shut us out of what is below.
        for name in sorted(self._directories, key=lambda name: (name.count("/"), name), reverse=True):
            path = self._place(name)
            if (status := _status(path)) and is_real_directory(status):
                mode, mtime = self._directories[name]
                os.utime(path, (mtime, mtime))
                path.chmod(mode)

    def discard(self) -> None:
        if self._open:
            with suppress(OSError):
                self._open[0].close()
        if self._temporary:
            with suppress(OSError):
                self._temporary.unlink()
        self._open = self._temporary = None

    def count(self, name: str) -> None:
        self._entries += 1
        self._names_bytes += len(os.fsencode(name))
        if self._entries > MAX_ENTRIES:
            raise GuestError(f"the archive has more than {MAX_ENTRIES} entries")
        if self._names_bytes > MAX_NAMES_BYTES:
            raise GuestError(f"the archive's names have more than {MAX_NAMES_BYTES} bytes in all")

    def _make_top(self) -> None:
        if self._made_top is None:
            self._made_top = not self._top.exists()
            if not self._made_top and not self._top.is_dir():
                raise InvalidRequest(f"{printable(str(self._top))} is not a directory")
            self._top.mkdir(parents=True, exist_ok=True)

    def _place(self, name: str) -> Path:
        """Returns the path for a name, after ensuring that all its parents are real directories."""
        *parents, last = name.split("/")
        path = self._top
        for parent in parents:
            path /= parent
            if not (status := _status(path)):
                self.count(parent)
                path.mkdir()
            elif not is_real_directory(status):
                raise GuestError(f"{printable(name)} would be written through a link or a file")
        return path / last

    def _directory(self, name: str, member: tarfile.TarInfo) -> None:
        if name:
            path = self._place(name)
            status = _status(path)
            if not status or not is_real_directory(status):
                self._require_distinct(name, status)
                path.unlink(missing_ok=True)
                # Private until it has its mode. On Windows that takes an access list, which would stay.
                path.mkdir(0o777 if _ON_WINDOWS else 0o700)
            elif status.st_mode & 0o700 != 0o700:
                path.chmod(stat.S_IMODE(status.st_mode) | 0o700)  # Left read-only by an earlier copy.
        if name or self._made_top:
            self._directories[name] = (local_mode(member.mode & 0o777), member.mtime)

    def _file(self, name: str, member: tarfile.TarInfo) -> None:
        path = self._place(name)
        # Private until it has its mode. The file is closed by `write` or `discard`.
        file = open(self._temporary_beside(path), "xb", opener=lambda at, flags: os.open(at, flags, 0o600))  # noqa: SIM115
        self._open = (file, path, member)
        self._files.add(name)
        self.write(b"", is_last=not member.size)

    def _symlink(self, name: str, member: tarfile.TarInfo) -> None:
        target = _local(member.linkname)
        if _ON_WINDOWS and re.match(r"[\\/][\\/?]", target):
            # Merely making the link has Windows log in to that host.
            raise GuestError(f"{printable(name)} is a link to another machine or a device")
        path = self._place(name)
        temporary = self._temporary_beside(path)
        temporary.symlink_to(target.replace("/", os.sep))
        if os.utime in os.supports_follow_symlinks:
            os.utime(temporary, (member.mtime, member.mtime), follow_symlinks=False)
        self._install(path, member)

    def _hard_link(self, name: str, member: tarfile.TarInfo) -> None:
        original = _relative(member.linkname)
        # Whatever has that name now is this archive's work, but it may no longer be a file.
        if original not in self._files or not stat.S_ISREG(self._place(original).lstat().st_mode):
            raise GuestError(f"{printable(name)} is a hard link to what is not a file of this archive")
        path = self._place(name)
        self._temporary_beside(path).hardlink_to(self._top / original)
        self._install(path, member)
        self._files.add(name)

    def _temporary_beside(self, path: Path) -> Path:
        self._temporary = path.with_name(f".space-{secrets.token_hex(12)}")
        return self._temporary

    def _require_distinct(self, name: str, status: os.stat_result | None) -> None:
        """`status` is that of what the name would replace. Where case is ignored, `A` would replace `a`."""
        is_ours = status and status.st_ino and (status.st_dev, status.st_ino) in self._installed_inodes
        if is_ours and name not in self._installed_names:
            raise HostError(
                f"{printable(name)} would replace another file of this download, "
                "since this filesystem takes their names for the same; exclude one of them"
            )

    def _install(self, path: Path, member: tarfile.TarInfo) -> None:
        assert self._temporary
        self._require_distinct(name := _relative(member.name), status := _status(path))
        if status and is_real_directory(status):
            if any(path.iterdir()):
                raise GuestError(f"the archive would replace {printable(str(path))}, which is not empty")
            path.rmdir()
        made = self._temporary.lstat()
        self._temporary.replace(path)
        self._installed_names.add(name)
        self._installed_inodes.add((made.st_dev, made.st_ino))
        self.discard()  # Renaming does nothing if both names are links to one file.
