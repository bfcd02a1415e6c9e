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
    Allowance,
    BadArchive,
    shown,
)
from .reading import Inode

Directory = dict[bytes, Inode]


class Lookup(NamedTuple):
    parent: Directory
    name: bytes
    node: Inode


class Tree:
    def __init__(self) -> None:
        self.top: Directory = {}
        self.root = Inode(children=self.top)
        self.entries = Allowance(MAX_ENTRIES, f"there are more entries than the limit of {MAX_ENTRIES}")
        self.steps = Allowance(
            MAX_STEPS, f"symlinks and wildcards take more than the limit of {MAX_STEPS} steps"
        )

    def find(self, path: bytes, *, follow: bool = True) -> Lookup | None:
        """`follow` is about the last part only."""
        return self._resolve(path, follow=follow, make=False)

    def add(self, path: bytes, node: Inode) -> None:
        """The caller has counted it among the entries."""
        if node.kind is MemberType.HARD_LINK:
            if (shared := self.linked(node.target)) is None:
                raise BadArchive(
                    f"the hard link {shown(path)} is to {shown(node.target)}, which is missing or a directory"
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
            raise BadArchive(f"{shown(path)} is beneath something that is not a directory")
        put(parent.node.children, name, node)

    def linked(self, target: bytes) -> Inode | None:
        """What a hard link to `target` would share."""
        found = self.find(target, follow=False)
        if found is None or found.node.kind is MemberType.DIRECTORY:
            return None
        found.node.is_shared = True
        return found.node

    def walk(self) -> Iterator[tuple[bytes, Inode]]:
        """Sorted, parents first, and without devices. Paths are checked here, with symlinks resolved."""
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
        trail = [Lookup({}, b"", self.root)]
        pending, hops = path.split(b"/")[::-1], 0
        while pending:
            name, directory = pending.pop(), trail[-1].node.children
            if directory is None:
                return None
            if name == b"..":
                del trail[max(1, len(trail) - 1) :]
            elif name not in (b"", b"."):
                if (node := directory.get(name)) is None:
                    if not make:
                        return None
                    _check(path, name, len(trail))
                    self.entries.spend()
                    node = directory[name] = Inode(children={})
                if node.kind is MemberType.SYMLINK and (follow or pending):
                    if (hops := hops + 1) > MAX_SYMLINK_HOPS:
                        raise BadArchive(
                            f"{shown(path)} passes more symlinks than the limit of {MAX_SYMLINK_HOPS}"
                        )
                    parts = node.target.split(b"/")
                    self.steps.spend(len(parts))
                    pending += reversed(parts)
                    if node.target.startswith(b"/"):
                        del trail[1:]
                else:
                    trail.append(Lookup(directory, name, node))
        return trail[-1]


def put(directory: Directory, name: bytes, node: Inode) -> None:
    """A directory keeps the children of one that it replaces."""
    if node.kind is MemberType.DIRECTORY:
        old = directory.get(name)
        node.children = old.children if old and old.children is not None else {}
    directory[name] = node


def _check(path: bytes, name: bytes, depth: int) -> None:
    if len(name) > MAX_NAME_BYTES:
        raise BadArchive(f"the name {shown(name)} is longer than the limit of {MAX_NAME_BYTES} bytes")
    if len(path) > MAX_PATH_BYTES:
        raise BadArchive(f"{shown(path)} is longer than the limit of {MAX_PATH_BYTES} bytes")
    if depth > MAX_DEPTH:
        raise BadArchive(f"{shown(path)} is deeper than the limit of {MAX_DEPTH} directories")
