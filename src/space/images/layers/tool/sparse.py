"""GNU's four ways to store a file with holes. Each comes down to offsets and lengths in turn."""

from .headers import BLOCK, decimal, number, padded
from .limits import MAX_HEADER_BYTES, BadArchive, format_size
from .spans import FileSpan, Scratch

_TOO_LONG = f"a sparse file's map exceeds the limit of {format_size(MAX_HEADER_BYTES)}"
_CORRUPT = "a sparse file's map is corrupt"


def old_map(tar: FileSpan, header: bytes, start: int) -> tuple[list[int], int]:
    """Returns the map in and after a header of type S, and the offset of the data."""
    fields, has_more, end = bytearray(header[386:482]), header[482], start
    while has_more:
        if end - start >= MAX_HEADER_BYTES:
            raise BadArchive(_TOO_LONG)
        block = tar.part(end, BLOCK).read(0, BLOCK)
        fields += block[:504]
        has_more, end = block[504], end + BLOCK
    pairs = [bytes(fields[at : at + 24]) for at in range(0, len(fields), 24) if fields[at]]
    return [number(field) for pair in pairs for field in (pair[:12], pair[12:])], end


def from_pax(data: FileSpan, records: list[tuple[bytes, bytes]], scratch: Scratch) -> FileSpan:
    pax = dict(records)
    size = decimal(pax.get(b"GNU.sparse.realsize") or pax.get(b"GNU.sparse.size", b""))
    if pax.get(b"GNU.sparse.major") == b"1":
        fields, data = _leading_map(data)
    elif listed := pax.get(b"GNU.sparse.map"):
        fields = listed.split(b",")
    else:
        fields = [value for key, value in records if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes")]
    return expanded(data, [decimal(field) for field in fields], size, scratch)


def expanded(data: FileSpan, numbers: list[int], size: int, scratch: Scratch) -> FileSpan:
    if len(numbers) % 2 or sum(numbers[1::2]) != data.size:
        raise BadArchive(_CORRUPT)
    pieces, used, end = [], 0, 0
    for offset, length in zip(numbers[::2], numbers[1::2], strict=True):
        if offset < end or offset + length > size:
            raise BadArchive(_CORRUPT)
        pieces.append((offset, data.part(used, length)))
        used, end = used + length, offset + length
    return scratch.store_sparse(size, pieces)


def _leading_map(data: FileSpan) -> tuple[list[bytes], FileSpan]:
    head = data.read(0, MAX_HEADER_BYTES)
    count = 2 * decimal(head[:21].partition(b"\n")[0])
    *lines, rest = head.split(b"\n", min(count, MAX_HEADER_BYTES) + 1)
    if len(lines) != count + 1:
        raise BadArchive(_TOO_LONG if data.size > len(head) else _CORRUPT)
    start = padded(len(head) - len(rest))
    return lines[1:], data.part(start, max(0, data.size - start))
