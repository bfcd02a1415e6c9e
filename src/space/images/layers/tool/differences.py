"""The layer that overlayfs must lay over one tree to show another.

A layer has every directory above a change, with its metadata, and all names of a file that has hard links.
A removed name is a whiteout: a device 0:0. A directory that was replaced has one for each name that it lost,
so no layer needs an attribute of overlayfs, and none is ever unpacked.
"""

from collections import defaultdict
from operator import attrgetter, eq

from .headers import MemberType
from .reading import Inode
from .tree import Listing

_WHITEOUT = Inode(MemberType.DEVICE, 0)
_METADATA = attrgetter("kind", "mode", "uid", "gid", "mtime", "xattrs", "target", "content.size")


def difference(before: Listing, after: Listing) -> Listing:
    if not before:
        return after
    layer = {b"": after[b""]}

    def add(path: bytes, node: Inode) -> None:
        layer[path] = node
        while (path := _parent(path)) not in layer:
            layer[path] = after[path]

    old_links, new_links = _hard_links(before), _hard_links(after)
    for path, node in after.items():
        old, names = before.get(path), new_links.get(node)
        if names and path != names[0]:
            continue
        if old is None or old_links.get(old) != names or not _is_same(old, node):
            for name in names or [path]:
                add(name, node)
    for path in before.keys() - after.keys():
        if (parent := after.get(_parent(path))) and parent.kind is MemberType.DIRECTORY:
            add(path, _WHITEOUT)
    return {path: layer[path] for path in sorted(layer, key=lambda path: path.split(b"/"))}


def _parent(path: bytes) -> bytes:
    return path.rpartition(b"/")[0]


def _hard_links(listing: Listing) -> dict[Inode, list[bytes]]:
    """Returns the names of each file that has several."""
    found = defaultdict(list)
    for path, node in listing.items():
        if node.is_shared:
            found[node].append(path)
    return {node: names for node, names in found.items() if len(names) > 1}


def _is_same(old: Inode, new: Inode) -> bool:
    """Compares the content too, since a program can change a file and keep its size and time."""
    return old is new or (
        _METADATA(old) == _METADATA(new) and all(map(eq, old.content.chunks(), new.content.chunks()))
    )
