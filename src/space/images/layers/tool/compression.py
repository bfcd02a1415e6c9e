"""Recognises compression by content, and undoes it a bounded piece at a time."""

import bz2
import lzma
import re
import subprocess
import threading
import zlib
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import IO, Any

from .headers import BLOCK, is_header
from .limits import MAX_WINDOW_BYTES, BadArchive, format_size
from .spans import CHUNK_BYTES, FileSpan, Scratch

Pieces = Generator[bytes, None, None]

_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # A frame, or a skippable one.
_DECODERS: dict[bytes, tuple[str, Callable[[], Any]]] = {
    b"\x1f\x8b\x08": ("gzip", lambda: zlib.decompressobj(16 + zlib.MAX_WBITS)),
    b"\xfd7zXZ\x00": ("xz", lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ, MAX_WINDOW_BYTES)),
    b"BZh": ("bzip2", bz2.BZ2Decompressor),
}


def decompressed(span: FileSpan, scratch: Scratch) -> FileSpan:
    """Decompresses into the scratch file. Returns `span` itself if it is not compressed."""
    if (pieces := _pieces(span)) is None:
        return span
    with closing(pieces):
        return scratch.store(pieces)


def holds_tar(span: FileSpan) -> bool:
    if (pieces := _pieces(span)) is None:
        return is_header(span.read(0, BLOCK))
    start = b""
    with closing(pieces), suppress(BadArchive):
        for piece in pieces:
            start += piece
            if len(start) >= BLOCK:
                break
    return is_header(start[:BLOCK])


def _pieces(span: FileSpan) -> Pieces | None:
    start = span.read(0, BLOCK)
    if is_header(start):  # A tar starts with a name, which can look like any magic number.
        return None
    if _ZSTD.match(start):
        return _through_zstd(span)
    return next((_streams(span, *how) for magic, how in _DECODERS.items() if start.startswith(magic)), None)


def _streams(span: FileSpan, name: str, new_decoder: Callable[[], Any]) -> Pieces:
    """Avoids `lzma.open` and `bz2.open`, which take a damaged later stream for the end."""
    decoder = None
    for data in span.chunks(64 * 1024):
        while True:
            if decoder is None:
                if not (data := data.lstrip(b"\0")):
                    break
                decoder = new_decoder()
            try:
                piece = decoder.decompress(data, CHUNK_BYTES)
            except (OSError, zlib.error, lzma.LZMAError) as error:
                raise BadArchive(f"the {name} data is corrupt or unsupported: {error}") from None
            yield piece
            if decoder.eof:
                data, decoder = decoder.unused_data, None
            elif len(piece) == CHUNK_BYTES:
                data = getattr(decoder, "unconsumed_tail", b"")  # The others hold on to it themselves.
            else:
                break
    if decoder is not None:
        raise BadArchive(f"the {name} data is truncated")


def _through_zstd(span: FileSpan) -> Pieces:
    argv = ["zstd", "--decompress", "--stdout", "--quiet", f"--memory={MAX_WINDOW_BYTES}"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as zstd:
        assert zstd.stdout
        feeder = threading.Thread(target=_feed, args=(span, zstd.stdin))
        feeder.start()
        try:
            while piece := zstd.stdout.read(CHUNK_BYTES):
                yield piece
            if zstd.wait():
                raise BadArchive(
                    f"the zstd data is truncated, corrupt "
                    f"or has a window over {format_size(MAX_WINDOW_BYTES)}"
                )
        finally:
            zstd.kill()
            feeder.join()


def _feed(span: FileSpan, pipe: IO[bytes]) -> None:
    with suppress(BrokenPipeError), pipe:
        pipe.writelines(span.chunks())
