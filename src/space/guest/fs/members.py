"""Reads the members of a tar, as `packing` writes them. The host's unpacker of volumes uses it too."""

import io
import os
import stat
import tarfile
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

ATTRIBUTE = "SCHILY.xattr."
SOCKET = "SPACE.socket"
"""tar has no type for a socket, so it is a named pipe with this header."""
ATTRIBUTE_LIST = "attributes"
"""Beside a volume's directory that the host has filled: a JSON line for each member with attributes."""
ERRORS = (tarfile.TarError, EOFError, ArithmeticError, ValueError)
"""What a malformed archive raises."""

_NODES = {tarfile.FIFOTYPE: stat.S_IFIFO, tarfile.CHRTYPE: stat.S_IFCHR, tarfile.BLKTYPE: stat.S_IFBLK}
_BLOCK_BYTES = 64 * 1024
_ZEROS = bytes(_BLOCK_BYTES)
_SKIP_BYTES = 1024 * 1024
_MAX_HEADER_BYTES = 16 * 1024 * 1024


def read(stream: io.BufferedIOBase) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    """Yields the archive with each member, whose content can be read only until the next is asked for."""
    source: Any = _ForwardReader(stream)
    with tarfile.open(fileobj=source, mode="r:") as archive:
        while member := archive.next():
            # tarfile keeps every header. Its public way not to, `stream=True`, needs Python 3.13, and this
            # also runs on the host's Python.
            archive.members.clear()  # type: ignore[attr-defined]
            yield archive, member
    if source.last_read != bytes(tarfile.BLOCKSIZE):  # tarfile takes a bad header for the end.
        raise EOFError("it is cut short, or damaged")


def attributes_of(member: tarfile.TarInfo) -> dict[str, str]:
    """Returns its extended attributes. `os.fsencode` gives the bytes of a value."""
    return {
        unquote(key.removeprefix(ATTRIBUTE), errors="surrogateescape"): value
        for key, value in member.pax_headers.items()
        if key.startswith(ATTRIBUTE)
    }


def modified_ns_of(member: tarfile.TarInfo) -> int:
    return int(Decimal(member.pax_headers.get("mtime", member.mtime)) * 10**9)


def make_node(member: tarfile.TarInfo, path: Path) -> None:
    """Creates a device, a named pipe or a socket."""
    kind = stat.S_IFSOCK if SOCKET in member.pax_headers else _NODES[member.type]
    os.mknod(path, kind | 0o600, os.makedev(member.devmajor, member.devminor))


def write_content(archive: tarfile.TarFile, member: tarfile.TarInfo, file: IO[bytes]) -> None:
    """Writes a regular member to an empty file, with holes for its zeros."""
    if member.issparse():
        _write_spans(archive, member, file)
    elif content := archive.extractfile(member):
        write_sparsely(content, file)


def write_sparsely(content: IO[bytes], file: IO[bytes]) -> None:
    while block := content.read(_BLOCK_BYTES):
        if block == _ZEROS:
            file.seek(len(block), os.SEEK_CUR)
        else:
            file.write(block)
    file.truncate()


def _write_spans(archive: tarfile.TarFile, member: tarfile.TarInfo, file: IO[bytes]) -> None:
    """Writes a sparse member, whose holes tarfile would read out as zeros."""
    source: Any = archive.fileobj
    source.seek(member.offset_data)
    spans: Any = member.sparse
    for offset, size in spans:
        for start in range(offset, offset + size, _BLOCK_BYTES):
            if not (block := source.read(min(_BLOCK_BYTES, offset + size - start))):
                raise EOFError("it is cut short, or damaged")
            if block != _ZEROS:
                file.seek(start)
                file.write(block)
    file.truncate(int(member.pax_headers.get("GNU.sparse.realsize", member.size)))


class _ForwardReader:
    """A stream that seeks by reading. tarfile's stream mode copies its whole buffer for every header."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream
        self._position = 0
        self.last_read = b""

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        while self._position < position and self.read(min(position - self._position, _SKIP_BYTES)):
            pass

    def read(self, size: int) -> bytes:
        if size > _MAX_HEADER_BYTES:
            raise ValueError("a header is too large")
        self.last_read = self._stream.read(size)
        self._position += len(self.last_read)
        return self.last_read
