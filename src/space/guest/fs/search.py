"""The calls that find files by name and lines by content."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from space.guest.file_limits import MAX_SKIPPED_PATHS
from space.guest.fs import bounded, mounts, text
from space.guest.fs.entries import describe
from space.guest.fs.host_connection import HostConnection
from space.guest.fs.line_search import Line, LineSearch
from space.guest.fs.registry import handles
from space.guest.fs.tree_walk import Found, Skipped, TreeWalk
from space.guest.patterns.exclusions import Exclusions
from space.guest.patterns.globs import Globs
from space.guest.patterns.wildcards import PatternError
from space.guest.protocol import CallError, FileOp, Message, to_wire


@handles(FileOp.GLOB)
def glob_paths(host: HostConnection, path: str, pattern: str, timeout_s: float, **options: Any) -> Message:
    top = "/" if pattern.startswith("/") else str(Path(path).absolute())
    os.scandir(top).close()
    return bounded.run(host, lambda: find_paths(top, pattern, **options), timeout_s)


@handles(FileOp.GREP)
def grep(host: HostConnection, path: str, timeout_s: float, **options: Any) -> Message:
    if Path(top := str(Path(path).absolute())).is_dir():
        os.scandir(top).close()
    else:
        text.require_regular_path(top)
        next(text.read_blocks(top, 0), None)  # What a walk would pass over is an error here.
    return bounded.run(host, lambda: find_lines(top, **options), timeout_s)


def find_paths(
    top: str,
    pattern: str,
    hidden: bool,
    files_only: bool,
    exclude: list[str],
    gitignore: bool,
    limit: int,
    **_: object,
) -> Iterator[Message]:
    with _blaming("pattern"):
        globs = Globs([pattern], hidden=hidden)
    omissions = _Omissions()
    for found in _walk(top, globs, exclude, gitignore):
        if isinstance(found, Skipped):
            yield from omissions.add(found)
        elif found.is_file or not files_only:
            try:
                entry = describe(Path(found.path), with_details=False)
            except OSError as error:
                yield from omissions.add_error(found.path, error)
                continue
            if (limit := limit - 1) < 0:
                yield bounded.stopped("limit")
                break
            yield entry
    yield omissions.counts()


def find_lines(
    top: str,
    pattern: str,
    literal: bool,
    ignore_case: bool,
    context: int,
    glob: list[str],
    exclude: list[str],
    gitignore: bool,
    limit: int,
    max_per_file: int | None,
    **_: object,
) -> Iterator[Message]:
    with _blaming("pattern"):
        search = LineSearch(pattern, literal=literal, ignore_case=ignore_case, context=context)
    with _blaming("glob"):
        # As in ripgrep, a glob that starts with ! leaves files out.
        exclude = [*(each[1:] for each in glob if each.startswith("!")), *exclude]
        included = [each + "**" * each.endswith("/") for each in glob if not each.startswith("!")]
        wanted = Globs(included or ["*"], hidden=True, at_any_depth=True)
    omissions = _Omissions()
    for found in _walk(top, wanted, exclude, gitignore) if Path(top).is_dir() else [Found(top, True)]:
        if isinstance(found, Skipped):
            yield from omissions.add(found)
        elif found.is_file:
            for message in _search_file(search, found.path, context, limit, max_per_file, omissions):
                limit -= message.get("is_match", False)
                yield message
                if message["type"] == "stopped":
                    yield omissions.counts()
                    return
    yield omissions.counts()


class _Omissions:
    """Names the first paths that could not be searched, and counts all."""

    def __init__(self) -> None:
        self.binary_files = 0
        self._skipped = 0

    def add(self, skipped: Skipped) -> Iterator[Message]:
        self._skipped += 1
        if self._skipped <= MAX_SKIPPED_PATHS:
            reason = skipped.reason[-300:].encode(errors="backslashreplace").decode()
            yield {"type": "skipped", "path": to_wire(skipped.path), "reason": reason}

    def add_error(self, path: str, error: Exception) -> Iterator[Message]:
        if not isinstance(error, FileNotFoundError):  # It has been removed since it was listed.
            yield from self.add(Skipped.of(path, error))

    def counts(self) -> Message:
        return {"type": "omissions", "skipped": self._skipped, "binary_files": self.binary_files}


def _search_file(
    search: LineSearch, path: str, context: int, limit: int, max_per_file: int | None, omissions: _Omissions
) -> Iterator[Message]:
    """After `limit` matches it goes on looking, and reports that it has stopped if there is another."""
    matches = shown_until = 0
    try:
        for line in search.search(path):
            if matches == max_per_file and line.line_number > shown_until:
                return
            if not isinstance(line, Line):
                yield from omissions.add(Skipped(path, f"line {line.line_number} is too long to search"))
            elif line.is_match and matches == max_per_file:
                return
            elif line.is_match and matches == limit:
                yield bounded.stopped("limit")
                return
            elif matches < limit or line.line_number <= shown_until:
                if line.is_match:
                    matches, shown_until = matches + 1, line.line_number + context
                yield {"type": "line", "path": to_wire(path), **line._asdict()}
                if matches == max_per_file and line.line_number == shown_until:
                    return
    except text.BinaryFile:
        omissions.binary_files += 1
    except MemoryError:
        yield from omissions.add(Skipped(path, "searching it takes too much memory"))
    except (OSError, CallError) as error:
        yield from omissions.add_error(path, error)


def _walk(top: str, globs: Globs, exclude: list[str], gitignore: bool) -> Iterable[Found | Skipped]:
    try:
        with _blaming("exclude"):
            exclusions = Exclusions(Path(top), exclude, gitignore)
    except OSError as error:
        raise CallError("invalid_request", f"{error.filename}: {error.strerror}") from None
    return TreeWalk(top, globs, exclusions, set(map(str, mounts.system_points())), skips_git=gitignore)


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except PatternError as error:
        raise CallError("invalid_request", str(error), field=field) from None
