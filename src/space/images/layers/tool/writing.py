"""Writes a tree as a PAX tar. The same tree always gives the same bytes."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import BinaryIO

from . import headers
from .headers import BLOCK, MemberType, padded
from .limits import Budget, format_size
from .reading import Inode
from .tree import Tree

Members = Iterator[tuple[bytes, Inode]]

_DISK_BLOCK = 4096
_END = bytes(2 * BLOCK)


def write_root(tree: Tree, output: BinaryIO, max_bytes: int) -> tuple[int, int]:
    """Writes a root filesystem. Returns its content's size on a disk, and its number of entries."""
    disk_bytes, entries = 0, -1
    for name, node in _members_within_limit(max_bytes, tree, b"./"):
        output.writelines(chain([_header(name, node)], _data(node)))
        disk_bytes += node.content.size + -node.content.size % _DISK_BLOCK
        entries += 1
    output.write(_END)
    return disk_bytes, entries


def write_selection(tree: Tree, output: BinaryIO, max_bytes: int) -> str:
    """Writes a selection. Returns the digest that it would have with no modification times."""
    digest = hashlib.sha256()
    for name, node in _members_within_limit(max_bytes, tree, b""):
        output.write(_header(name, node))
        digest.update(_header(name, replace(node, mtime=0)))
        for chunk in _data(node):
            output.write(chunk)
            digest.update(chunk)
    output.write(_END)
    return f"sha256:{digest.hexdigest()}"


def _members_within_limit(max_bytes: int, tree: Tree, prefix: bytes) -> Members:
    """Measures first, so that a refusal comes before any content is copied."""
    budget = Budget(max_bytes, f"the result is larger than the limit of {format_size(max_bytes)}")
    budget.spend(len(_END))
    for name, node in _members(tree, prefix):
        extension = len(_extension(name, node))
        budget.spend((BLOCK + padded(extension) if extension else 0) + BLOCK + padded(node.content.size))
    return _members(tree, prefix)


def _members(tree: Tree, prefix: bytes) -> Members:
    if prefix:
        yield prefix, tree.root
    first_names: dict[Inode, bytes] = {}
    for path, node in tree.walk():
        name = prefix + path
        if node.kind is MemberType.DIRECTORY:
            yield name + b"/", node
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
