"""Errands that move whole trees, as tar."""

import errno
import gzip
import io
import os
import stat
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

from space.guest import mounts, trust
from space.guest.accounts import find_account
from space.guest.link import Link
from space.guest.protocol import MAX_DATA_BYTES, OK, Message, Refusal
from space.guest.staging import Staging
from space.guest.writing import naming, os_error

_ATTRIBUTE = "SCHILY.xattr."
_KEPT_ATTRIBUTES = ("user.", "security.capability")
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}
_BLOCK_BYTES = 64 * 1024
_ZEROS = bytes(_BLOCK_BYTES)


def pack(request: Message, link: Link) -> Message:
    """A directory is `.` and what it holds; anything else has its own name. Mounts below are left empty."""
    top = Path(request["path"])
    real = top.resolve(strict=True)
    # A template has nothing of the sandbox that it was saved from.
    rewritten = trust.as_before_joining() if request["as_template"] else {}
    link.tell_host(OK)
    first_names: dict[tuple[int, int], str] = {}
    for path, name in _walk(real) if real.is_dir() else [(real, top.name)]:
        if path in rewritten and rewritten[path] is None:
            continue
        with suppress(FileNotFoundError):
            _pack_one(link, path, name, first_names, rewritten.get(path), not request["as_template"])
    link.send(bytes(2 * tarfile.BLOCKSIZE))
    return OK


def unpack(request: Message, link: Link) -> Message:
    """`name` is a new name for the only member. Files belong to `owner`, if there is one.

    With `restamps`, directories that exist also get the archive's owners and modes. `parents_mode` is for
    those that are made to hold it.
    """
    staging = Staging()
    try:
        _unpack(request, link, staging)
    except BaseException:
        staging.undo()
        raise
    return OK


def _unpack(request: Message, link: Link, staging: Staging) -> None:
    top = Path(request["path"])
    new = [path for path in (top, *top.parents) if not path.is_dir()]
    staging.make_directory(top)
    keeps_owners = request["keeps_owners"]
    account = find_account(request["owner"]) if request["owner"] else None
    link.tell_host(OK)
    directories: list[tuple[Path, tarfile.TarInfo]] = []

    def finish(path: Path, member: tarfile.TarInfo) -> None:
        if account or keeps_owners:
            os.lchown(path, *((account.uid, account.gid) if account else (member.uid, member.gid)))
        if not member.issym():
            path.chmod(stat.S_IMODE(member.mode))
        for key, value in member.pax_headers.items():
            if key.startswith(tuple(_ATTRIBUTE + kept for kept in _KEPT_ATTRIBUTES)):
                with suppress(OSError):
                    os.setxattr(path, key.removeprefix(_ATTRIBUTE), os.fsencode(value), follow_symlinks=False)
        at_ns = int(Decimal(member.pax_headers.get("mtime", member.mtime)) * 10**9)
        os.utime(path, ns=(at_ns, at_ns), follow_symlinks=False)

    for path in new:
        if account:
            os.chown(path, account.uid, account.gid)
        if request["parents_mode"]:
            path.chmod(request["parents_mode"])
    stream = io.BufferedReader(link, MAX_DATA_BYTES)
    try:
        source: Any = _Forward(gzip.GzipFile(fileobj=stream) if stream.peek(1)[:1] == b"\x1f" else stream)
        with tarfile.open(fileobj=source, mode="r:") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                path = _inside(top, request["name"] or member.name)
                with naming(path):
                    if member.isdir():
                        is_new = staging.make_directory(path, displaces=True) or path in new
                        if is_new or (request["restamps"] and not path.is_symlink()):
                            directories.append((path, member))
                    else:
                        _stage(archive, member, path, top, staging, finish)
        if source.last_read != bytes(tarfile.BLOCKSIZE):  # tarfile takes a bad header for the end.
            raise EOFError("it is cut short, or damaged")
        while stream.read(MAX_DATA_BYTES):
            pass
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ArithmeticError, ValueError) as error:
        raise Refusal("invalid_request", f"the archive is not a whole tar, plain or gzip: {error}") from None
    with link.busy():
        staging.commit()
        for path, member in reversed(directories):
            finish(path, member)


def write_sparsely(content: IO[bytes], file: IO[bytes]) -> None:
    while block := content.read(_BLOCK_BYTES):
        if block == _ZEROS:
            file.seek(len(block), os.SEEK_CUR)
        else:
            file.write(block)
    file.truncate()


