"""Masks secrets that a server echoes, so that they never reach the guest."""

import asyncio
import re
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator

MAX_HOLD_S = 0.5
"""How long a body's last bytes wait for the origin to send more."""

_MAX_START_BYTES = 16
_PRINTABLE = bytes(range(0x20, 0x7F))
_CHUNK_BYTES = 256 * 1024
_CHARSET = re.compile(rb"""charset\s*=[\s"']*([^\s"';,]+)""")
# Charsets that encode ASCII as itself. UTF-16, UTF-7 and EBCDIC do not.
_ASCII_COMPATIBLE = re.compile(
    rb"utf[-_]?8.*|(us-)?ascii|iso[-_]?8859.*|latin-?\d+|(windows|cp)-?(125\d|874|93[26]|949|950|31j)"
    rb"|gb.*|big5.*|shift.jis|(x-)?sjis|euc.*|ks_c.*|koi8.*|tis-620|binary|none"
)


class Unmaskable(Exception):
    """A body that cannot be read, and so cannot be passed on."""


class Mask:
    """Replaces each of the given strings with as many asterisks, so that lengths and framing stay valid."""

    def __init__(self, texts: Iterable[bytes]) -> None:
        self._texts = list(texts)
        self.overlap = max(map(len, self._texts)) - 1
        self.alphabet = bytes({*_PRINTABLE, *b"".join(self._texts)})

    def apply(self, data: bytes, masked_start: bytes = b"") -> bytes:
        """Searches `data` as it came, since one string may contain or overlap another.

        `masked_start` is the start of `data` as an earlier call masked it.
        """
        masked = masked_start + data[len(masked_start) :]
        for text in self._texts:
            if text in data:
                # Merged as integers, since a loop over the matches would be slow for a body full of them.
                original, asterisks, changes = int.from_bytes(data), b"*" * len(text), 0
                # From both ends: in a text that repeats itself, one match can hide the start of the next.
                for version in (masked, data.replace(text, asterisks), asterisks.join(data.rsplit(text))):
                    changes |= original ^ int.from_bytes(version)
                masked = (original ^ changes).to_bytes(len(data))
        return masked

    def find_begun(self, data: bytes) -> int:
        """Returns where the first string begins that more data could complete, or else the length of `data`.

        It compares only each string's start, which is at most a quarter of it. A guest can tell a match by
        the delay, and if every character counted, it could guess them all one at a time.
        """
        places = (
            data.find(text[: min(len(text) // 4, _MAX_START_BYTES)], max(len(data) - len(text) + 1, 0))
            for text in self._texts
        )
        return min((place for place in places if place >= 0), default=len(data))


Framing = Callable[[bytes], int | None]
"""Returns the size of the message that starts with these bytes, or None if it needs more of them."""


def grpc_message(start: bytes) -> int | None:
    return 5 + int.from_bytes(start[1:5]) if len(start) >= 5 else None


def websocket_frame(start: bytes) -> int | None:
    size = start[1] & 0x7F if len(start) >= 2 else 0
    head = 2 + {126: 2, 127: 8}.get(size, 0)
    return head + (int.from_bytes(start[2:head]) if head > 2 else size) if len(start) >= head else None


class StreamMasker:
    """Masks across the pieces of a body, by holding back whatever could be a secret's start.

    `feed` does not compare that with the secret, since the delay would tell a guest whether it had guessed
    the first characters.
    """

    def __init__(self, mask: Mask, framing: Framing | None = None) -> None:
        self._mask = mask
        self._framing = framing
        self._held = b""
        self._held_unmasked = b""
        self._released_bytes = 0
        """The part of what is held that has been let out, and is kept only to recognize a secret's rest."""
        self._head = b""
        self._left_bytes = 0

    def feed(self, data: bytes) -> bytes:
        unmasked = self._held_unmasked + data
        masked = self._mask.apply(unmasked, self._held)
        # A secret is one line, so a line's end lets out all that came before it.
        held_bytes = len(tail := masked[-self._mask.overlap :]) - len(tail.rstrip(self._mask.alphabet))
        if self._framing:
            held_bytes = min(held_bytes, self._since_message_end(data, self._framing))
        end = len(masked) - held_bytes
        self._held, self._held_unmasked = masked[end:], unmasked[end:]
        start, self._released_bytes = self._released_bytes, max(self._released_bytes - end, 0)
        return masked[start:end]

    @property
    def held_bytes(self) -> int:
        return len(self._held) - self._released_bytes

    def release(self) -> bytes:
        """Lets out what is held, up to where a secret has begun. Less than a quarter of one gets out."""
        start = self._released_bytes
        self._released_bytes = max(start, self._mask.find_begun(self._held_unmasked))
        return self._held[start : self._released_bytes]

    def finish(self) -> bytes:
        return self._held[self._released_bytes :]

    def _since_message_end(self, data: bytes, framing: Framing) -> int:
        at, ended_at = 0, -len(self._held)
        while at < len(data):
            if self._left_bytes:
                step = min(self._left_bytes, len(data) - at)
                at, self._left_bytes = at + step, self._left_bytes - step
            else:
                at, self._head = at + 1, self._head + data[at : at + 1]
                if (size := framing(self._head)) is not None:
                    self._head, self._left_bytes = b"", size - len(self._head)
            if not self._left_bytes and not self._head:
                ended_at = at
        return len(data) - ended_at


async def masked(
    read: Callable[[], Awaitable[bytes]], mask: Mask, *, inflate: bool = False, framing: Framing | None = None
) -> AsyncIterator[bytes]:
    """Yields what `read` returns, masked, until it returns b"". Cancelling `read` must lose no data."""
    stream, inflater = StreamMasker(mask, framing), _Inflater()
    # Only the time in `read` counts. The guest can make the rest as long as it likes.
    left_s: float | None = None
    while True:
        began = time.monotonic()
        if (data := await _read_within(read, left_s)) == b"":
            break
        if data is None:
            left_s = None
            if released := stream.release():
                yield released
            continue
        left_s = left_s and left_s - (time.monotonic() - began)
        for piece in inflater.feed(data) if inflate else [data]:
            if passed := stream.feed(piece):
                yield passed
            if left_s is None or stream.held_bytes <= len(piece):
                left_s = MAX_HOLD_S if stream.held_bytes else None
            await asyncio.sleep(0)
    if inflater.is_incomplete:
        raise Unmaskable
    if rest := stream.finish():
        yield rest


async def _read_within(read: Callable[[], Awaitable[bytes]], timeout_s: float | None) -> bytes | None:
    try:
        async with asyncio.timeout(timeout_s) as timeout:
            return await read()
    except TimeoutError:
        if not timeout.expired():  # The connection's own.
            raise
        return None


def is_compressed(encodings: list[bytes]) -> bool:
    """Takes the values of Content-Encoding. Raises Unmaskable for one that cannot be inflated."""
    named = [
        name for name in re.split(rb"[,\s]+", b",".join(encodings).lower()) if name not in (b"", b"identity")
    ]
    if named not in ([], [b"gzip"], [b"x-gzip"], [b"deflate"]):
        raise Unmaskable
    return bool(named)


def require_ascii_charset(content_types: list[bytes]) -> None:
    """Raises Unmaskable unless the charset is ASCII-compatible. A request can often pick it."""
    if not all(map(_ASCII_COMPATIBLE.fullmatch, _CHARSET.findall(b",".join(content_types).lower()))):
        raise Unmaskable


class _Inflater:
    def __init__(self) -> None:
        self.is_incomplete = False
        self._state = zlib.decompressobj(32 + zlib.MAX_WBITS)

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Inflates in bounded chunks, since a small input can expand enormously."""
        while True:
            if self._state.eof and data:
                self._state = zlib.decompressobj(32 + zlib.MAX_WBITS)
            try:
                piece = self._state.decompress(data, _CHUNK_BYTES)
            except zlib.error:
                raise Unmaskable from None
            data = self._state.unused_data if self._state.eof else self._state.unconsumed_tail
            self.is_incomplete = not self._state.eof
            yield piece
            if not data and (len(piece) < _CHUNK_BYTES or self._state.eof):
                return
