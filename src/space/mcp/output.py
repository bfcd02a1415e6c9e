"""Output that is too long for a model: its head and tail are shown, and the rest is left in the sandbox."""

import secrets
from codecs import getincrementaldecoder

from space.client.files import AsyncFiles
from space.model.errors import SpaceError
from space.model.limits import MIB

MAX_SAVED_BYTES = 16 * MIB
"""A guest chooses how much it writes, and all that is to be saved passes through this process's memory."""


def scratch_path(suffix: str) -> str:
    return f"/tmp/space-mcp-{secrets.token_hex(4)}.{suffix}"


def whole_characters(data: bytes) -> bytes:
    """Drops an incomplete UTF-8 character at the end."""
    decoder = getincrementaldecoder("utf-8")("replace")
    decoder.decode(data)
    return data[: len(data) - len(decoder.getstate()[0])]


class Capture:
    def __init__(self, max_shown_bytes: int, data: bytes = b"") -> None:
        self.size_bytes = 0
        self._max_shown_bytes = max_shown_bytes
        self._start = bytearray()
        self._tail = b""
        self.add(data)

    def add(self, data: bytes) -> None:
        self.size_bytes += len(data)
        self._start += data[: MAX_SAVED_BYTES - len(self._start)]
        self._tail = (self._tail + data)[-(self._max_shown_bytes // 2) :]

    async def shown(self, files: AsyncFiles) -> str:
        if self.size_bytes <= self._max_shown_bytes:
            return self._start.decode(errors="replace")
        head = whole_characters(bytes(self._start[: self._max_shown_bytes // 2]))
        tail = self._tail[:3].lstrip(bytes(range(0x80, 0xC0))) + self._tail[3:]
        left_out = f"{self.size_bytes - len(head) - len(tail)} of {self.size_bytes} bytes are left out here"
        note = f"[{left_out}. {await self._save(files, len(head))}]"
        return f"{head.decode(errors='replace')}\n{note}\n{tail.decode(errors='replace')}"

    async def _save(self, files: AsyncFiles, offset: int) -> str:
        path = scratch_path("txt")
        try:
            await files.write(path, bytes(self._start))
        except SpaceError as error:
            return f"They could not be saved ({error.message}); run it again with less output."
        saved = (
            "All of it is"
            if self.size_bytes == len(self._start)
            else f"Its first {len(self._start)} bytes are"
        )
        return f"{saved} in {path} in this sandbox: search that, or call read_file with offset={offset}."
