"""A tar's members, checked and with clean names."""

from collections.abc import Iterator
from dataclasses import dataclass

from . import headers, limits, sparse
from .compression import decompressed
from .headers import BLOCK, XATTR, MemberType, decimal, number, padded, text
from .limits import BadArchive, format_size, quoted
from .spans import NOTHING, FileSpan, Scratch

Records = list[tuple[bytes, bytes]]

_KINDS = {kind.value: kind for kind in MemberType} | {b"4": MemberType.DEVICE, b"D": MemberType.DIRECTORY}
_KINDS |= dict.fromkeys((b"\0", b"7", b"S"), MemberType.FILE)
_WITHOUT_DATA = (b"1", b"2", b"3", b"4", b"5", b"6")
_LONG_NAMES = {b"L": b"path", b"K": b"linkpath"}
# Container runtimes pass over the last two, a global header and a volume's label.
_EXTENSIONS = (b"L", b"K", b"x", b"X", b"g", b"V")
_END = bytes(BLOCK)


@dataclass(slots=True, eq=False)
class Inode:
    """An inode: hard links share one."""

    kind: MemberType = MemberType.DIRECTORY
    mode: int = 0o755
    uid: int = 0
    gid: int = 0
    mtime: int = 0
    xattrs: bytes = b""
    """As PAX records, which take less memory than a dictionary."""
    target: bytes = b""
    content: FileSpan = NOTHING
    children: "dict[bytes, Inode] | None" = None
    """None for all but a directory in a tree."""
    is_shared: bool = False
    """A hard link has named it. Only then need the writer remember its first name."""


def clean(name: bytes) -> bytes:
    """Normalizes a name: relative, with no empty, `.` or `..` part. The root's name is empty."""
    if b"\0" in name:
        raise BadArchive(f"the name {quoted(name)} holds a NUL")
    parts: list[bytes] = []
    for part in name.split(b"/"):
        if part == b"..":
            if not parts:
                raise BadArchive(f"{quoted(name)} climbs out of the root")
            parts.pop()
        elif part not in (b"", b"."):
            parts.append(part)
    path = b"/".join(parts)
    if len(path) > limits.MAX_PATH_BYTES:
        raise BadArchive(f"{quoted(name)} is longer than the limit of {limits.MAX_PATH_BYTES} bytes")
    return path


def members(source: FileSpan, scratch: Scratch, *, is_whole: bool = False) -> Iterator[tuple[bytes, Inode]]:
    tar = decompressed(source, scratch)
    # Some builders leave the end marker out. A digest or compression can show that nothing was lost.
    needs_marker = tar is source and not is_whole
    position, extensions = 0, 0
    records: Records = []
    while (header := tar.read(position, BLOCK)) != _END:
        if not header and not needs_marker and not records:
            return
        if not headers.is_header(header):
            if not position:
                raise BadArchive("it is not a tar, plain or compressed with gzip, zstd, xz or bzip2")
            raise BadArchive(
                "the tar is truncated" if len(header) < BLOCK else "the tar has a corrupt header"
            )
        position += BLOCK
        if (flag := header[156:157]) in _EXTENSIONS:
            size, extensions = number(header[124:136]), extensions + 1
            records += _extension(tar, flag, position, size, extensions)
            position += padded(size)
        else:
            path, node, position = _member(tar, header, records, position, scratch)
            scratch.metadata.spend(len(path) + len(node.target) + len(node.xattrs))
            yield path, node
            records, extensions = [], 0
    if records or tar.read(position + BLOCK, BLOCK).strip(b"\0"):
        raise BadArchive("the tar has a corrupt header")


def _extension(tar: FileSpan, flag: bytes, start: int, size: int, count: int) -> Records:
    if size > limits.MAX_HEADER_BYTES:
        raise BadArchive(f"an extended header exceeds the limit of {format_size(limits.MAX_HEADER_BYTES)}")
    if count > limits.MAX_HEADERS_PER_MEMBER:
        raise BadArchive(
            f"a member has more than the limit of {limits.MAX_HEADERS_PER_MEMBER} extended headers"
        )
    data = tar.part(start, size).read(0, size)
    if flag in _LONG_NAMES:
        return [(_LONG_NAMES[flag], text(data))]
    return list(headers.records(data)) if flag in b"xX" else []


