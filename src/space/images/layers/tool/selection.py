"""What a Dockerfile's COPY or ADD takes from a tree."""

from dataclasses import replace

from .compression import holds_tar
from .headers import Kind
from .limits import MAX_ENTRIES, Refusal, shown
from .patterns import Wildcard, has_wildcard, unescaped
from .reading import clean, members
from .spans import Scratch
from .stacking import add_all
from .tree import Directory, Found, Tree, put


def select(source: Tree, patterns: list[str], scratch: Scratch, *, unpack: bool) -> tuple[Tree, bool]:
    """Also whether it is a single file."""
    result = _Result()
    matches, is_file = 0, False
    for pattern in patterns:
        for path in _matches(source, pattern, scratch):
            found = source.find(path)
            assert found
            matches, is_file = matches + 1, False
            if found.node.children is not None:
                result.take_contents(found.node.children)
            elif unpack and found.node.kind is Kind.FILE and holds_tar(found.node.content):
                try:
                    add_all(result.tree, members(found.node.content, scratch))
                except Refusal as refusal:
                    raise Refusal(f"cannot unpack {shown(path)}: {refusal}") from None
            else:
                result.take(found, result.tree.top, path.rpartition(b"/")[2])
                is_file = True
    if not matches:
        raise Refusal(f"nothing matches {', '.join(map(shown, patterns[:8]))}")
    return result.tree, matches == 1 and is_file


def _matches(source: Tree, pattern: str, scratch: Scratch) -> list[bytes]:
    try:
        cleaned = clean(pattern.encode(errors="surrogateescape"))
    except UnicodeEncodeError:
        raise Refusal(f"{shown(pattern)} is not a valid pattern") from None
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
                raise Refusal(f"{shown(pattern)} matches more than the limit of {MAX_ENTRIES} entries")
    paths = [path for path in paths if (found := source.find(path)) and found.node.kind is not Kind.DEVICE]
    if not paths and not has_wildcard(cleaned):
        raise Refusal(f"there is no file or directory {shown(pattern)} to copy")
    return paths


class _Result:
    def __init__(self) -> None:
        self.tree = Tree()
        self._taken: set[tuple[int, bytes]] = set()

    def take(self, found: Found, into: Directory, name: bytes) -> None:
        self.tree.entries.spend()
        # Two names of one file stay linked. One name that is taken twice makes two files.
        if found.node.is_shared and (place := (id(found.parent), found.name)) not in self._taken:
            self._taken.add(place)
            put(into, name, found.node)
        else:
            put(into, name, replace(found.node, is_shared=False))

    def take_contents(self, directory: Directory) -> None:
        pending = [(directory, self.tree.top)]
        while pending:
            source, into = pending.pop()
            for name in sorted(source):
                self.take(Found(source, name, source[name]), into, name)
                if (children := source[name].children) and (copy := into[name].children) is not None:
                    pending.append((children, copy))
