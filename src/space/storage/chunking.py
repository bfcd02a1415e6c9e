"""Where a file is cut into chunks. A reader needs none of this, so a change only costs some sharing."""

import errno
import os
from collections.abc import Iterator
from pathlib import Path

from space.model.limits import MIB

MAX_CHUNK_BYTES = MIB

_PAGE = 4096
# A guest scatters its pages about. After 10 MB of writes, chunks of 256 KiB hold 21 MB and these 15.
_SMALL = 64 * 1024
# A larger memory gets larger chunks, to keep its manifest small.
_MAX_MEMORY_CHUNKS = 2**18
_READ_BYTES = 4 * MIB
_SAMPLED = (5, 523, 1031, 1549, 2053, 2579, 3079, 3593)
# One page in 64 begins a chunk, and never one of zeros.
_BEGINS_CHUNK = bytes(int(value % 64 == 37) for value in range(256))


def cut(path: Path) -> Iterator[tuple[int, int]]:
    """Yields the offset and size of each chunk that is not in a hole."""
    with path.open("rb", 0) as file:
        unit, is_memory = _SMALL, path.name == "memory"
        while is_memory and unit < min(path.stat().st_size / _MAX_MEMORY_CHUNKS, MAX_CHUNK_BYTES):
            unit *= 2
        for start, end in _runs_with_data(file.fileno(), unit):
            if is_memory:
                yield from ((at, min(unit, end - at)) for at in range(start, end, unit))
            else:
                yield from _cut_by_content(file.fileno(), start, end)


def _runs_with_data(fd: int, unit: int) -> Iterator[tuple[int, int]]:
    """Yields the ranges that hold data, widened to whole units and merged where they meet."""
    size, start, end = os.fstat(fd).st_size, 0, 0
    while end < size:
        try:
            data = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        if data >= end + unit:
            yield start, end
            start = data - data % unit
        end = min(-(-os.lseek(fd, data, os.SEEK_HOLE) // unit) * unit, size)
    yield start, end


def _cut_by_content(fd: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Content-defined chunking, so that an inserted page changes one chunk. gVisor packs its pages."""
    while start < end:
        size = min(_READ_BYTES, end - start)
        marks, at = _marks(os.pread(fd, size, start)), 0
        while at < size and (size - at >= MAX_CHUNK_BYTES or start + size == end):
            page = marks.find(1, (at + _SMALL) // _PAGE, (at + MAX_CHUNK_BYTES) // _PAGE)
            length = page * _PAGE - at if page >= 0 else min(MAX_CHUNK_BYTES, size - at)
            yield start + at, length
            at += length
        start += at


def _marks(block: bytes) -> bytes:
    """Returns, for each whole page, whether it begins a chunk. A few of its bytes decide."""
    pages, mixed = len(block) // _PAGE, 0
    for offset in _SAMPLED:
        mixed ^= int.from_bytes(block[offset : pages * _PAGE : _PAGE])
    return mixed.to_bytes(pages).translate(_BEGINS_CHUNK)