def _walk(top: Path) -> Iterator[tuple[Path, str]]:
    points, waiting = mounts.points() - {top}, [(top, ".")]
    while waiting:
        path, name = waiting.pop()
        yield path, name
        with suppress(FileNotFoundError):
            if path not in points and stat.S_ISDIR(path.lstat().st_mode):
                prefix = "" if name == "." else f"{name}/"
                waiting += [(child, prefix + child.name) for child in sorted(path.iterdir(), reverse=True)]


def _pack_one(
    link: Link,
    path: Path,
    name: str,
    first_names: dict[tuple[int, int], str],
    content: bytes | None,
    keeps_fractions: bool,
) -> None:
    status, member = path.lstat(), tarfile.TarInfo(name)
    if not (kind := _TYPES.get(stat.S_IFMT(status.st_mode))):
        return
    member.type, member.mode, member.mtime = kind, stat.S_IMODE(status.st_mode), int(status.st_mtime)
    member.uid, member.gid = status.st_uid, status.st_gid
    with suppress(OSError):
        member.pax_headers = {
            _ATTRIBUTE + key: os.fsdecode(os.getxattr(path, key, follow_symlinks=False))
            for key in os.listxattr(path, follow_symlinks=False)
            if key.startswith(_KEPT_ATTRIBUTES)
        }
    if keeps_fractions and status.st_mtime_ns % 10**9:  # It costs each file two more blocks.
        member.pax_headers = {**member.pax_headers, "mtime": f"{Decimal(status.st_mtime_ns).scaleb(-9):f}"}
    identity = (status.st_dev, status.st_ino)
    if member.issym():
        member.linkname = os.readlink(path)  # noqa: PTH115 - A Path would tidy the text.
    elif member.isreg() and status.st_nlink > 1 and identity in first_names:
        member.type, member.linkname = tarfile.LNKTYPE, first_names[identity]
    if not member.isreg():
        link.send(member.tobuf(tarfile.PAX_FORMAT))
        return
    with path.open("rb", 0) as file:
        if status.st_nlink > 1:
            first_names[identity] = name
        member.size = os.fstat(file.fileno()).st_size if content is None else len(content)
        link.send(member.tobuf(tarfile.PAX_FORMAT) + (content or b""))
        try:
            link.send_file(file.fileno(), 0, member.size if content is None else 0)
        except EOFError:
            raise Refusal("conflict", f"{path} shrank while it was being read") from None
    link.send(bytes(-member.size % tarfile.BLOCKSIZE))


def _inside(top: Path, name: str) -> Path:
    if ".." in name.split("/"):
        raise Refusal("invalid_request", f"the archive's member {name[:200]} leaves its directory")
    return top / name.lstrip("/")


def _stage(
    archive: tarfile.TarFile,
    member: tarfile.TarInfo,
    path: Path,
    top: Path,
    staging: Staging,
    finish: Callable[[Path, tarfile.TarInfo], None],
) -> None:
    """Any member but a directory."""
    staging.make_directory(path.parent)
    old = path.lstat() if os.path.lexists(path) else None
    if old and stat.S_ISDIR(old.st_mode):
        raise os_error(errno.EISDIR, path)
    if not (member.isreg() or member.issym() or member.islnk() or member.isfifo()):
        return
    linked = staging.find(_inside(top, member.linkname)) if member.islnk() else None
    temporary = staging.add(path, bool(old))
    if linked == temporary:
        return
    temporary.unlink(missing_ok=True)
    if linked:
        if not (old and os.path.samestat(old, linked.lstat())):  # A rename would then do nothing.
            os.link(linked, temporary, follow_symlinks=False)
    elif member.isreg() and (content := archive.extractfile(member)):
        with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            write_sparsely(content, file)
            finish(temporary, member)
            if old:  # gVisor's `sync` can miss a file that has been closed, and this one has more to lose.
                os.fsync(file.fileno())
    else:
        os.symlink(member.linkname, temporary) if member.issym() else os.mkfifo(temporary)  # noqa: PTH211
        finish(temporary, member)


class _Forward:
    """A stream that seeks by reading. tarfile's own copies its whole buffer for every header."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream
        self._position = 0
        self.last_read = b""

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        while self._position < position and self.read(min(position - self._position, MAX_DATA_BYTES)):
            pass

    def read(self, size: int) -> bytes:
        if size > 16 * MAX_DATA_BYTES:
            raise ValueError("a header is too large")
        self.last_read = self._stream.read(size)
        self._position += len(self.last_read)
        return self.last_read
