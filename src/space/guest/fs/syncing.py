"""The guest's calls for a synced directory. They run as root, so that what `sudo` made is synced too.

A record on the guest's disk counts the finished syncs. A rollback takes that count back together with the
files, and so the client can tell a file that was rolled back from one that was changed or deleted.
The count rises only while the guest remembers the sync's scan, which a rollback or a boot makes it forget.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from space.guest.fs import mounts
from space.guest.fs.host_connection import HostConnection
from space.guest.fs.registry import handles
from space.guest.fs.writing import Owner, sync_path
from space.guest.protocol import HEARTBEAT_S, OK, CallError, FileOp, Message
from space.guest.sync import copies, directory, states
from space.guest.sync.copies import Copy

_RECORDS = Path("/var/lib/space-sync")
_IN_MEMORY = Path("/dev/.space-sync")


@handles(FileOp.SYNC_SCAN)
def scan(
    host: HostConnection,
    path: str,
    scan_id: str,
    new_owner: Owner,
    begins: bool,
    is_thorough: bool,
    **_: object,
) -> Message:
    """Sends a line with the count of syncs, and then a line with each path and its state."""
    _IN_MEMORY.mkdir(0o700, exist_ok=True)
    _write(path, "scan", {"id": scan_id})
    with ThreadPoolExecutor(1) as thread:
        scanning = thread.submit(_scan, path, new_owner, begins, is_thorough)
        if wait([scanning], HEARTBEAT_S).done:
            scanning.result()  # Only an error from before the reply reaches the client in words.
        host.reply(OK)
        while not wait([scanning], HEARTBEAT_S).done:
            host.send(b"\n")  # Unlike a heartbeat, an empty line gets as far as the client.
            host.reply()
    count, found = scanning.result()
    host.send(copies.line(count))
    for entry in found.items():
        host.send(copies.line(entry))
    return OK


@handles(FileOp.SYNC_SEND)
def send(host: HostConnection, path: str, wanted: list[list[str]], **_: object) -> Message:
    with _opened(path) as top:
        host.reply(OK)
        for part in copies.Sender(top, [Copy(*each) for each in wanted]):
            host.send(part)
    return OK


@handles(FileOp.SYNC_RECEIVE)
def receive(host: HostConnection, path: str, new_owner: Owner, **_: object) -> Message:
    """The data is a line that lists the copies, and then their stream."""
    os.umask(0)
    parts, head = host.parts(), b""
    with _opened(path) as top:
        while b"\n" not in head and len(head) < copies.MAX_LIST_BYTES and (part := next(parts, None)):
            head += part
        listed, _newline, rest = head.partition(b"\n")
        try:
            with closing(copies.Receiver(top, _parse_copies(listed), new_owner)) as receiver:
                receiver.feed(rest)
                for part in parts:
                    receiver.feed(part)
                receiver.finish()
        except copies.DamagedStream as error:
            raise CallError("invalid_request", f"the stream of copies is damaged: {error}") from None
    return {"type": "copied", "failed": list(receiver.failed.items())}


@handles(FileOp.SYNC_COMMIT)
def commit(host: HostConnection, path: str, scan_id: str, count: int, **_: object) -> Message:
    """The files become durable first, or one that a crash lost would seem to have been deleted."""
    if _read(path, "scan").get("id") != scan_id:
        raise CallError("conflict", "the sandbox was rolled back or restarted during the sync; sync again")
    with host.heartbeats():
        os.sync()
        _write(path, "count", {"began_ns": 0} | _read(path, "count") | {"count": count})
        sync_path(_file(path, "count"))
    return OK


def _scan(path: str, owner: Owner, begins: bool, is_thorough: bool) -> tuple[int, states.States]:
    below: set[str] = set() if begins else _mounts_below(path)
    if begins or not Path(path).exists() or not _read(path, "count"):
        _begin(path, owner, hides=begins)
    record, known = _read(path, "count"), _read(path, "digests")
    try:
        with _opened(path) as top:
            found, digests = states.scan(top, known, record["began_ns"] if is_thorough else None, below)
    except states.TooManyEntries as error:
        raise CallError("invalid_request", str(error)) from None
    if _mounts_below(path) != below:
        raise CallError("conflict", f"the mounts in {path} changed during the sync; sync again")
    if digests != known:
        with suppress(OSError):  # The work must come back from a full disk too.
            _write(path, "digests", digests)
    return record["count"], found


def _mounts_below(path: str) -> set[str]:
    """Returns relative paths. The files that a mount hides must not seem to have been deleted."""
    real, points = Path(path).resolve(), mounts.points() - {Path("/")}
    if any(map(real.is_relative_to, points)):
        raise CallError("failed_precondition", f"cannot sync {path} while a mount in the sandbox covers it")
    return {str(point.relative_to(real)) for point in points if point.is_relative_to(real)}


def _begin(path: str, owner: Owner, *, hides: bool) -> None:
    """As a mount would, it hides what the template has there. That is not for the user's directory."""
    top = Path(path)
    _RECORDS.mkdir(0o700, parents=True, exist_ok=True)
    if hides:
        _require_plain(top)
    if hides and top.is_dir() and (held := list(top.iterdir())):
        (hidden := _file(path, f"hidden-{os.urandom(4).hex()}")).mkdir()
        for each in held:
            shutil.move(each, hidden / each.name)
    top.mkdir(parents=True, exist_ok=True)
    if not top.stat().st_mode & 0o1000:  # /tmp stays everybody's.
        os.chown(top, *owner)
    _write(path, "count", {"count": 0, "began_ns": time.time_ns()})


def _require_plain(top: Path) -> None:
    """To empty a mount would empty a volume, or a directory of the host."""
    real = top.resolve()
    overlaps = (
        real.is_relative_to(point) or point.is_relative_to(real) for point in mounts.points() - {Path("/")}
    )
    if top.is_symlink() or _RECORDS.is_relative_to(real) or any(overlaps):
        raise CallError(
            "invalid_request", f"cannot sync to {top}: it is a link, or overlaps a mount or {_RECORDS}"
        )


@contextmanager
def _opened(path: str) -> Iterator[directory.Directory]:
    """The way to it may have the template's links, as /var/run is one. It must not be a link itself."""
    top = Path(path)
    with directory.opened(str(top.parent.resolve() / top.name)) as opened:
        yield opened


def _parse_copies(text: bytes) -> list[Copy]:
    with suppress(ValueError, TypeError, RecursionError):
        listed = [Copy(*each) for each in json.loads(text)]
        if len(listed) <= copies.MAX_COPIES and all(map(copies.is_proper, listed)):
            return listed
    raise copies.DamagedStream("its first line is no list of copies")


def _file(path: str, kind: str) -> Path:
    records = _IN_MEMORY if kind == "scan" else _RECORDS
    return records / f"{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}-{kind}"


def _read(path: str, kind: str) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(_file(path, kind).read_bytes()))
    return {}


def _write(path: str, kind: str, value: object) -> None:
    """In place, so that it needs no room on a full disk. One that a crash damages counts as missing."""
    with os.fdopen(os.open(_file(path, kind), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(copies.line(value))
        file.truncate()
