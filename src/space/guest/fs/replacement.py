"""Replaces exact text in a file's content, and leaves every other byte as it was."""

import codecs
from collections.abc import Iterator
from itertools import islice

from space.guest.file_limits import MAX_EDITED_BYTES
from space.guest.fs import text
from space.guest.protocol import CallError

_NAMED_LINES = 10
_BLOCK_BYTES = 1024 * 1024


def replace(
    path: str, content: bytes, old: bytes, new: bytes, replace_all: bool, named_encoding: str | None
) -> tuple[bytes, int]:
    """Returns the new content and the number of replacements. `old` and `new` are UTF-8."""
    encoding = text.find_encoding(content, named_encoding)
    if encoding != "utf-8":
        content = _to_utf8(path, content, encoding)
    if text.is_binary(content[:_BLOCK_BYTES].decode("latin-1")):
        raise text.BinaryFile(path)
    if not (named_encoding or (old + new).isascii() or _is_utf8(content)):
        raise CallError(
            "invalid_request",
            f"{path[-300:]} is not UTF-8, and the text is not ASCII; name the file's encoding",
            field="encoding",
        )
    edited, count = _replace(path, content, old, new, replace_all)
    if encoding == "utf-8":
        return edited, count
    try:
        edited = edited.decode().encode(encoding)
    except UnicodeError:
        message = f"new_text has a character that {encoding} lacks"
        raise CallError("invalid_request", message, field="encoding") from None
    require_size(path, len(edited))
    return edited, count


def require_size(path: str, size_bytes: int) -> None:
    if size_bytes > MAX_EDITED_BYTES:
        message = f"{path[-300:]} must be at most {MAX_EDITED_BYTES} bytes, before and after an edit"
        raise CallError("invalid_request", message, reason="too_large")


def _replace(path: str, content: bytes, old: bytes, new: bytes, replace_all: bool) -> tuple[bytes, int]:
    """LF and CRLF match each other, and new lines end as the file's do there.

    A caller who writes CR means it: in `old` if the file has that very text, and in `new` if `old` has none.
    """
    is_exact = b"\r" in old and old in content
    keeps_new = is_exact or (b"\r" in new and b"\r" not in old)
    searched, old = (content, old) if is_exact else (_with_lf(content), _with_lf(old))
    new = new if keeps_new else _with_lf(new)
    count = _count(path, searched, old, replace_all)
    require_size(path, len(content) + count * (len(new) - len(old)))
    if len(searched) == len(content) or b"\n" not in old + new:
        return content.replace(old, new), count
    edited, done, searched_done, line_end, inserted = bytearray(), 0, 0, -1, new
    for found in _find_all(searched, old, len(old)):
        start = _advance(content, done, found - searched_done)
        if start > line_end and not keeps_new:
            line_end, is_crlf = _find_line_end(content, start)
            inserted = new.replace(b"\n", b"\r\n") if is_crlf else new
        edited += content[done:start]
        edited += inserted
        done, searched_done = _advance(content, start, len(old)), found + len(old)
    del searched
    edited += memoryview(content)[done:]
    require_size(path, len(edited))
    return bytes(edited), count


def _count(path: str, searched: bytes, old: bytes, replace_all: bool) -> int:
    """Two matches that overlap are ambiguous too."""
    starts = list(islice(_find_all(searched, old, 1), _NAMED_LINES))
    if not starts:
        message = f"old_text was not found in {path[-300:]}; it must match exactly, whitespace included"
        raise CallError("conflict", message, reason="no_match")
    count = searched.count(old)
    if len(starts) > 1 and not replace_all:
        lines = ", ".join(dict.fromkeys(str(searched.count(b"\n", 0, start) + 1) for start in starts))
        raise CallError(
            "conflict",
            f"old_text has multiple matches in {path[-200:]} ({max(count, len(starts))}, at lines {lines}"
            f"{', ...' if count > len(starts) else ''}); add the text around one, or replace all",
            reason="multiple_matches",
        )
    return count


def _find_all(content: bytes, wanted: bytes, step: int) -> Iterator[int]:
    start = content.find(wanted)
    while start >= 0:
        yield start
        start = content.find(wanted, start + step)


def _advance(content: bytes, start: int, length: int) -> int:
    """Returns the offset that is `length` after `start`, if a CRLF counts as one."""
    end = start + length
    while (further := start + length + content.count(b"\r\n", start, end + 1)) != end:
        end = further
    return end


def _find_line_end(content: bytes, start: int) -> tuple[int, bool]:
    """Returns where the line ends, and whether in CRLF. A last line with no ending goes by the one before."""
    end = content.find(b"\n", start)
    newline = content.rfind(b"\n") if end < 0 else end
    return len(content) if end < 0 else end, content.endswith(b"\r", 0, newline)


def _with_lf(content: bytes) -> bytes:
    return content.replace(b"\r\n", b"\n")


def _to_utf8(path: str, content: bytes, encoding: str) -> bytes:
    try:
        if (decoded := content.decode(encoding)).encode(encoding) == content:
            return decoded.encode()
    except UnicodeError:
        pass
    raise text.wrong_encoding(path, encoding)


def _is_utf8(content: bytes) -> bool:
    """Decodes in blocks, since the whole as a string could take four times the memory."""
    blocks = (content[start : start + _BLOCK_BYTES] for start in range(0, len(content), _BLOCK_BYTES))
    try:
        for _ in codecs.iterdecode(blocks, "utf-8"):
            pass
    except UnicodeError:
        return False
    return True
