"""The kernel's FUSE protocol, as in <linux/fuse.h>. The host's kernel writes every request, never a guest.

Neither names nor attributes may be cached, so a change on the host shows at once.
"""

import errno
import os
import struct
from collections.abc import Callable

from space.worker.shares.filesystem import Attributes, Change, Filesystem

_VERSION = (7, 31)
_MAX_WRITE_BYTES = 1024 * 1024
# ASYNC_READ, BIG_WRITES, AUTO_INVAL_DATA and MAX_PAGES.
_FEATURES = 1 | 1 << 5 | 1 << 12 | 1 << 22
_FORGET, _INTERRUPT, _BATCH_FORGET = 2, 36, 42
_MODE, _SIZE, _ATIME, _MTIME, _HANDLE, _ATIME_NOW, _MTIME_NOW = 1, 8, 16, 32, 64, 128, 256

_REQUEST = struct.Struct("=IIQQ16x")
_REPLY = struct.Struct("=IiQ")
_ATTRIBUTES = struct.Struct("=3Q3q7I4xI4x")
_SET_ATTRIBUTES = struct.Struct("=I4xQQ8xqq8xII4xI")
_DIRECTORY_ENTRY = struct.Struct("=QQII")

Handler = Callable[[Filesystem, int, bytes], bytes]


def serve(device: int, filesystem: Filesystem) -> None:
    """Answers requests one at a time, until the filesystem is unmounted."""
    buffer = memoryview(bytearray(_MAX_WRITE_BYTES + 4096))
    while True:
        try:
            size = os.readv(device, [buffer])
            if reply := _answer(filesystem, buffer[:size]):
                os.writev(device, reply)
        except FileNotFoundError:  # The request was interrupted.
            continue
        except OSError as error:
            if error.errno not in (errno.ENODEV, errno.ECONNABORTED):
                raise
            return


def _answer(filesystem: Filesystem, request: memoryview) -> list[bytes]:
    _, opcode, unique, node = _REQUEST.unpack_from(request)
    body = bytes(request[_REQUEST.size :])
    if opcode == _FORGET:
        filesystem.forget(node, *struct.unpack_from("=Q", body))
    elif opcode == _BATCH_FORGET:
        for node, count in struct.iter_unpack("=QQ", body[8:]):
            filesystem.forget(node, count)
    elif opcode != _INTERRUPT:
        reply, number = b"", errno.ENOSYS  # For most requests, the kernel then stops asking.
        try:
            if handler := _HANDLERS.get(opcode):
                reply, number = handler(filesystem, node, body), 0
        except OSError as error:
            number = error.errno or errno.EIO
        except (OverflowError, struct.error):
            number = errno.EINVAL
        return [_REPLY.pack(_REPLY.size + len(reply), -number, unique), reply]
    return []


def _names(body: bytes) -> list[bytes]:
    return body.split(b"\0")[:-1]


def _number(layout: str, body: bytes) -> int:
    return int(struct.unpack_from(layout, body)[0])


def _pack(attributes: Attributes) -> bytes:
    status = attributes.status
    (atime, atime_ns), (mtime, mtime_ns), (ctime, ctime_ns) = (
        divmod(each, 10**9) for each in (status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns)
    )
    return _ATTRIBUTES.pack(
        attributes.inode,
        status.st_size,
        status.st_blocks,
        atime,
        mtime,
        ctime,
        atime_ns,
        mtime_ns,
        ctime_ns,
        attributes.mode,
        status.st_nlink,
        attributes.uid,
        attributes.gid,
        status.st_blksize,
    )


def _entry(attributes: Attributes) -> bytes:
    return struct.pack("=Q32x", attributes.node) + _pack(attributes)


def _attributes(attributes: Attributes) -> bytes:
    return bytes(16) + _pack(attributes)


def _opened(handle: int) -> bytes:
    return struct.pack("=Q8x", handle)


def _nothing(call: Callable[[Filesystem, int, bytes], None]) -> Handler:
    def handle(filesystem: Filesystem, node: int, body: bytes) -> bytes:
        call(filesystem, node, body)
        return b""

    return handle


def _init(filesystem: Filesystem, node: int, body: bytes) -> bytes:
    read_ahead, features = struct.unpack_from("=8xII", body)
    pages = _MAX_WRITE_BYTES // os.sysconf("SC_PAGE_SIZE")
    return struct.pack("=4I4xIIH34x", *_VERSION, read_ahead, features & _FEATURES, _MAX_WRITE_BYTES, 1, pages)


