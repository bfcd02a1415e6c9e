"""Byte ranges of files. Content stays where it is until the output is written."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .limits import MAX_METADATA_BYTES, MIB, BadArchive, Budget, format_size

CHUNK_BYTES = MIB


@dataclass(slots=True, frozen=True)
class FileSpan:
    fd: int
    offset: int
    size: int

    @staticmethod
    def of_file(path: str) -> "FileSpan":
        fd = os.open(path, os.O_RDONLY)
        return FileSpan(fd, 0, os.fstat(fd).st_size)

    def part(self, start: int, size: int) -> "FileSpan":
        if start + size > self.size:
            raise BadArchive("the tar is truncated")
        return FileSpan(self.fd, self.offset + start, size)

    def read(self, start: int, size: int) -> bytes:
        """Returns fewer bytes at the end of the span."""
        return os.pread(self.fd, max(0, min(size, self.size - start)), self.offset + start)

    def chunks(self, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        return (self.read(start, size) for start in range(0, self.size, size))


NOTHING = FileSpan(-1, 0, 0)


class Scratch:
    """The disk and memory that one run's inputs may expand into."""

    def __init__(self, path: str, max_bytes: int) -> None:
        self._fd = os.open(path, os.O_RDWR)
        self._end = 0
        self._disk = Budget(max_bytes, f"the content expands past the limit of {format_size(max_bytes)}")
        self.metadata = Budget(
            MAX_METADATA_BYTES, f"names and attributes exceed the limit of {format_size(MAX_METADATA_BYTES)}"
        )

    def store(self, chunks: Iterable[bytes]) -> FileSpan:
        start = self._end
        for chunk in chunks:
            self._write(chunk, self._grow(len(chunk)))
        return FileSpan(self._fd, start, self._end - start)

    def store_sparse(self, size: int, pieces: Iterable[tuple[int, FileSpan]]) -> FileSpan:
        start = self._grow(size)
        os.ftruncate(self._fd, self._end)
        for offset, piece in pieces:
            for index, chunk in enumerate(piece.chunks()):
                self._write(chunk, start + offset + index * CHUNK_BYTES)
        return FileSpan(self._fd, start, size)

    def _grow(self, size: int) -> int:
        self._disk.spend(size)
        self._end += size
        return self._end - size

    def _write(self, data: bytes, offset: int) -> None:
        while data:
            written = os.pwrite(self._fd, data, offset)
            data, offset = data[written:], offset + written
