"""A filesystem in memory. Symlinks are resolved in it, so none can lead anywhere else."""

from collections.abc import Iterator
from typing import NamedTuple

from .headers import MemberType
from .limits import (
    MAX_DEPTH,
    MAX_ENTRIES,
    MAX_NAME_BYTES,
    MAX_PATH_BYTES,
    MAX_STEPS,
    MAX_SYMLINK_HOPS,
    BadArchive,
    Budget,
    quoted,
)
from .reading import Inode

Directory = dict[bytes, Inode]
Listing = dict[bytes, Inode]
"""By path, sorted, parents first. The top directory's path is empty."""


class Lookup(NamedTuple):
    parent: Directory
    name: bytes
    node: Inode


class Tree:
    def __init__(self) -> None:
        self.top: Directory = {}
        self.root = Inode(children=self.top)
        self.entries = Budget(MAX_ENTRIES, f"there are more entries than the limit of {MAX_ENTRIES}")
        self.steps = Budget(
            MAX_STEPS, f"symlinks and wildcards take more than the limit of {MAX_STEPS} steps"
        )

    def find(self, path: bytes, *, follow: bool = True) -> Lookup | None:
        """Looks a path up. `follow` applies to its last part only."""
        return self._resolve(path, follow=follow, make=False)

    def add(self, path: bytes, node: Inode) -> None:
        """Adds a node, which the caller has counted against `entries`."""
        if node.kind is MemberType.HARD_LINK:
            if (shared := self.linked(node.target)) is None:
                raise BadArchive(
                    f"the hard link {quoted(path)} is to {quoted(node.target)}, "
                    "which is missing or a directory"
                )
            node = shared
        if not path:
            if node.kind is not MemberType.DIRECTORY:
                raise BadArchive("the top of the tar is not a directory")
            node.children, self.root = self.top, node
            return
        above, _, name = path.rpartition(b"/")
        parent = self._resolve(above, follow=True, make=True)
        if parent is None or parent.node.children is None:
            raise BadArchive(f"{quoted(path)} is beneath something that is not a directory")
        put(parent.node.children, name, node)

    def linked(self, target: bytes) -> Inode | None:
        """Returns the inode that a hard link to `target` would share."""
        found = self.find(target, follow=False)
        if found is None or found.node.kind is MemberType.DIRECTORY:
            return None
        found.node.is_shared = True
        return found.node

    def listing(self) -> Listing:
        return {b"": self.root} | dict(self.walk())

    def drop_devices(self) -> None:
        pending = [self.top]
        while pending:
            for name, node in list((directory := pending.pop()).items()):
                if node.children:
                    pending.append(node.children)
                elif node.kind is MemberType.DEVICE:
                    del directory[name]

    def walk(self) -> Iterator[tuple[bytes, Inode]]:
        """Yields all but devices, sorted, parents first. Paths are checked here, with symlinks resolved."""
        stack = [(b"", self.top, iter(sorted(self.top)))]
        while stack:
            prefix, directory, names = stack[-1]
            if (name := next(names, None)) is None:
                stack.pop()
            elif (node := directory[name]).kind is not MemberType.DEVICE:
                _check(path := prefix + name, name, len(stack))
                yield path, node
                if node.children:
                    stack.append((path + b"/", node.children, iter(sorted(node.children))))

    def _resolve(self, path: bytes, *, follow: bool, make: bool) -> Lookup | None:
        ancestors = [Lookup({}, b"", self.root)]
        pending, hops = path.split(b"/")[::-1], 0
        while pending:
            name, directory = pending.pop(), ancestors[-1].node.children
            if directory is None:
                return None
            if name == b"..":
                del ancestors[max(1, len(ancestors) - 1) :]
            elif name not in (b"", b"."):
                if (node := directory.get(name)) is None:
                    if not make:
                        return None
                    _check(path, name, len(ancestors))
                    self.entries.spend()
                    node = directory[name] = Inode(children={})
                if node.kind is MemberType.SYMLINK and (follow or pending):
                    if (hops := hops + 1) > MAX_SYMLINK_HOPS:
                        raise BadArchive(
                            f"{quoted(path)} passes more symlinks than the limit of {MAX_SYMLINK_HOPS}"
                        )
                    parts = node.target.split(b"/")
                    self.steps.spend(len(parts))
                    pending += reversed(parts)
                    if node.target.startswith(b"/"):
                        del ancestors[1:]
                else:
                    ancestors.append(Lookup(directory, name, node))
        return ancestors[-1]


def put(directory: Directory, name: bytes, node: Inode) -> None:
    """A directory keeps the children of one that it replaces."""
    if node.kind is MemberType.DIRECTORY:
        old = directory.get(name)
        node.children = old.children if old and old.children is not None else {}
    directory[name] = node


def _check(path: bytes, name: bytes, depth: int) -> None:
    if len(name) > MAX_NAME_BYTES:
        raise BadArchive(f"the name {quoted(name)} is longer than the limit of {MAX_NAME_BYTES} bytes")
    if len(path) > MAX_PATH_BYTES:
        raise BadArchive(f"{quoted(path)} is longer than the limit of {MAX_PATH_BYTES} bytes")
    if depth > MAX_DEPTH:
        raise BadArchive(f"{quoted(path)} is deeper than the limit of {MAX_DEPTH} directories")
