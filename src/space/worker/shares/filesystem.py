"""The operations on a shared directory, which is this process's working directory.

The process has no other directory, follows no symbolic link, and has only the rights of the directory's
owner: the kernel enforces those. This module refuses the few things that an owner could do and a guest must
not: making a file setuid or setgid, and changing one that has another name, which may be outside.
"""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

_ROOT = 1
_MAX_DEPTH = 2048
_SET_ID = stat.S_ISUID | stat.S_ISGID
_PERMISSIONS = 0o1777
# What is at a path can change before it is opened, and opening a pipe must not block.
_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY

Identity = tuple[int, int, int]
"""A file's device, inode and type."""
DirectoryEntry = tuple[bytes, int, int]
"""A name, an inode and a type."""


class Attributes(NamedTuple):
    node: int
    status: os.stat_result
    inode: int
    mode: int
    uid: int
    gid: int


class Change(NamedTuple):
    """A new owner is accepted and ignored, so it is not here."""

    handle: int | None = None
    size: int | None = None
    mode: int | None = None
    accessed_ns: int | None = None
    modified_ns: int | None = None
    is_touch: bool = False
    """Both times are now, which needs only the right to write."""


@dataclass(slots=True)
class _Node:
    """A file that the kernel knows, and where it was last seen."""

    id: int
    identity: Identity
    parent: "_Node | None" = None
    name: bytes = b"."
    lookups: int = 0
    handles: set[int] = field(default_factory=set)


