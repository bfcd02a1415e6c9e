"""The calls that report changes to files, through inotify."""

import ctypes
import errno
import os
import select
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from space.guest.fs.entries import describe
from space.guest.fs.host_connection import HostConnection
from space.guest.fs.registry import handles
from space.guest.fs.writing import NEW_PREFIX, REPLACING_PREFIX, os_error
from space.guest.protocol import (
    HEARTBEAT_S,
    MAX_POLLED_BYTES,
    OK,
    CallError,
    FileOp,
    Message,
    encode_message,
    to_wire,
)

MAX_DIRECTORIES = 50_000

# From <linux/inotify.h>.
_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_DELETE_SELF, _MOVE_SELF, _OVERFLOW, _IGNORED = 0x400, 0x800, 0x4000, 0x8000
_IS_DIRECTORY = 0x40000000
_KINDS = {
    _CREATE: "created",
    _MOVED_TO: "created",
    _ATTRIB: "chmod",
    _MODIFY: "modified",
    _MOVED_FROM: "renamed",
    _DELETE: "removed",
}
_TEMPORARY = (NEW_PREFIX, REPLACING_PREFIX)
_EVENT = struct.Struct("iIII")
_libc = ctypes.CDLL(None, use_errno=True)


@handles(FileOp.WATCH)
def watch(host: HostConnection, with_entries: bool, **fields: Any) -> Message:
    """Streams changes until the host hangs up, or the watched directory is removed or moved."""
    watcher, poller = _start(host, **fields)
    beat_at = time.monotonic()
    while watcher.paths:
        if host.fileno() in (ready := dict(poller.poll(HEARTBEAT_S * 1000))):
            host.receive()
        if time.monotonic() >= beat_at + HEARTBEAT_S:  # Also while there are changes that are not reported.
            beat_at = time.monotonic()
            host.reply({"type": "heartbeat"})
        if watcher.fd in ready:
            host.reply(*_changes(watcher, with_entries))
    return OK


@handles(FileOp.POLLED_WATCH)
def polled_watch(host: HostConnection, with_entries: bool, **fields: Any) -> Message:
    """Buffers changes, and answers each byte from the agent with all of them so far."""
    watcher, poller = _start(host, **fields)
    buffered: list[Message] = []
    room, is_polled = MAX_POLLED_BYTES, False
    while True:
        ready = dict(poller.poll(0 if is_polled else None))
        for change in _changes(watcher, with_entries) if watcher.fd in ready else ():
            if room > 0:
                room -= len(encode_message(change))
                buffered.append(change if room > 0 else change | {"kind": "overflow"})
        if is_polled and (watcher.fd not in ready or room <= 0):
            host.reply(*buffered, OK)
            buffered, room, is_polled = [], MAX_POLLED_BYTES, False
        elif host.fileno() in ready and not (is_polled := bool(os.read(host.fileno(), 1))):
            return OK


def _start(
    host: HostConnection, path: str, recursive: bool, is_privileged: bool, **_: object
) -> tuple["_Watcher", "select.poll"]:
    watched = Path(path).absolute()
    if is_privileged and not stat.S_ISDIR(watched.stat().st_mode):
        raise os_error(errno.ENOTDIR, watched)
    # A file is watched through its directory, since a write may replace it.
    only_file = None if stat.S_ISDIR(watched.stat().st_mode) else watched.resolve()
    watcher = _Watcher(only_file.parent if only_file else watched, only_file, recursive and not only_file)
    watcher.is_for_e2b = is_privileged
    with host.heartbeats():
        watcher.add(watcher.top)
    host.reply(OK)
    (poller := select.poll()).register(host, select.POLLIN)
    poller.register(watcher.fd, select.POLLIN)
    return watcher, poller