def _set_attributes(filesystem: Filesystem, node: int, body: bytes) -> bytes:
    valid, handle, size, atime, mtime, atime_ns, mtime_ns, mode = _SET_ATTRIBUTES.unpack_from(body)
    change = Change(
        handle=handle if valid & _HANDLE else None,
        size=size if valid & _SIZE else None,
        mode=mode if valid & _MODE else None,
        accessed_ns=atime * 10**9 + atime_ns if valid & _ATIME else None,
        modified_ns=mtime * 10**9 + mtime_ns if valid & _MTIME else None,
        is_touch=bool(valid & _ATIME_NOW and valid & _MTIME_NOW),
    )
    return _attributes(filesystem.change(node, change))


def _create(filesystem: Filesystem, node: int, body: bytes) -> bytes:
    flags, mode = struct.unpack_from("=II", body)
    attributes, handle = filesystem.create(node, _names(body[16:])[0], flags, mode)
    return _entry(attributes) + _opened(handle)


def _make_node(filesystem: Filesystem, node: int, body: bytes) -> bytes:
    raise PermissionError(errno.EPERM, "no socket, pipe or device is made on the host")


def _read(filesystem: Filesystem, node: int, body: bytes) -> bytes:
    handle, offset, size = struct.unpack_from("=QQI", body)
    return os.pread(handle, size, offset)


def _write(filesystem: Filesystem, node: int, body: bytes) -> bytes:
    handle, offset = struct.unpack_from("=QQ", body)
    return struct.pack("=I4x", os.pwrite(handle, memoryview(body)[40:], offset))


def _allocate(filesystem: Filesystem, node: int, body: bytes) -> None:
    handle, offset, size, mode = struct.unpack_from("=QQQI", body)
    if mode:
        raise OSError(errno.ENOTSUP, "only plain allocation")
    os.posix_fallocate(handle, offset, size)


def _read_directory(filesystem: Filesystem, node: int, body: bytes) -> bytes:
    handle, offset, size = struct.unpack_from("=QQI", body)
    entries, reply = filesystem.list_directory(node, handle, is_first=not offset), bytearray()
    for index in range(offset, len(entries)):
        name, inode, kind = entries[index]
        entry = _DIRECTORY_ENTRY.pack(inode, index + 1, len(name), kind >> 12) + name + bytes(-len(name) % 8)
        if len(reply) + len(entry) > size:
            break
        reply += entry
    return bytes(reply)


def _describe_filesystem(filesystem: Filesystem, node: int, body: bytes) -> bytes:
    found = os.statvfs(".")
    counts = (found.f_blocks, found.f_bfree, found.f_bavail, found.f_files, found.f_ffree)
    return struct.pack("=5Q3I28x", *counts, found.f_bsize, found.f_namemax, found.f_frsize)


_release = _nothing(lambda files, node, body: files.release(node, _number("=Q", body)))
_sync = _nothing(lambda files, node, body: os.fsync(_number("=Q", body)))

_HANDLERS: dict[int, Handler] = {
    1: lambda files, node, body: _entry(files.look_up(node, _names(body)[0])),
    3: lambda files, node, body: _attributes(files.describe(node)),
    4: _set_attributes,
    5: lambda files, node, body: files.read_link(node),
    6: lambda files, node, body: _entry(files.make_symlink(node, *_names(body))),
    8: _make_node,
    9: lambda files, node, body: _entry(files.make_directory(node, _names(body[8:])[0], _number("=I", body))),
    10: _nothing(lambda files, node, body: files.remove(node, _names(body)[0], os.unlink)),
    11: _nothing(lambda files, node, body: files.remove(node, _names(body)[0], os.rmdir)),
    12: _nothing(lambda files, node, body: files.rename(node, _number("=Q", body), *_names(body[8:]))),
    13: lambda files, node, body: _entry(files.link(_number("=Q", body), node, _names(body[8:])[0])),
    14: lambda files, node, body: _opened(files.open_file(node, _number("=I", body))),
    15: _read,
    16: _write,
    17: _describe_filesystem,
    18: _release,
    20: _sync,
    26: _init,
    27: lambda files, node, body: _opened(files.open_directory(node)),
    28: _read_directory,
    29: _release,
    30: _sync,
    35: _create,
    43: _nothing(_allocate),
}
