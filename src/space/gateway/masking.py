"""Keeps a secret that a server echoes out of the guest."""

import asyncio
import re
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator

# The same for every ending, or the delay would tell a guest whether its guess was the secret's start.
HELD_FOR_S = 0.05

_STEP_BYTES = 256 * 1024


class Unmaskable(Exception):
    """A body that cannot be read, and so cannot be passed on."""


class Mask:
    """Replaces each of some texts by as many asterisks, so that lengths and frames stay true."""

    def __init__(self, texts: Iterable[bytes]) -> None:
        self._texts = sorted(texts, key=len, reverse=True)
        self.overlap = len(self._texts[0]) - 1

    def apply(self, data: bytes) -> bytes:
        for text in self._texts:
            data = data.replace(text, b"*" * len(text))
        return data


class Stream:
    """Masks across the pieces of a body, by holding back the end of each."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        self._passed = b""
        self._held = b""

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def feed(self, data: bytes) -> bytes:
        masked = self._mask.apply(self._passed + self._held + data)[len(self._passed) :]
        cut = max(len(masked) - self._mask.overlap, 0)
        self._held = masked[cut:]
        return self._pass(masked[:cut])

    def flush(self) -> bytes:
        """If what it lets go turns out to start a secret, the rest is still masked."""
        held, self._held = self._held, b""
        return self._pass(held)

    def _pass(self, data: bytes) -> bytes:
        self._passed = (self._passed + data[-self._mask.overlap :])[-self._mask.overlap :]
        return data


async def masked(read: Callable[[], Awaitable[bytes]], mask: Mask, *, inflate: bool) -> AsyncIterator[bytes]:
    """What `read` gives until it gives nothing. `read` must be safe to cancel."""
    stream, inflater = Stream(mask), _Inflater()
    while True:
        try:
            async with asyncio.timeout(HELD_FOR_S if stream.is_holding else None):
                data = await read()
        except TimeoutError:
            yield stream.flush()
            continue
        if not data:
            break
        for piece in inflater.feed(data) if inflate else [data]:
            if passed := stream.feed(piece):
                yield passed
            await asyncio.sleep(0)
    if rest := stream.flush():
        yield rest


def is_compressed(encodings: list[bytes]) -> bool:
    """From the values of Content-Encoding."""
    named = [
        name for name in re.split(rb"[,\s]+", b",".join(encodings).lower()) if name not in (b"", b"identity")
    ]
    if named not in ([], [b"gzip"], [b"x-gzip"], [b"deflate"]):
        raise Unmaskable
    return bool(named)


class _Inflater:
    def __init__(self) -> None:
        self._state = zlib.decompressobj(32 + zlib.MAX_WBITS)

    def feed(self, data: bytes) -> Iterator[bytes]:
        """In steps, since a little may inflate to a lot."""
        while True:
            if self._state.eof and data:
                self._state = zlib.decompressobj(32 + zlib.MAX_WBITS)
            try:
                piece = self._state.decompress(data, _STEP_BYTES)
            except zlib.error:
                raise Unmaskable from None
            data = self._state.unused_data if self._state.eof else self._state.unconsumed_tail
            yield piece
            if not data and (len(piece) < _STEP_BYTES or self._state.eof):
                return
