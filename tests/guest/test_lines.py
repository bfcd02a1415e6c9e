import os
import random

import pytest

from space.guest.fs import lines, text
from space.guest.protocol import CallError
from tests.harness.file_calls import FakeHost


def read(path, start_line=1, limit=100, max_bytes=1000, encoding=None):
    lines.read_lines(host := FakeHost(), str(path), start_line, limit, max_bytes, encoding)
    [header] = host.messages
    return host.data.decode().split("\n")[:-1], header


def test_pages_add_up_to_the_file_however_it_was_saved(tmp_path, monkeypatch):
    chance, path = random.Random(1), tmp_path / "file"
    for _ in range(300):
        monkeypatch.setattr(text, "BLOCK_BYTES", chance.choice([4, 5, 16, 999]))
        whole = [*chance.choices(["", "a", "é😀", "b\rc", "\u2028", "x" * 10], k=chance.randrange(20)), "end"]
        ending, encoding = chance.choice(["\n", "\r\n"]), chance.choice(["utf-8", "utf-8-sig", "utf-16"])
        path.write_bytes((ending.join(whole) + chance.choice(["", ending])).encode(encoding))
        limit, max_bytes, got, header = chance.randint(1, 6), chance.choice([10, 25]), [], {"has_more": True}
        while header["has_more"]:
            page, header = read(path, len(got) + 1, limit, max_bytes)
            assert len("\n".join(page).encode()) <= max_bytes
            assert header["is_truncated"] == (len(page) < min(limit, len(whole) - len(got)))
            assert (header["total_lines"], header["is_cut"]) == (len(whole), False)
            got += page
        assert got == whole


@pytest.mark.parametrize(
    ("content", "options", "expected", "total", "flags"),
    [
        (b"", {}, [], 0, ""),
        (b"\n", {}, [""], 1, ""),
        (b"a\nb", {"start_line": 3}, [], 2, ""),
        (b"a\nb", {"limit": 0}, [], 2, "has_more"),
        (b"caf\xe9", {}, ["caf\ufffd"], 1, ""),
        (b"caf\xe9", {"encoding": "cp1252"}, ["café"], 1, ""),
        ("éé".encode(), {"max_bytes": 3}, ["é"], 1, "is_truncated is_cut"),
        (b"a" * 10**6 + b"\nb", {"max_bytes": 2}, ["aa"], 2, "has_more is_truncated is_cut"),
        (b"a" * 10**6 + b"\nb", {"start_line": 2}, ["b"], 2, ""),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_the_edges_of_a_file(tmp_path, content, options, expected, total, flags):
    (path := tmp_path / "file").write_bytes(content)
    page, header = read(path, **options)
    assert (page, header["total_lines"]) == (expected, total)
    assert [name for name, value in header.items() if value is True] == flags.split()


def test_a_file_without_end_is_neither_counted_nor_waited_for(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_text("line\n" * 9999)
    os.truncate(path, 2**40)
    page, header = read(path, limit=1)
    assert (page, header["total_lines"], header["has_more"]) == (["line"], None, True)
    monkeypatch.setattr(lines, "LINES_TIMEOUT_S", 0.05)
    with pytest.raises(CallError, match="too long to reach"):
        read(path, start_line=20_000)


def test_what_is_not_text_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "image").write_bytes(bytes(range(256)))
    for path, words in (
        (tmp_path / "pipe", "not a regular"),
        ("/dev/zero", "not a regular"),
        (tmp_path / "image", "binary"),
    ):
        with pytest.raises(CallError, match=words):
            read(path)
