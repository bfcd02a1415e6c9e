"""The calls that look at commands and their output. They hold up no command, and take nothing from a reader.

A command's output has byte offsets. They run through both streams, and then through its background log.
"""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from space.guest.process.output import Piece
from space.guest.process.processes import GuestProcess, Processes
from space.guest.protocol import (
    LISTED_ID_PREFIX,
    MAX_CHUNK_BYTES,
    MAX_PAGE_BYTES,
    MAX_PAGE_PIECES,
    MAX_TAIL_PIECES,
    OK,
    TAIL_BYTES,
    FrameKind,
    Message,
    encode_message,
    encode_output,
)

# The agent serves nothing else while it reads. A tail has at most this many, even of single bytes.
_MAX_WRITES = TAIL_BYTES
_CHECK_BACKGROUND_EVERY_S = 0.2


class History:
    def __init__(self, processes: Processes) -> None:
        self._processes = processes

    async def list_commands(
        self,
        to_host: asyncio.StreamWriter,
        before: str | None,
        limit: int,
        since: float | None,
        only_running: bool,
        with_tails: bool,
        **_: object,
    ) -> Message:
        """Sends the commands newest first, each after the end of its output if that is wanted."""
        wanted = (
            process
            for process in reversed(self._processes.started())
            if process.id.startswith(LISTED_ID_PREFIX)
            and (not before or process.id < before)
            and not (only_running and process.exit)
            and (since is None or _was_active_since(process, since))
        )
        for process in list(islice(wanted, limit)):
            entry = _describe(process)
            if with_tails:
                tail = _read(process, -TAIL_BYTES, entry["output_bytes"], _MAX_WRITES)
                to_host.write(_encode(tail[-MAX_TAIL_PIECES:]))
            to_host.write(encode_message(entry))
            await to_host.drain()
        return OK

    async def get_command(
        self, to_host: asyncio.StreamWriter, process_id: str, offset: int | None, wait_s: float, **_: object
    ) -> Message:
        """Waits for the command's end. With an offset, it waits for output from there on, and sends it."""
        process = self._processes.find(process_id)
        await process.wait_started()
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                await (process.log.wait_closed() if offset is None else _wait_output(process, offset))
        entry = _describe(process)
        if offset is not None:
            to_host.write(_encode(_read(process, offset, entry["output_bytes"], MAX_PAGE_PIECES)))
        return entry

    async def list_background(
        self, to_host: asyncio.StreamWriter, after_pid: int, limit: int, **_: object
    ) -> Message:
        for entry in self._processes.leftovers.describe(after_pid, limit):
            to_host.write(encode_message(entry))
            await to_host.drain()
        return OK

    async def signal_background(self, pid: int, signal: int, **_: object) -> Message:
        await self._processes.leftovers.signal(pid, signal)
        return OK


def _describe(process: GuestProcess) -> Message:
    return process.describe() | {
        "type": "command",
        "note": "",  # It may have the command's variables.
        "started_at": process.requested_at,
        "has_terminal": process.has_terminal,
        "is_inherited": process.is_inherited,
        "output_bytes": _size(process),
        "is_output_complete": _is_complete(process),
    }


def _size(process: GuestProcess) -> int:
    return process.log.size_bytes + (process.background.size_bytes() if process.background else 0)


def _is_complete(process: GuestProcess) -> bool:
    return bool(process.exit and (not process.background or process.background.closed_at))


def _was_active_since(process: GuestProcess, since: float) -> bool:
    if not process.exit:
        return True
    closed_at = process.background.closed_at if process.background else process.exit["ended_at"]
    return closed_at is None or closed_at >= since


async def _wait_output(process: GuestProcess, offset: int) -> None:
    offset = max(offset, 0)
    await process.log.wait_closed(or_beyond=offset)
    while _size(process) == offset and not _is_complete(process):  # noqa: ASYNC110
        await asyncio.sleep(_CHECK_BACKGROUND_EVERY_S)


def _read(process: GuestProcess, offset: int, size: int, max_pieces: int) -> list[Piece]:
    """Returns a page of the output up to `size`. A negative offset counts from there."""
    start = offset if offset >= 0 else max(size + offset, 0)
    joined: list[tuple[FrameKind, int, bytearray]] = []
    room, end = MAX_PAGE_BYTES, None
    for kind, at, data in islice(_pieces(process, start, size), _MAX_WRITES):
        data = data[:room]
        if at == end and kind is joined[-1][0] and len(joined[-1][2]) + len(data) <= MAX_CHUNK_BYTES:
            joined[-1][2].extend(data)
        elif len(joined) < max_pieces:
            joined.append((kind, at, bytearray(data)))
        else:
            break
        room, end = room - len(data), at + len(data)
        if not room:
            break
    return [Piece(kind, at, bytes(data)) for kind, at, data in joined]


def _pieces(process: GuestProcess, start: int, size: int) -> Iterator[Piece]:
    yield from process.log.pieces_from(start)
    own_size = process.log.size_bytes
    for at in range(max(start, own_size), size, MAX_CHUNK_BYTES):
        assert process.background
        if not (data := process.background.read(at - own_size, min(size - at, MAX_CHUNK_BYTES))):
            return
        yield Piece(FrameKind.STDOUT, at, data)


def _encode(pieces: Iterable[Piece]) -> bytes:
    """Each frame has the piece's offset in place of an event id."""
    return b"".join(encode_output(*piece) for piece in pieces)