def _changes(watcher: "_Watcher", with_entries: bool) -> Iterator[Message]:
    for kind, path in watcher.changes():
        if not watcher.only_file or path == watcher.only_file or kind == "overflow":
            change: Message = {"type": "change", "kind": kind, "path": to_wire(str(path))}
            if watcher.is_for_e2b:
                change["name"] = to_wire(str(path.relative_to(watcher.top)))
            if with_entries and kind not in ("removed", "renamed"):
                with suppress(OSError):
                    change["entry"] = describe(path, with_details=True)
            yield change


class _Watcher:
    def __init__(self, top: Path, only_file: Path | None, is_recursive: bool) -> None:
        self.top = top
        self.only_file = only_file
        self.paths: dict[int, Path] = {}
        self.is_for_e2b = False
        """E2B's clients expect relative names, and `chmod` and `modified` from an atomic write too."""
        self.fd: int = _libc.inotify_init1(0)
        if self.fd < 0:
            raise os_error(ctypes.get_errno(), top)
        self._is_recursive = is_recursive
        self._pending_renames: dict[int, int] = {}

    def add(self, top: Path) -> list[Path]:
        """Watches a directory, and returns the paths below it if the watch is recursive."""
        self._add_one(top)
        found: list[Path] = []
        for parent, directories, others in os.walk(top) if self._is_recursive else ():
            for path in (Path(parent, name) for name in directories):
                with suppress(FileNotFoundError, PermissionError):
                    if not path.is_symlink():
                        self._add_one(path)
            found += [
                Path(parent, name) for name in (*directories, *others) if not name.startswith(_TEMPORARY)
            ]
        return found

    def changes(self) -> Iterator[tuple[str, Path]]:
        events, start = os.read(self.fd, 64 * 1024), 0
        while start < len(events):
            number, mask, cookie, size = _EVENT.unpack_from(events, start)
            start += _EVENT.size + size
            name = os.fsdecode(events[start - size : start].rstrip(b"\0"))
            if mask & _OVERFLOW:
                yield "overflow", self.top
            elif mask & _IGNORED:
                self.paths.pop(number, None)
            elif name.startswith(_TEMPORARY):
                if mask & _MOVED_FROM:
                    steps = _ATTRIB | _MODIFY if self.is_for_e2b and not mask & _IS_DIRECTORY else 0
                    self._pending_renames[cookie] = steps | (
                        _MODIFY if name.startswith(REPLACING_PREFIX) else _CREATE
                    )
            elif mask & (_DELETE_SELF | _MOVE_SELF):
                if self.paths.get(number) == self.top:
                    self.paths.clear()
                    yield "removed" if mask & _DELETE_SELF else "renamed", self.top
            # A directory's parent reports the same change.
            elif (directory := self.paths.get(number)) and (name or directory == self.top):
                yield from self._translate(directory / name, mask, cookie)

    def _translate(self, path: Path, mask: int, cookie: int) -> Iterator[tuple[str, Path]]:
        if mask & _MOVED_TO:
            mask = self._pending_renames.pop(cookie, mask)
        yield from ((kind, path) for bit, kind in _KINDS.items() if mask & bit)
        if mask & _MOVED_FROM:
            for number in [number for number, watched in self.paths.items() if watched.is_relative_to(path)]:
                _libc.inotify_rm_watch(self.fd, number)
                del self.paths[number]
        if self._is_recursive and mask & (_CREATE | _MOVED_TO):
            with suppress(FileNotFoundError, PermissionError):
                if path.is_dir() and not path.is_symlink():
                    # These came before the watch on their directory.
                    yield from (("created", below) for below in self.add(path))

    def _add_one(self, path: Path) -> None:
        number = _libc.inotify_add_watch(self.fd, bytes(path), sum(_KINDS) | _DELETE_SELF | _MOVE_SELF)
        if len(self.paths) >= MAX_DIRECTORIES or (number < 0 and ctypes.get_errno() == errno.ENOSPC):
            raise CallError(
                "failed_precondition", f"the sandbox cannot watch more than {len(self.paths)} directories"
            )
        if number < 0:
            raise os_error(ctypes.get_errno(), path)
        self.paths[number] = path