def _member(
    tar: FileSpan, header: bytes, records: Records, start: int, scratch: Scratch
) -> tuple[bytes, Inode, int]:
    """Returns a member's name, its inode, and the offset of the next header."""
    name, mode, uid, gid, size, mtime, _, flag, target, magic, prefix = headers.LAYOUT.unpack(header)
    pax = dict(records)

    def integer(key: bytes, field: bytes) -> int:
        return decimal(pax[key]) if pax.get(key) else number(field)

    name = text(prefix) + b"/" + text(name) if magic == headers.USTAR and prefix[0] else text(name)
    name = pax.get(b"GNU.sparse.name") or pax.get(b"path") or name
    if flag not in _KINDS:
        raise BadArchive(f"{quoted(name)} has the unknown type {quoted(flag)}")
    kind = MemberType.DIRECTORY if flag in b"0\0" and name.endswith(b"/") else _KINDS[flag]
    node = Inode(kind, number(mode) & 0o7777, integer(b"uid", uid), integer(b"gid", gid), _mtime(pax, mtime))
    if max(node.uid, node.gid) > limits.MAX_ID:
        raise BadArchive(f"the owner of {quoted(name)} is above the limit of {limits.MAX_ID}")
    if pax and kind in (MemberType.FILE, MemberType.DIRECTORY):  # Linux allows user.* on nothing else.
        node.xattrs = _xattrs(name, pax)
    if kind in (MemberType.HARD_LINK, MemberType.SYMLINK):
        node.target = _target(name, kind, pax.get(b"linkpath") or text(target))

    if flag == b"S":
        numbers, start = sparse.old_map(tar, header, start)
    data = tar.part(start, integer(b"size", size)) if flag not in _WITHOUT_DATA else NOTHING
    if flag == b"S":
        node.content = sparse.expanded(data, numbers, number(header[483:495]), scratch)
    elif kind is MemberType.FILE:
        is_sparse = b"GNU.sparse.realsize" in pax or b"GNU.sparse.size" in pax
        node.content = sparse.from_pax(data, records, scratch) if is_sparse else data
    return clean(name), node, start + padded(data.size)


def _mtime(pax: dict[bytes, bytes], field: bytes) -> int:
    """Returns whole seconds, clamped between 1970 and the most that a plain header can hold."""
    if seconds := pax.get(b"mtime", b"").partition(b".")[0]:
        return 0 if seconds.startswith(b"-") else min(decimal(seconds), headers.MAX_MTIME)
    return 0 if field[0] == 0xFF else min(number(field), headers.MAX_MTIME)


def _target(name: bytes, kind: MemberType, target: bytes) -> bytes:
    if not 0 < len(target) <= limits.MAX_TARGET_BYTES or b"\0" in target:
        raise BadArchive(
            f"the link {quoted(name)} needs a target of 1 to {limits.MAX_TARGET_BYTES} bytes and no NUL"
        )
    return clean(target) if kind is MemberType.HARD_LINK else target


def _xattrs(name: bytes, pax: dict[bytes, bytes]) -> bytes:
    kept = sorted(
        key for key in pax if key.startswith(XATTR + b"user.") or key == XATTR + b"security.capability"
    )
    if any(len(key) - len(XATTR) > limits.MAX_NAME_BYTES for key in kept):
        raise BadArchive(f"an attribute of {quoted(name)} has a name of over {limits.MAX_NAME_BYTES} bytes")
    if sum(len(key) - len(XATTR) + len(pax[key]) for key in kept) > limits.MAX_XATTR_BYTES:
        raise BadArchive(
            f"the attributes of {quoted(name)} exceed the limit of {limits.MAX_XATTR_BYTES} bytes"
        )
    return b"".join(headers.record(key, pax[key]) for key in kept)
