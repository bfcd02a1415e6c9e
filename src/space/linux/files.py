"""Atomic and durable file operations."""

import fcntl
import hashlib
import os
import shutil
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from space.installation import is_rootless
from space.linux.libc import syncfs
from space.model.errors import HostError

T = TypeVar("T")

_FICLONE, _FICLONERANGE = 0x40049409, 0x4020940D
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def write_atomically(path: Path, data: bytes, *, mode: int = 0o644, durable: bool = True) -> None:
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    temporary.replace(path)
    if durable:
        sync(path.parent)


def write_record(path: Path, record: object, *, durable: bool = True) -> None:
    write_atomically(path, _adapter(type(record)).dump_json(record), durable=durable)


def read_record(path: Path, kind: type[T]) -> T:
    try:
        record: T = _adapter(kind).validate_json(path.read_bytes())
    except ValidationError as invalid:
        if any(
            error["loc"] == ("version",) and error["type"] == "literal_error" for error in invalid.errors()
        ):
            raise HostError(f"{path} was written by a later release", hint="Upgrade Space.") from None
        raise DamagedRecord(f"{path} is damaged: {invalid.errors()[0]['msg']}") from None
    return record


class DamagedRecord(HostError):
    pass


@contextmanager
def building(target: Path, *, sync_with: Callable[[Path], None] | None = None) -> Iterator[Path]:
    """Yields a path to build a file or tree at. On success it is synced and renamed to `target`."""
    partial = target.with_name(f".{target.name}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    remove(partial)
    try:
        yield partial
        (sync_with or sync_tree)(partial)
        partial.rename(target)
        sync(target.parent)
    finally:
        remove(partial)


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def sync_tree(path: Path) -> None:
    if path.is_dir():
        syncfs(path)  # One call, where an fsync for each of thousands of files would take minutes.
    else:
        sync(path)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def clone(source: Path, target: Path) -> None:
    """Makes a reflink: a copy that shares its blocks with the source until either is written."""
    with source.open("rb") as original, target.open("xb") as copy:
        fcntl.ioctl(copy, _FICLONE, original.fileno())


def clone_into(source_fd: int, target: Path, offset: int) -> None:
    """Replaces a part of `target` with a reflink of the whole source, holes included."""
    with target.open("r+b", 0) as file:
        fcntl.ioctl(file, _FICLONERANGE, struct.pack("qQQQ", source_fd, 0, 0, offset))


def move_or_clone(source: Path, target: Path) -> None:
    """Takes a file from a process that cannot open it for writing, but may have kept a descriptor.

    A move keeps the file's page cache. A clone waits until that is on disk, and must then be read from there.
    """
    with source.open("rb", 0) as file:
        try:
            # Refused while anyone has a writable descriptor or mapping. It ends when the file is closed.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:
            # A rootless server's store may have no reflinks.
            (shutil.copyfile if is_rootless() else clone)(source, target)
        else:
            source.rename(target)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Hard-links a file that never changes, or copies it if that fails."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Holds an exclusive lock on a file. Without `wait`, raises BlockingIOError if another holds it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600)) as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
