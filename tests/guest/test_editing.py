import codecs
import errno
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from space.guest.file_limits import REMEMBERED_EDITS
from space.guest.fs import editing, journal, replacement
from space.guest.protocol import CallError, encode_inline
from tests.harness.file_calls import FakeHost


def replace(content, old, new, replace_all=False, encoding=None):
    return replacement.replace("file", content, old.encode(), new.encode(), replace_all, encoding)[0]


@pytest.fixture
def file(tmp_path, monkeypatch):
    (tmp_path / "journals").mkdir()
    monkeypatch.setattr(journal, "DIRECTORY", tmp_path / "journals")
    monkeypatch.setattr(journal, "as_root", nullcontext)
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    (path := tmp_path / "file").write_text("end")
    return path


def edit(path, old, new, once=""):
    texts = (encode_inline(old.encode()), encode_inline(new.encode()))
    return editing.edit(FakeHost(), str(path), *texts, False, None, once)["replacements"]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("last", ["", "\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), *(("\ufeff", f"utf-{kind}") for kind in ("8", "16-le", "16-be", "32-le", "32-be"))],
)
def test_a_file_keeps_the_way_it_was_saved(mark, encoding, ending, last):
    def saved(text):
        return (mark + (text + last).replace("\n", ending)).encode(encoding)

    assert replace(saved("é\nb\nc"), "é\nb", "ü\n\n😀") == saved("ü\n\n😀\nc")
    assert replace(saved("a\nb"), "b", "b\nc") == saved("a\nb\nc")
    assert replace(saved("a\nb"), "a\r\nb", "1\r\n2") == saved("1\n2")


@pytest.mark.parametrize(
    ("content", "old", "new", "options", "expected"),
    [
        (b"a\r\nb\r\n", "\r\n", "\n", {"replace_all": True}, b"a\nb\n"),
        (b"a\nb\n", "\n", "\r\n", {"replace_all": True}, b"a\r\nb\r\n"),
        (b"x\nx\r\n", "x", "1\n2", {"replace_all": True}, b"1\n2\n1\r\n2\r\n"),
        (b"a.*b", ".*", r"\1$&", {}, rb"a\1$&b"),
        (b"caf\xe9 old", "old", "new", {}, b"caf\xe9 new"),
        (b"caf\xe9", "é", "è", {"encoding": "latin-1"}, b"caf\xe8"),
        (b"\xff old", "old", "é", {"encoding": "UTF8"}, b"\xff \xc3\xa9"),
        ("表\\".encode("shift_jis"), "\\", "/", {"encoding": "shift_jis"}, "表/".encode("shift_jis")),
    ],
)
def test_only_the_match_changes(content, old, new, options, expected):
    assert replace(content, old, new, **options) == expected


@pytest.mark.parametrize(
    ("content", "old", "new", "options", "words", "reason"),
    [
        (b"a b", "a  b", "", {}, "not found", "no_match"),
        (b"", "a", "", {"replace_all": True}, "not found", "no_match"),
        (b"x\n\r\nx", "x", "", {}, r"multiple matches in file \(2, at lines 1, 3\)", "multiple_matches"),
        (b"aaa", "aa", "", {}, "multiple", "multiple_matches"),
        (b"a\nb a\r\nb", "a\nb", "", {}, "multiple", "multiple_matches"),
        (b"\0a", "a", "", {}, "binary", "binary"),
        (b"caf\xe9", "caf", "é", {}, "name the file's encoding", None),
        (b"caf\xe9", "caf", "😀", {"encoding": "latin-1"}, "lacks", None),
        (codecs.BOM_UTF16_LE + b"a\0b", "a", "", {}, "not valid utf-16-le", None),
        (b"a", "a", "", {"encoding": "zlib"}, "no encoding", None),
        (b"a" * 1000, "a", "b" * 2**20, {"replace_all": True}, "at most", "too_large"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_refusal_names_its_cause(content, old, new, options, words, reason):
    with pytest.raises(CallError, match=words) as caught:
        replace(content, old, new, **options)
    assert caught.value.reply["reason"] == reason


def test_matches_across_mixed_line_endings_are_those_of_a_regular_expression():
    chance, compared = random.Random(1), 0
    for _ in range(3000):
        content = "".join(chance.choices(["a", "b", "\n", "\r\n", "\r\n"], k=chance.randrange(14)))
        old = "".join(chance.choices("ab\n", k=chance.randint(1, 4)))
        expected, count = re.subn(old.replace("\n", "\r?\n"), "<>", content)
        if count:
            compared += 1
            assert replace(content.encode(), old, "<>", True) == expected.encode(), (content, old)
    assert compared > 500


def test_edits_at_once_lose_nothing_and_repeats_add_nothing(file):
    with ThreadPoolExecutor(8) as pool:
        counts = pool.map(lambda n: edit(file, "end", f"{n // 2} end", once=f"key{n // 2}"), range(80))
        assert set(counts) == {1}
    assert sorted(map(int, file.read_text().split()[:-1])) == list(range(40))


def test_a_journal_stays_small_and_keeps_the_latest_edits(file):
    for number in range(total := 3 * REMEMBERED_EDITS):
        edit(file, "end", "xend", once=f"key{number}")
    for number in range(total - REMEMBERED_EDITS, total):
        edit(file, "end", "xend", once=f"key{number}")
    assert file.read_text() == "x" * total + "end"
    [kept] = journal.DIRECTORY.iterdir()
    assert kept.read_bytes().count(b"\n") <= 4 * REMEMBERED_EDITS + 2


@pytest.mark.parametrize("failure", [OSError(errno.EIO, "broken"), SystemExit()])
def test_a_failed_edit_can_be_repeated_but_not_one_whose_outcome_is_unknown(file, monkeypatch, failure):
    def fail(*_, **__):
        raise failure

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail)
        with pytest.raises(type(failure)):
            edit(file, "end", "xend", once="key")
    assert file.read_text() == "end"
    if isinstance(failure, OSError):
        assert (edit(file, "end", "xend", once="key"), file.read_text()) == (1, "xend")
    else:
        with pytest.raises(CallError, match="read the file"):
            edit(file, "end", "xend", once="key")


@pytest.mark.parametrize(("changes", "expected"), [(2, "new++"), (99, "end+++++")])
def test_what_a_command_writes_during_an_edit_is_kept(file, monkeypatch, changes, expected):
    left, real = iter(range(changes)), replacement.replace

    def append_meanwhile(*arguments):
        if next(left, None) is not None:
            with file.open("a") as opened:
                opened.write("+")
        return real(*arguments)

    monkeypatch.setattr(replacement, "replace", append_meanwhile)
    with pytest.raises(CallError, match="keeps changing") if changes > 5 else nullcontext():
        edit(file, "end", "new", once="key")
    assert file.read_text() == expected
    assert {path.name for path in file.parent.iterdir()} == {"file", "journals"}


def test_a_huge_file_is_refused_unread(file):
    os.truncate(file, 2**40)
    with pytest.raises(CallError, match="at most"):
        edit(file, "end", "")
