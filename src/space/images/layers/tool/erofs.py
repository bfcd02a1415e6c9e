"""Writes a tree as an uncompressed EROFS image, in the format of Linux's fs/erofs/erofs_fs.h.

Debian 12's mkfs.erofs takes only a directory, in which a user without root can give no file its owner.

The same tree must always give the same bytes: a snapshot holds offsets in an image, and not the image.
"""

import stat
import struct
from collections.abc import Iterator
from typing import BinaryIO

from .headers import MemberType
from .limits import BadArchive, format_size
from .reading import Inode

_BLOCK_BITS = 12
_BLOCK = 1 << _BLOCK_BITS
_MAGIC, _SUPERBLOCK_OFFSET = 0xE0F5E1E2, 1024
# Magic, bits of a block, the root's number, and the counts of inodes and blocks.
_SUPERBLOCK = struct.Struct("<I8xBxHQ12xI")
# Format, mode, size, first block, serial number, uid, gid, mtime and links.
_INODE = struct.Struct("<H2xH2xQIIIIQ4xI16x")
_EXTENDED_AND_PLAIN = 1
# An inode's number is its offset in these units.
_SLOT = 32
# The inode's number, the offset of the name, and the type.
_ENTRY = struct.Struct("<QHBx")
_TYPES = {
    MemberType.FILE: (stat.S_IFREG, 1),
    MemberType.DIRECTORY: (stat.S_IFDIR, 2),
    MemberType.FIFO: (stat.S_IFIFO, 5),
    MemberType.SYMLINK: (stat.S_IFLNK, 7),
}


def write_image(root: Inode, output: BinaryIO, max_bytes: int) -> None:
    """The superblock's block comes first, then every inode, and then each one's data in whole blocks."""
    nodes, parents, links = _walk(root)
    numbers = {node: (_BLOCK + index * _INODE.size) // _SLOT for index, node in enumerate(nodes)}
    next_block = 1 + _blocks(len(nodes) * _INODE.size)
    table = bytearray()
    for serial, node in enumerate(nodes, 1):
        if node.children is None:
            own = node.target if node.kind is MemberType.SYMLINK else b""
        else:
            own = b"".join(_directory(node.children | {b".": node, b"..": parents[node]}, numbers))
        size = len(own) or node.content.size
        if (next_block + _blocks(size)) * _BLOCK > max_bytes:
            raise BadArchive(f"the result is larger than the limit of {format_size(max_bytes)}")
        mode = _TYPES[node.kind][0] | node.mode
        table += _INODE.pack(
            _EXTENDED_AND_PLAIN, mode, size, next_block, serial, node.uid, node.gid, node.mtime, links[node]
        )
        output.seek(next_block * _BLOCK)
        output.write(own)
        output.writelines(node.content.chunks())
        next_block += _blocks(size)
    output.seek(_SUPERBLOCK_OFFSET)
    output.write(_SUPERBLOCK.pack(_MAGIC, _BLOCK_BITS, numbers[root], len(nodes), next_block))
    output.seek(_BLOCK)
    output.write(table)
    # One more, since gVisor checks even an empty file's first block against the image's size.
    output.truncate((next_block + 1) * _BLOCK)


def _walk(root: Inode) -> tuple[list[Inode], dict[Inode, Inode], dict[Inode, int]]:
    """Returns each inode once, each directory's parent, and each inode's count of links."""
    nodes, parents, links = [root], {root: root}, {root: 2}
    for directory in nodes:
        for _, node in sorted((directory.children or {}).items()):
            if node not in links:
                nodes.append(node)
            if node.children is None:
                links[node] = links.get(node, 0) + 1
            else:
                parents[node], links[node] = directory, 2
                links[directory] += 1
    return nodes, parents, links


def _directory(children: dict[bytes, Inode], numbers: dict[Inode, int]) -> Iterator[bytes]:
    """Yields its blocks. Each has some entries and then their names, and all are in the order of names."""

    def block(names: list[bytes]) -> bytes:
        entries, offset = [], len(names) * _ENTRY.size
        for name in names:
            entries.append(_ENTRY.pack(numbers[children[name]], offset, _TYPES[children[name].kind][1]))
            offset += len(name)
        return b"".join([*entries, *names])

    names: list[bytes] = []
    used = 0
    for name in sorted(children):
        if used + _ENTRY.size + len(name) > _BLOCK:
            yield block(names).ljust(_BLOCK, b"\0")
            names, used = [], 0
        names.append(name)
        used += _ENTRY.size + len(name)
    yield block(names)


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)
