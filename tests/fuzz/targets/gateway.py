"""What passes between a guest and a server outside."""

import asyncio
import gzip
import ssl
import zlib
from bisect import bisect
from contextlib import suppress
from itertools import accumulate
from unittest.mock import patch

from space.gateway import client_hello as hello
from space.gateway import masking
from tests.fuzz.targets.table import in_pieces, target

_SECRET = b"s3cr3t-s3cr3t"
_STARS = b"*" * len(_SECRET)


def _client_hello():
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.set_alpn_protocols(["h2", "http/1.1"])
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="example.com").do_handshake()
    return sent.read()


@target(_client_hello())
def client_hello(data):
    with suppress(ValueError):
        found = hello.parse(data)
        assert isinstance(found, hello.ClientHello) or len(data) < found <= hello.MAX_BYTES
        return found


@target(b"\x03a " + _SECRET + b"\n" + _SECRET * 2)
def masks(data):
    """However a body is cut, no secret comes out of it, and its length stays."""
    stream, size = masking.StreamMasker(masking.Mask([_SECRET])), int.from_bytes(data[:1]) + 1
    passed = b"".join(stream.feed(data[at : at + size]) for at in range(0, len(data), size)) + stream.finish()
    assert (_SECRET in passed, len(passed)) == (False, len(data))
    return passed


def _masked(data, size, **options):
    pieces = iter(in_pieces(data, size))

    async def read():
        return next(pieces, b"")

    async def collect():
        return b"".join([each async for each in masking.masked(read, masking.Mask([_SECRET]), **options)])

    return asyncio.run(collect())


def _websocket_frame(payload, width):
    """`width` is the least number of bytes that the length is to be spread over."""
    if width == 0 and len(payload) < 126:
        return bytes([0x82, len(payload)]) + payload
    size = b"\x7e" + len(payload).to_bytes(2) if width <= 2 else b"\x7f" + len(payload).to_bytes(8)
    return b"\x82" + size + payload


@target(b"\x02a $\xff\xff$$ s3cr\xff" + b"b" * 120 + b"$", b"\x40$\xffa$b")
def framed_masks(data):
    """However messages are cut, each comes out as soon as it is whole, and without the secret."""
    size, payloads = int.from_bytes(data[:1]) + 1, data[1:1024].replace(b"$", _SECRET).split(b"\xff")
    for framing, messages in (
        (masking.grpc_message, [len(each).to_bytes(5) + each for each in payloads]),
        *(
            (masking.websocket_frame, [_websocket_frame(each, width) for each in payloads])
            for width in (0, 2, 8)
        ),
    ):
        sent, ends = b"".join(messages), [0, *accumulate(map(len, messages))]
        stream, passed, fed = masking.StreamMasker(masking.Mask([_SECRET]), framing), b"", 0
        for piece in in_pieces(sent, size):
            passed, fed = passed + stream.feed(piece), fed + len(piece)
            assert len(passed) >= ends[bisect(ends, fed) - 1]
        assert passed == sent.replace(_SECRET, _STARS)
        # Frames that make no sense lose nothing.
        stream = masking.StreamMasker(masking.Mask([_SECRET]), framing)
        assert len(b"".join(map(stream.feed, in_pieces(data, size))) + stream.finish()) == len(data)
    return payloads


def _inflated(data):
    """All at once, or None if it is corrupt or cut short."""
    whole = b""
    while data:
        state = zlib.decompressobj(32 + zlib.MAX_WBITS)
        try:
            whole += state.decompress(data)
        except zlib.error:
            return None
        if not state.eof:
            return None
        data = state.unused_data
    return whole


@target(
    b"\x02" + gzip.compress(b"a" * 59 + _SECRET[:5], mtime=0) + gzip.compress(_SECRET[5:], mtime=0),
    b"\xff" + zlib.compress(_SECRET * 20),
)
def inflated_masks(data):
    """However a compressed body is cut, it comes out whole and without the secret, or is refused."""
    size, body = int.from_bytes(data[:1]) + 1, data[1:512]
    # A changed stream seldom passes its checksum, so the input is also taken as what to compress.
    plain = body.replace(b"$", _SECRET)
    members = gzip.compress(plain[:size], mtime=0) + zlib.compress(plain[size:])
    for sent in (members, body):
        passed, whole = None, _inflated(sent)
        with patch.object(masking, "_CHUNK_BYTES", 64), suppress(masking.Unmaskable):
            passed = _masked(sent, size, inflate=True)
        assert passed == (whole and whole.replace(_SECRET, _STARS))
    return passed
