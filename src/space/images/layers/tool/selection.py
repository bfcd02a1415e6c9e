"""What a Dockerfile's COPY, ADD or mount takes from a tree."""

import os
from dataclasses import dataclass, replace

from space.model.dockerfile import modes
from space.model.dockerfile.ignore import Ignore
from space.model.dockerfile.selectors import Selector
from space.model.errors import InvalidRequest

from .compression import holds_tar
from .headers import MemberType
from .limits import MAX_ENTRIES, BadArchive, quoted
from .patterns import Wildcard, has_wildcard, unescaped
from .reading import Inode, clean, members
from .spans import Scratch
from .stacking import add_all
from .tree import Directory, Lookup, Tree, put


def select(source: Tree, selector: Selector, scratch: Scratch) -> "SelectionResult":
    try:
        result = SelectionResult(source, selector, scratch)
        for pattern in selector.patterns:
            result.add(pattern)
    except InvalidRequest as error:
        raise BadArchive(error.message) from None
    return result


def _matches(source: Tree, pattern: str, scratch: Scratch) -> list[bytes]:
    try:
        cleaned = clean(pattern.encode(errors="surrogateescape"))
    except UnicodeEncodeError:
        raise BadArchive(f"{quoted(pattern)} is not a valid pattern") from None
    paths = [b""]
    for part in filter(None, cleaned.split(b"/")):
        wildcard = Wildcard(part) if has_wildcard(part) else None
        above, paths = paths, []
        for path in above:
            directory = (found.node.children if (found := source.find(path)) else None) or {}
            source.steps.spend(path.count(b"/") + (len(directory) if wildcard else 1))
            if wildcard:
                names = sorted(filter(wildcard.matches, directory))
            else:
                names = [name for name in (unescaped(part), part) if name in directory][:1]
            scratch.metadata.spend(len(names) * len(path))
            paths += (path + b"/" + name if path else name for name in names)
            if len(paths) > MAX_ENTRIES:
                raise BadArchive(f"{quoted(pattern)} matches more than the limit of {MAX_ENTRIES} entries")
    paths = [
        path for path in paths if (found := source.find(path)) and found.node.kind is not MemberType.DEVICE
    ]
    if not paths and not has_wildcard(cleaned):
        raise BadArchive(f"there is no file or directory {quoted(pattern)} to copy")
    return paths


@dataclass
class _Visit:
    """A directory of the source. It is copied only once it, or something in it, is wanted."""

    path: str
    found: Lookup
    above: "_Visit | None"
    copy: Directory | None = None


class SelectionResult:
    def __init__(self, source: Tree, selector: Selector, scratch: Scratch) -> None:
        self.tree = Tree()
        self.matched = self.files_matched = 0
        self._source = source
        self._selector = selector
        self._scratch = scratch
        self._excluded = Ignore.of(selector.excludes, "--exclude") if selector.excludes else None
        self._taken: set[tuple[int, bytes]] = set()
        self._linked: dict[Inode, Inode] = {}

    def add(self, pattern: str) -> None:
        wanted = None
        if self._selector.keeps_parents:
            pattern, wanted = self._split_at_parents(pattern)
        for path in _matches(self._source, pattern, self._scratch):
            found, name = self._source.find(path), path.rpartition(b"/")[2]
            assert found
            is_file = found.node.children is None
            if is_file and self._excluded and self._excluded.excludes(os.fsdecode(name)):
                continue
            self.matched += 1
            if self._selector.name:
                copy = self._take(found, self.tree.top, self._selector.name.encode())
                self._take_contents(_Visit("", found, None, copy), None)
            elif not is_file:
                self._take_contents(_Visit("", found, None, self.tree.top), wanted)
            elif (
                self._selector.unpack and found.node.kind is MemberType.FILE and holds_tar(found.node.content)
            ):
                try:
                    add_all(self.tree, members(found.node.content, self._scratch))
                except BadArchive as error:
                    raise BadArchive(f"cannot unpack {quoted(path)}: {error}") from None
            else:
                self._take(found, self.tree.top, name)
                self.files_matched += 1

    def _split_at_parents(self, pattern: str) -> tuple[str, Ignore | None]:
        """Returns the directories to start from, and a matcher for what is wanted below them."""
        above, pivot, below = pattern.partition("/./")
        if not pivot:
            above, below = ".", pattern
        if not has_wildcard(whole := os.fsencode(f"{above}/{below}")):
            _require(self._source, unescaped(clean(whole)))
        return above, None if below == "." else Ignore.of(["\\" * below.startswith("!") + below], "--parents")

    def _take_contents(self, top: _Visit, wanted: Ignore | None) -> None:
        pending, excluded = [top], self._excluded
        while pending:
            visit = pending.pop()
            for name, node in sorted((directory := visit.found.node.children or {}).items()):
                self._source.steps.spend()
                path = visit.path + os.fsdecode(name)
                inner = _Visit(f"{path}/", Lookup(directory, name, node), visit)
                is_wanted = not wanted or wanted.excludes(path)
                is_excluded = bool(excluded and excluded.excludes(path))
                if is_wanted and not is_excluded:
                    inner.copy = self._take(inner.found, self._copy_of(visit), name)
                if (
                    node.children
                    and (is_wanted or (wanted and wanted.may_match_within(path)))
                    and (not is_excluded or (excluded and excluded.may_except_within(path)))
                ):
                    pending.append(inner)

    def _copy_of(self, visit: _Visit) -> Directory:
        if visit.copy is None:
            assert visit.above
            visit.copy = self._take(visit.found, self._copy_of(visit.above), visit.found.name)
        assert visit.copy is not None
        return visit.copy

    def _take(self, found: Lookup, into: Directory, name: bytes) -> Directory | None:
        """Copies a node into `into`. Returns the copy's entries, if it is a directory."""
        self.tree.entries.spend()
        node = self._with_owner_and_mode(found.node)
        # Two names of one file stay linked. One name that is taken twice makes two files.
        if node.is_shared and (place := (id(found.parent), found.name)) not in self._taken:
            self._taken.add(place)
            node = self._linked.setdefault(found.node, node)
        else:
            node.is_shared = False
        put(into, name, node)
        return node.children

    def _with_owner_and_mode(self, original: Inode) -> Inode:
        node = replace(original) if self._selector.keeps_owners else replace(original, uid=0, gid=0)
        if (mode := self._selector.mode) is not None and node.kind is not MemberType.SYMLINK:
            is_directory = node.kind is MemberType.DIRECTORY
            node.mode = mode if isinstance(mode, int) else modes.changed(node.mode, mode, is_directory)
        return node


def _require(source: Tree, path: bytes) -> None:
    if not source.find(path, follow=False):
        raise BadArchive(f"there is no file or directory {quoted(path)} to copy")
