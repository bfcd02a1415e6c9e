"""Parses the files out of an upload's body as it streams in."""

import asyncio
import re
import zlib
from collections import deque
from collections.abc import AsyncIterator

from fastapi import Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from space.api.e2b.requests import unsupported
from space.model.errors import InvalidRequest
from space.model.limits import MIB

_MAX_OTHER_PARTS = 100
_MAX_PART_HEAD_BYTES = 32 * 1024

File = tuple[str | None, AsyncIterator[bytes]]
"""A file's name, if the body gives one, and its data, which must be read before the next file."""


async def files_in(request: Request) -> AsyncIterator[File]:
    body = _decode_body(request)
    media_type, options = parse_options_header(request.headers.get("content-type"))
    if media_type.lower() != b"multipart/form-data":
        yield None, body
        return
    if not options.get(b"boundary"):
        raise InvalidRequest("the Content-Type names no boundary")
    parts, others = _Parts(body, options[b"boundary"]), 0
    while (head := await parts.next_head()) is not None:
        if re.search(r'(?i)[; ]name="?file("|;|$)', head):
            yield _filename(head, request.headers.get("user-agent", "")), parts.data()
        elif (others := others + 1) > _MAX_OTHER_PARTS:
            raise InvalidRequest(f"the body has more than {_MAX_OTHER_PARTS} parts that are not named file")


def _filename(head: str, user_agent: str) -> str | None:
    """Returns the whole filename, since it is a path.

    No client escapes a percent sign, so only the three escapes of the HTML standard are taken as such.
    Browsers and JavaScript do not escape a backslash. Others do, and Go also puts one before a quote.
    """
    if not (match := re.search(r'(?i)[; ]filename="((?:\\"(?!;)|[^"])*)"', head)):
        return None
    name = match[1] if re.search("(?i)js|mozilla|node", user_agent) else re.sub(r'\\(["\\])', r"\1", match[1])
    return re.sub("%(22|0A|0D)", lambda escape: chr(int(escape[1], 16)), name)


async def _decode_body(request: Request) -> AsyncIterator[bytes]:
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding not in ("identity", "gzip"):
        raise unsupported("a Content-Encoding other than gzip")
    inflater = zlib.decompressobj(wbits=31)
    async for part in request.stream():
        if encoding == "identity":
            yield part
        while part and encoding == "gzip":
            inflater = zlib.decompressobj(wbits=31) if inflater.eof else inflater
            try:
                yield inflater.decompress(part, MIB)
            except zlib.error:
                raise InvalidRequest("the body is not valid gzip") from None
            part = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            await asyncio.sleep(0)
    if encoding == "gzip" and not inflater.eof:
        raise InvalidRequest("the gzip body is cut short")


class _Parts:
    def __init__(self, body: AsyncIterator[bytes], boundary: bytes) -> None:
        self._body = body
        # A part's headers, then its data, then None.
        self._events: deque[str | bytes | None] = deque()
        self._head = b""
        self._has_ended = False
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_value": self._on_header_value,
                    "on_header_end": lambda: self._on_header_value(b";", 0, 1),
                    "on_headers_finished": self._on_head,
                    "on_part_data": lambda data, start, end: self._events.append(bytes(data[start:end])),
                    "on_part_end": lambda: self._events.append(None),
                    "on_end": self._on_end,
                },
            )
        except FormParserError:
            raise InvalidRequest("the Content-Type's boundary is not valid") from None

    async def next_head(self) -> str | None:
        while await self._has_more():
            if isinstance(event := self._events.popleft(), str):
                return event
        return None

    async def data(self) -> AsyncIterator[bytes]:
        while await self._has_more() and isinstance(event := self._events.popleft(), bytes):
            yield event

    async def _has_more(self) -> bool:
        while not self._events and not self._has_ended:
            if (part := await anext(self._body, None)) is None:
                raise InvalidRequest("the multipart body is cut short")
            try:
                self._parser.write(part)
            except FormParserError:
                raise InvalidRequest("the body is not valid multipart") from None
        return bool(self._events)

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._head += data[start:end]
        if len(self._head) > _MAX_PART_HEAD_BYTES:
            raise InvalidRequest(f"a part's headers exceed {_MAX_PART_HEAD_BYTES} bytes")

    def _on_head(self) -> None:
        self._events.append(self._head.decode(errors="surrogateescape"))
        self._head = b""

    def _on_end(self) -> None:
        self._has_ended = True