class Filesystem:
    def __init__(self, shown_uid: int, shown_gid: int) -> None:
        self._shown = (shown_uid, shown_gid)
        root = _Node(_ROOT, _identity(os.lstat(".")), lookups=1)
        self._device = root.identity[0]
        self._nodes = {_ROOT: root}
        self._by_identity: dict[Identity, _Node] = {}
        self._ids = count(_ROOT + 1)
        self._listings: dict[int, list[DirectoryEntry]] = {}

    def look_up(self, parent: int, name: bytes) -> Attributes:
        return self._found(parent, name, os.lstat(self._child(parent, name)))

    def forget(self, node_id: int, lookups: int) -> None:
        node = self._nodes[node_id]
        node.lookups -= lookups
        if node.lookups <= 0 and node_id != _ROOT:
            del self._nodes[node_id]
            if self._by_identity.get(node.identity) is node:
                del self._by_identity[node.identity]

    def describe(self, node_id: int) -> Attributes:
        return self._attributes(node_id, self._target(node_id)[1])

    def change(self, node_id: int, change: Change) -> Attributes:
        target, status = self._target(node_id)
        if change.handle is None and change != Change() and status.st_nlink:
            # By its path, since an open file that has lost its name here may still have one outside.
            _require_one_name(self._locate(node_id)[1])
        if change.size is not None:
            os.truncate(target if change.handle is None else change.handle, change.size)
        if change.mode is not None:
            # On a directory, setgid only passes its group on.
            kept = status.st_mode & change.mode & stat.S_ISGID if stat.S_ISDIR(status.st_mode) else 0
            os.chmod(target, change.mode & _PERMISSIONS | kept)  # noqa: PTH101
        follows = not stat.S_ISLNK(status.st_mode)
        if change.is_touch:
            os.utime(target, follow_symlinks=follows)
        elif change.accessed_ns is not None or change.modified_ns is not None:
            accessed_ns = status.st_atime_ns if change.accessed_ns is None else change.accessed_ns
            modified_ns = status.st_mtime_ns if change.modified_ns is None else change.modified_ns
            os.utime(target, ns=(accessed_ns, modified_ns), follow_symlinks=follows)
        return self.describe(node_id)

    def read_link(self, node_id: int) -> bytes:
        return os.readlink(self._locate(node_id)[0])  # noqa: PTH115

    def make_symlink(self, parent: int, name: bytes, target: bytes) -> Attributes:
        os.symlink(target, path := self._child(parent, name))  # noqa: PTH211
        return self._found(parent, name, os.lstat(path), is_new=True)

    def make_directory(self, parent: int, name: bytes, mode: int) -> Attributes:
        os.mkdir(path := self._child(parent, name), mode & _PERMISSIONS)  # noqa: PTH102
        return self._found(parent, name, os.lstat(path), is_new=True)

    def create(self, parent: int, name: bytes, flags: int, mode: int) -> tuple[Attributes, int]:
        flags = flags & os.O_ACCMODE | os.O_CREAT | os.O_EXCL
        handle = os.open(self._child(parent, name), flags, mode & _PERMISSIONS)
        attributes = self._found(parent, name, os.fstat(handle), is_new=True)
        self._nodes[attributes.node].handles.add(handle)
        return attributes, handle

    def link(self, node_id: int, parent: int, name: bytes) -> Attributes:
        source, status = self._locate(node_id)
        if status.st_mode & _SET_ID:
            raise _error(errno.EPERM)
        os.link(source, path := self._child(parent, name), follow_symlinks=False)
        return self._found(parent, name, os.lstat(path))

    def remove(self, parent: int, name: bytes, call: Callable[[bytes], None]) -> None:
        status = os.lstat(path := self._child(parent, name))
        call(path)
        if stat.S_ISDIR(status.st_mode):  # The kernel's node is dead for good, and the inode may be reused.
            self._by_identity.pop(_identity(status), None)

    def rename(self, parent: int, new_parent: int, name: bytes, new_name: bytes) -> None:
        status = os.lstat(path := self._child(parent, name))
        os.rename(path, self._child(new_parent, new_name))  # noqa: PTH104
        if node := self._by_identity.get(_identity(status)):
            node.parent, node.name = self._nodes[new_parent], new_name

    def open_file(self, node_id: int, flags: int) -> int:
        path, status = self._locate(node_id)
        if (access := flags & os.O_ACCMODE) != os.O_RDONLY:
            _require_one_name(status)
        try:
            return self._open(node_id, path, access)
        except PermissionError:
            if status.st_uid != os.geteuid() or status.st_mode & _SET_ID or status.st_nlink > 1:
                raise
        # The guest's kernel has allowed it. It opens a file even to set its mode or its times.
        # The mode is widened through a descriptor, since another file may be at the path by now.
        handles = self._nodes[node_id].handles
        held = os.dup(next(iter(handles))) if handles else self._open(node_id, path, os.O_RDONLY)
        try:
            os.fchmod(held, status.st_mode & _PERMISSIONS | stat.S_IRUSR | stat.S_IWUSR)
            try:
                return self._open(node_id, path, access)
            finally:
                os.fchmod(held, status.st_mode & _PERMISSIONS)
        finally:
            self.release(node_id, held)

    def open_directory(self, node_id: int) -> int:
        return self._open(node_id, self._locate(node_id)[0], os.O_RDONLY | os.O_DIRECTORY)

    def list_directory(self, node_id: int, handle: int, *, is_first: bool) -> list[DirectoryEntry]:
        """Returns the same list until the next first call, so that an offset keeps its meaning."""
        if is_first or handle not in self._listings:
            self._locate(node_id)  # It may have left the share since it was opened.
            listing = []
            with os.scandir(handle) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        kind = stat.S_IFMT(status.st_mode)
                        listing.append((os.fsencode(entry.name), self._inode(status), kind))
            self._listings[handle] = listing
        return self._listings[handle]

    def release(self, node_id: int, handle: int) -> None:
        if node := self._nodes.get(node_id):
            node.handles.discard(handle)
        self._listings.pop(handle, None)
        os.close(handle)

    def _open(self, node_id: int, path: bytes, flags: int) -> int:
        node, handle = self._nodes[node_id], os.open(path, flags | _OPEN_FLAGS)
        if _identity(os.fstat(handle)) != node.identity:
            os.close(handle)
            raise _error(errno.ESTALE)
        node.handles.add(handle)
        return handle

    def _found(self, parent: int, name: bytes, status: os.stat_result, *, is_new: bool = False) -> Attributes:
        identity = _identity(status)
        if is_new or not (node := self._by_identity.get(identity)):
            node = self._by_identity[identity] = _Node(next(self._ids), identity)
            self._nodes[node.id] = node
        node.parent, node.name = self._nodes[parent], name
        node.lookups += 1
        return self._attributes(node.id, status)

    def _attributes(self, node_id: int, status: os.stat_result) -> Attributes:
        mode = status.st_mode if stat.S_ISDIR(status.st_mode) else status.st_mode & ~_SET_ID
        return Attributes(node_id, status, self._inode(status), mode, *self._shown)

    def _inode(self, status: os.stat_result) -> int:
        """Each btrfs subvolume numbers its own inodes, and the guest sees them all on one device."""
        return (
            status.st_ino if status.st_dev == self._device else (status.st_ino ^ status.st_dev << 40) % 2**64
        )

    def _target(self, node_id: int) -> tuple[int | bytes, os.stat_result]:
        """Prefers a descriptor, which outlasts the file's name."""
        if handles := self._nodes[node_id].handles:
            return (handle := next(iter(handles))), os.fstat(handle)
        return self._locate(node_id)

    def _child(self, parent: int, name: bytes) -> bytes:
        """Goes by path, so a directory that has left the share is out of reach, even if it is open."""
        return self._locate(parent)[0] + b"/" + name

    def _locate(self, node_id: int) -> tuple[bytes, os.stat_result]:
        node = above = self._nodes[node_id]
        names = [node.name]
        while above.parent and len(names) < _MAX_DEPTH:  # Moves on the host can leave a cycle.
            names.append((above := above.parent).name)
        status = os.lstat(path := b"/".join(reversed(names)))
        if _identity(status) != node.identity:
            raise _error(errno.ESTALE)  # The kernel then looks the name up again.
        return path, status


def _require_one_name(status: os.stat_result) -> None:
    if status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
        raise _error(errno.EPERM)


def _identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino, stat.S_IFMT(status.st_mode)


def _error(number: int) -> OSError:
    return OSError(number, errno.errorcode[number])
