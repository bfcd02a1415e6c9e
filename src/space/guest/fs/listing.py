"""The call that lists a directory, a page at a time."""

import heapq
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from space.guest.fs.entries import describe
from space.guest.fs.host_connection import HostConnection
from space.guest.fs.registry import handles
from space.guest.protocol import MAX_LISTED_FILES, OK, FileOp, Message, to_wire

_MAX_PAGE_BYTES = 16 * 1024 * 1024


@handles(FileOp.LIST)
def list_directory(
    host: HostConnection,
    path: str,
    depth: int,
    with_details: bool,
    limit: int = MAX_LISTED_FILES,
    after: str | None = None,
    **_: object,
) -> Message:
    """`after` is the last entry of the previous page, relative to `path`. It need not exist any more."""
    top, page, room = Path(path).absolute(), list[Message](), _MAX_PAGE_BYTES
    last = top
    with host.heartbeats():
        for found, entry in _walk(top, depth, after.split("/") if after else [], with_details):
            if len(page) == limit or (room := room - len(json.dumps(entry))) < 0:
                page.append({"type": "more", "after": to_wire(str(last.relative_to(top)))})
                break
            page.append(entry)
            last = found
    host.queue(*page)
    return OK


def _walk(
    directory: Path, depth: int, after: list[str], with_details: bool
) -> Iterator[tuple[Path, Message]]:
    """Yields each entry in order of name, and after a directory its own entries."""
    if after and depth > 1:
        with suppress(FileNotFoundError, PermissionError):
            if describe(resumed := directory / after[0], False)["file_type"] == "directory":
                yield from _walk(resumed, depth - 1, after[1:], with_details)
    for name in _names(directory, after[0] if after else ""):
        with suppress(FileNotFoundError, PermissionError):
            entry = describe(path := directory / name, with_details)
            yield path, entry
            if depth > 1 and entry["file_type"] == "directory":
                yield from _walk(path, depth - 1, [], with_details)


def _names(directory: Path, after: str) -> Iterator[str]:
    """Holds only a page of them at a time. All of a huge directory would fill the guest's memory."""
    while True:
        with os.scandir(directory) as found:
            names = heapq.nsmallest(MAX_LISTED_FILES + 1, (each.name for each in found if each.name > after))
        yield from names
        if len(names) <= MAX_LISTED_FILES:
            return
        after = names[-1]
