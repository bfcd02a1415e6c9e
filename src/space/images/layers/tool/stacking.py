"""Lays tars over one another, by the OCI image specification's rules."""

from collections.abc import Iterable

from .headers import MemberType
from .reading import Inode
from .tree import Tree

Members = Iterable[tuple[bytes, Inode]]

# A sandbox mounts its own on these.
_RESERVED = (b"dev", b"proc", b"sys", b".space")
_BENEATH_RESERVED = tuple(name + b"/" for name in _RESERVED)
_WHITEOUT = b".wh."
_OPAQUE = b".wh..wh..opq"


def add_all(tree: Tree, members: Members) -> None:
    """Adds members without treating whiteouts or reserved names specially."""
    for path, node in members:
        tree.entries.spend()
        tree.add(path, node)


class Stack:
    def __init__(self) -> None:
        self._tree = Tree()
        self._dropped: dict[bytes, Inode] = {}  # A hard link from elsewhere may still name one.

    def add(self, members: Members, *, whiteouts: bool) -> None:
        tree = self._tree
        markers, added = [], []
        for path, node in members:
            tree.entries.spend()
            if not whiteouts or b"/" + _WHITEOUT not in b"/" + path:
                added.append((path, node))
            elif not path.startswith(_BENEATH_RESERVED):
                markers.append(path)
        # Markers go first, as they hide only lower layers; but a link may name a file that they hide.
        lower = {}
        if markers:
            lower = {
                node.target: tree.linked(node.target)
                for _, node in added
                if node.kind is MemberType.HARD_LINK
            }
            directories = {path for path, node in added if node.kind is MemberType.DIRECTORY}
            for path in sorted(markers, key=lambda path: path.count(b"/")):
                self._hide(path, directories)
        for path, node in added:
            if node.kind is MemberType.HARD_LINK:
                target = node.target
                node = self._dropped.get(target) or tree.linked(target) or lower.get(target) or node
            if not path.startswith(_BENEATH_RESERVED):
                tree.add(path, node)
            elif node.kind not in (MemberType.DIRECTORY, MemberType.HARD_LINK):
                node.is_shared = True
                self._dropped[path] = node

    def finish(self) -> Tree:
        """Leaves only what a template stores, so that more layers do the same here as on that template."""
        self._dropped.clear()
        self._tree.drop_devices()
        # Members' names are not enough to keep these empty, since symlinks can lead there.
        top = self._tree.top
        for name in top.keys() & _RESERVED:
            if top[name].kind is MemberType.DIRECTORY:
                top[name].children = {}
            else:
                del top[name]
        return self._tree

    def _hide(self, marker: bytes, new_directories: set[bytes]) -> None:
        *parents, name = marker.split(b"/")
        directory, path = self._tree.top, b""
        for parent in parents:
            path += b"/" + parent if path else parent
            node = directory.get(parent)
            # A symlink that this layer replaces with a directory no longer leads to what it did.
            if node and node.kind is MemberType.SYMLINK and path not in new_directories:
                self._tree.steps.spend(len(parents))
                node = found.node if (found := self._tree.find(path)) else None
            if node is None or node.children is None:
                return
            directory = node.children
        if name == _OPAQUE:
            directory.clear()
        elif name.startswith(_WHITEOUT):
            directory.pop(name.removeprefix(_WHITEOUT), None)
