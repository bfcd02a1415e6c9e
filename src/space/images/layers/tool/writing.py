"""Writes a tree as a PAX tar. The same tree always gives the same bytes."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import BinaryIO

from . import headers
from .headers import BLOCK, MemberType, padded
from .limits import BadArchive, format_size
from .reading import Inode
from .tree import Listing, Tree

Members = Iterator[tuple[bytes, Inode]]

_DISK_BLOCK = 4096
_END = bytes(2 * BLOCK)


def write_layer(layer: Listing, output: BinaryIO) -> None:
    for name, node in _members(layer.items(), b"./"):
        output.writelines(chain([_header(name, node)], _data(node)))
    output.write(_END)


def measure(layer: Listing, max_bytes: int | None = None) -> int:
    """Returns the size of a layer's tar. Call it first, so that a refusal comes before any copying."""
    return _measure(_members(layer.items(), b"./"), max_bytes)


def disk_bytes(root: Listing) -> int:
    return sum(node.content.size + -node.content.size % _DISK_BLOCK for node in set(root.values()))


def write_selection(tree: Tree, output: BinaryIO, max_bytes: int) -> str:
    """Writes a selection. Returns the digest that it would have with no modification times."""
    digest = hashlib.sha256()
    _measure(_members(tree.walk(), b""), max_bytes)
    for name, node in _members(tree.walk(), b""):
        output.write(_header(name, node))
        digest.update(_header(name, replace(node, mtime=0)))
        for chunk in _data(node):
            output.write(chunk)
            digest.update(chunk)
    output.write(_END)
    return f"sha256:{digest.hexdigest()}"


def _measure(members: Members, max_bytes: int | None) -> int:
    size = len(_END)
    for name, node in members:
        extension = len(_extension(name, node))
        size += (BLOCK + padded(extension) if extension else 0) + BLOCK + padded(node.content.size)
    if max_bytes is not None and size > max_bytes:
        raise BadArchive(f"the result is larger than the limit of {format_size(max_bytes)}")
    return size


def _members(entries: Iterable[tuple[bytes, Inode]], prefix: bytes) -> Members:
    first_names: dict[Inode, bytes] = {}
    for path, node in entries:
        name = prefix + path
        if node.kind is MemberType.DIRECTORY:
            yield name + b"/" if path else name, node
        elif not node.is_shared or first_names.setdefault(node, name) is name:
            yield name, node
        else:
            target = first_names[node]
            yield name, Inode(MemberType.HARD_LINK, node.mode, node.uid, node.gid, node.mtime, target=target)


def _extension(name: bytes, node: Inode) -> bytes:
    # Names go as the bytes that they are. GNU tar reads them so, and warns of `hdrcharset`.
    texts = ((b"path", name), (b"linkpath", node.target))
    numbers = (
        (b"uid", node.uid, headers.MAX_OCTAL_ID),
        (b"gid", node.gid, headers.MAX_OCTAL_ID),
        (b"size", node.content.size, headers.MAX_OCTAL_SIZE),
    )
    records = [headers.record(key, value) for key, value in texts if len(value) > 100]
    records += [headers.record(key, b"%d" % value) for key, value, most in numbers if value > most]
    return b"".join(records) + node.xattrs


def _header(name: bytes, node: Inode) -> bytes:
    block = _block(name, node.kind.value, node.content.size, node)
    if extension := _extension(name, node):
        return (
            _block(b"PaxHeader", b"x", len(extension), Inode()) + extension + _padding(len(extension)) + block
        )
    return block


def _block(name: bytes, flag: bytes, size: int, node: Inode) -> bytes:
    block = headers.LAYOUT.pack(
        name,
        b"%07o" % node.mode,
        b"%07o" % min(node.uid, headers.MAX_OCTAL_ID),
        b"%07o" % min(node.gid, headers.MAX_OCTAL_ID),
        b"%011o" % (size if size <= headers.MAX_OCTAL_SIZE else 0),
        b"%011o" % node.mtime,
        b"",
        flag,
        node.target,
        headers.USTAR,
        b"",
    )
    return b"%s%06o\0 %s" % (block[:148], headers.checksum(block), block[156:])


def _data(node: Inode) -> Iterator[bytes]:
    return chain(node.content.chunks(), [_padding(node.content.size)])


def _padding(size: int) -> bytes:
    return bytes(-size % BLOCK)
