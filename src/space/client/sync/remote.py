"""The sandbox's side of a synced directory. Nothing that it says is trusted."""

import errno
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from urllib.parse import urlencode

from space.client.http import Http
from space.client.sandboxes import path_of
from space.client.unpacking import INVALID_ON_WINDOWS
from space.guest.sync import copies, states
from space.guest.sync.copies import Copy
from space.guest.sync.states import States
from space.model.errors import GuestError
from space.model.limits import MAX_PATH_BYTES, MIB

_MAX_LIST_BYTES = 256 * MIB
_KINDS = (states.FILE, states.PROGRAM, states.LINK, states.UNREADABLE)
# Linux's numbers of those errors in writing a file that have others on macOS and Windows.
_ERRORS = {36: errno.ENAMETOOLONG, 40: errno.ELOOP, 122: errno.EDQUOT}


class RemoteDirectory:
    def __init__(self, http: Http, sandbox_id: str, path: str, user: str | None) -> None:
        self._http = http
        self._route = f"{path_of(sandbox_id)}/files/sync"
        self._where = {"path": path} | ({"user": user} if user else {})
        self._scan_id = ""

    async def scan(self, *, begins: bool, is_thorough: bool) -> tuple[int, States]:
        """Returns its count of syncs, and its states."""
        listing = bytearray()

        def keep(part: bytes) -> None:
            listing.extend(part)
            if len(listing) > _MAX_LIST_BYTES:
                raise GuestError(f"the sandbox's list of files exceeds {_MAX_LIST_BYTES // MIB} MiB")

        self._scan_id = os.urandom(16).hex()
        await self._download("scan", keep, scan_id=self._scan_id, begin=begins, thorough=is_thorough)
        return parse_scan(listing)

    async def send(self, wanted: list[Copy], take: Callable[[bytes], None]) -> None:
        await self._download("read", take, wanted=[{"path": each.path, "kind": each.kind} for each in wanted])

    async def receive(self, listed: list[Copy], stream: Iterable[bytes]) -> dict[int, int]:
        """Returns the error number of each copy that was not made. A repeat makes none twice."""
        url = f"{self._http.address.url}{self._route}?{urlencode(self._where, errors='surrogateescape')}"
        reply = await self._http.send("PUT", url, lambda: chain([copies.line(listed)], filter(None, stream)))
        return {each["index"]: _ERRORS.get(each["errno"], each["errno"]) for each in reply["failed"]}

    async def commit(self, count: int) -> None:
        """Raises Conflict if the sandbox may have lost, since the last scan, what was copied to it."""
        body = self._where | {"scan_id": self._scan_id, "count": count}
        await self._http.call("POST", f"{self._route}:commit", body)

    async def _download(self, verb: str, take: Callable[[bytes], None], **body: object) -> None:
        reply = await self._http.open(
            "POST", f"{self._http.address.url}{self._route}:{verb}", self._where | body
        )
        try:
            while part := await reply.read():
                take(part)
        finally:
            await reply.close()


def parse_scan(listing: bytes | bytearray) -> tuple[int, States]:
    found: States = {}
    with suppress(ValueError, TypeError, RecursionError, StopIteration):
        lines = (json.loads(line) for line in _lines(listing) if line != b"\n")
        count = next(lines)
        for path, state in lines:
            if not (isinstance(path, str) and isinstance(state, str) and len(found) < states.MAX_ENTRIES):
                raise ValueError
            parent, _, name = path.rpartition("/")
            if name in ("", ".", "..") or (path != name and parent not in found) or not _is_state(state):
                raise ValueError
            if path.count("/") >= states.MAX_DEPTH:  # No scan goes there, and a plan of it could take hours.
                raise ValueError
            found[path] = state if _can_name(path) else f"{states.UNREADABLE}this system has no such names"
        if type(count) is int and 0 <= count < 2**62:
            return count, found
    raise GuestError("the sandbox's list of files is damaged")


def _lines(listing: bytes | bytearray) -> Iterator[bytes | bytearray]:
    start = 0
    while start < len(listing):
        yield listing[start : (start := listing.index(b"\n", start, start + 16 * MAX_PATH_BYTES) + 1)]


def _is_state(state: str) -> bool:
    return state in (states.DIRECTORY, states.SPECIAL) or state.startswith(_KINDS)


def _can_name(path: str) -> bool:
    if os.name == "nt" and INVALID_ON_WINDOWS.search(path.rpartition("/")[2]):
        return False
    return copies.is_relative(path) and len(os.fsencode(path)) < MAX_PATH_BYTES
