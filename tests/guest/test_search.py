import glob as standard_glob
import json
import os
import random
import re
import subprocess
import sys

import pytest

from space.guest.file_limits import MAX_SHOWN_CHARS, MAX_SKIPPED_PATHS
from space.guest.fs import line_search, mounts, search, text
from space.guest.protocol import CallError, from_wire
from tests.harness.file_calls import make_tree

COMMON = {"exclude": [], "gitignore": False, "limit": 1000}
GLOB = COMMON | {"hidden": False, "files_only": False}
GREP = COMMON | {"literal": False, "ignore_case": False, "context": 0, "glob": [], "max_per_file": None}


def summarize(top, messages):
    """Each result as a short string, like grep's."""

    def describe(message):
        name = from_wire(message.get("path", "")).removeprefix(f"{top}/")
        match message["type"]:
            case "entry":
                return name
            case "line":
                return (":" if message["is_match"] else "-").join(
                    (name, str(message["line_number"]), message["text"])
                )
            case "skipped":
                return f"skipped {name}: {message['reason']}"
            case "stopped":
                return f"stopped: {message['reason']}"
            case "omissions":
                return message["binary_files"] and f"binary: {message['binary_files']}"

    return list(filter(None, map(describe, messages)))


def glob(top, pattern, **options):
    return summarize(top, search.find_paths(str(top), pattern, **GLOB | options))


def grep(top, pattern, **options):
    return summarize(top, search.find_lines(str(top), pattern, **GREP | options))


@pytest.fixture
def tree(tmp_path):
    names = ["a.py", "b.txt", ".env", ".hub/c.py", "src/d.py", "src/e.js", "src/deep/f.py", "[x]", "\udcff"]
    make_tree(tmp_path, dict.fromkeys(names, "word\n"))
    (tmp_path / "link").symlink_to("src")
    (tmp_path / "src/up").symlink_to("..")
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    return tmp_path


@pytest.mark.parametrize(
    ("pattern", "options", "expected"),
    [
        ("*.py", {}, "a.py"),
        ("**/*.py", {}, "a.py src/d.py src/deep/f.py"),
        ("**/*.py", {"hidden": True}, ".hub/c.py a.py src/d.py src/deep/f.py"),
        (".*", {}, ".env .hub"),
        ("*/", {}, "link src"),
        ("*", {"files_only": True}, "[x] a.py b.txt \udcff"),
        ("./src/*.{py,j{s,x}}", {}, "src/d.py src/e.js"),
        ("{*,a*}.py", {}, "a.py"),
        ("link/**/f.py", {}, "link/deep/f.py"),
        ("src/**", {}, "src/d.py src/deep src/deep/f.py src/e.js src/up"),
        (r"\[x]", {}, "[x]"),
        ("?", {}, "\udcff"),
        ("l*p", {}, "loop"),
        ("absent/*", {}, ""),
        ("**/*.py", {"exclude": ["deep/", "/a.py"]}, "src/d.py"),
        ("**/*.py", {"limit": 3}, "a.py src/d.py src/deep/f.py"),
        ("**/*.py", {"limit": 2}, "a.py src/d.py stopped: limit"),
    ],
)
def test_globs(tree, pattern, options, expected):
    assert " ".join(glob(tree, pattern, **options)) == expected


def test_a_glob_finds_what_the_standard_library_does(tmp_path):
    chance, found = random.Random(1), 0
    directories, files = ["a", "b", ".a", "ab"], ["a.c", "ba", ".c", "é"]
    for _ in range(60):
        make_tree(
            tmp_path,
            {"/".join([*chance.choices(directories, k=chance.randrange(4)), chance.choice(files)]): ""},
        )
    segments = ["*", "?", "a", "a*", "*a", ".*", "*.c", "[ab]", "[!a]*", "*a*", "??"]
    for _ in range(300):
        above = chance.choices([*segments, "**", "**", "**"], k=chance.randrange(4))
        pattern, hidden = "/".join([*above, chance.choice(segments)]), chance.random() < 0.5
        expected = standard_glob.glob(pattern, root_dir=tmp_path, recursive=True, include_hidden=hidden)  # noqa: PTH207
        assert glob(tmp_path, pattern, hidden=hidden) == sorted({*expected}, key=lambda path: path.split("/"))
        found += bool(expected)
    assert found > 100


def test_a_walk_enters_a_system_mount_only_if_it_is_named(tree, monkeypatch):
    monkeypatch.setattr(mounts, "system_points", lambda: {tree / "src"})
    assert glob(tree, "**/*.py") == ["a.py"]
    assert glob(tree, "src/*.py") == ["src/d.py"]
    assert grep(tree, "word", glob=["*.js"]) == []
    assert grep(tree / "src", "word", glob=["*.js"]) == ["e.js:1:word"]


def test_grep_reads_every_regular_file_once_and_nothing_else(tree):
    (tree / "zero").symlink_to("/dev/zero")
    (tree / "image").write_bytes(b"\0word")
    names = [".env", ".hub/c.py", "[x]", "a.py", "b.txt", "src/d.py", "src/deep/f.py", "src/e.js", "\udcff"]
    assert grep(tree, "word") == [*(f"{name}:1:word" for name in names), "binary: 1"]
    assert grep(tree, "word", glob=["src/*.py", "?.txt"]) == ["b.txt:1:word", "src/d.py:1:word"]
    assert grep(tree, "word", glob=["src/", "!*.js"]) == ["src/d.py:1:word", "src/deep/f.py:1:word"]


def test_gitignore_also_leaves_out_the_git_directory(tmp_path):
    make_tree(tmp_path, {".git/x": "x", ".gitignore": "b", "a": "x", "b": "x"})
    assert grep(tmp_path, "x", gitignore=True) == ["a:1:x"]
    assert glob(tmp_path, "**/[a-z]", gitignore=True, hidden=True) == ["a"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("content", ["é1\nb\n", "é1\r\nb\r\n", "é1\nb"])
def test_a_file_matches_however_it_was_saved(tmp_path, encoding, content):
    make_tree(tmp_path, {"f": content.encode(encoding)})
    assert grep(tmp_path, r"^(É\d|b|)$", ignore_case=True) == ["f:1:é1", "f:2:b"]


def test_matches_and_context_do_not_depend_on_where_blocks_end(tmp_path, monkeypatch):
    chance = random.Random(1)
    for _ in range(500):
        monkeypatch.setattr(text, "BLOCK_BYTES", chance.choice([1, 3, 7, 20, 999]))
        lines = chance.choices(["", "a.", "é", "b", "bb", "c\rd", "\x0c"], k=chance.randrange(25))
        ending, context, limit = chance.choice(["\n", "\r\n"]), chance.randrange(4), chance.randint(1, 6)
        make_tree(tmp_path, {"f": "".join(line + ending for line in lines)})
        pattern, literal = chance.choice([("a.", True), ("é", False), ("^b$", False), (r"b(?!\s)\Z", False)])
        hits = [
            at for at, line in enumerate(lines) if re.search(re.escape(pattern) if literal else pattern, line)
        ]
        end = hits[limit] if len(hits) > limit else len(lines)
        expected = [
            (":" if at in hits else "-").join(("f", str(at + 1), line))
            for at, line in enumerate(lines[:end])
            if any(abs(at - hit) <= context for hit in hits[:limit])
        ]
        options = {"literal": literal, "context": context}
        assert grep(tmp_path, pattern, max_per_file=limit, **options) == expected
        assert grep(tmp_path, pattern, limit=limit, **options) == expected + ["stopped: limit"] * (
            len(hits) > limit
        )


def test_the_limit_is_for_all_files_together(tmp_path):
    make_tree(tmp_path, {"a": "x\nx", "b": "y\nx", "c": "y"})
    assert grep(tmp_path, "x", limit=2, context=1) == ["a:1:x", "a:2:x", "stopped: limit"]
    assert grep(tmp_path, "x", limit=3) == ["a:1:x", "a:2:x", "b:2:x"]


def test_a_long_line_shows_its_match_and_a_huge_one_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(line_search, "MAX_SEARCHED_LINE_CHARS", 200_000)
    make_tree(tmp_path, {"f": f"{'a' * 100_000}word{'b' * 9999}\n{'c' * 999_999}word\nword"})
    long, *others = grep(tmp_path, "word")
    assert "aword" in long
    assert len(long) == len("f:1:") + MAX_SHOWN_CHARS
    assert others == ["skipped f: line 2 is too long to search", "f:3:word"]


def test_what_cannot_be_read_is_named_and_counted(tmp_path):
    make_tree(tmp_path, {f"f{number:03}": "x" for number in range(150)} | {"closed/a": "x", "open": "x"})
    for path in (*tmp_path.glob("f*"), tmp_path / "closed"):
        path.chmod(0)
    if os.access(tmp_path / "closed", os.R_OK):
        pytest.skip("root reads everything")
    *messages, counts = search.find_lines(str(tmp_path), "x", **GREP)
    found = summarize(tmp_path, messages)
    assert found[:2] == ["skipped closed: Permission denied", "skipped f000: Permission denied"]
    assert (found[MAX_SKIPPED_PATHS:], counts["skipped"]) == (["open:1:x"], 151)
    (tmp_path / "closed").chmod(0o700)


@pytest.mark.parametrize(
    ("find", "pattern", "options", "field", "words"),
    [
        (grep, "a(", {}, "pattern", "unterminated subpattern at position 1"),
        (grep, "(" * 2000, {}, "pattern", "bad regular expression"),
        (grep, "a{99999999999}", {}, "pattern", "too large"),
        (grep, "[[:digit:]]", {}, "pattern", "has no"),
        (grep, "a\nb", {"literal": True}, "pattern", "line break"),
        (grep, "a", {"glob": ["["]}, "glob", "not closed"),
        (grep, "a", {"exclude": ["["]}, "exclude", "not closed"),
        (glob, "../*", {}, "pattern", "give that directory"),
        (glob, "{a,b}" * 99, {}, "pattern", "braces"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_pattern_names_its_field(tmp_path, find, pattern, options, field, words):
    with pytest.raises(CallError, match=words) as caught:
        find(tmp_path, pattern, **options)
    assert caught.value.reply["field"] == field


BOUNDED = """
import itertools, json, os, re, signal, socket, sys
from space.guest.fs import bounded
from space.guest.fs.host_connection import HostConnection

def search():
    yield {"type": "first"}
    yield from eval(sys.argv[1]) or ()

ours, theirs = socket.socketpair()
(host := HostConnection(ours)).queue = lambda *messages: print(json.dumps([messages[:1], messages[-1:]]))
if sys.argv[3] == "hangs up":
    theirs.close()
try:
    print(json.dumps(bounded.run(host, search, float(sys.argv[2]))))
except ConnectionError:
    print("null\\nnull")
try:
    os.wait()
except ChildProcessError:
    print('"no child"')
"""


def run_bounded(code, timeout_s=500, host="stays"):
    output = subprocess.check_output([sys.executable, "-c", BOUNDED, code, str(timeout_s), host], text=True)
    queued, last, children = map(json.loads, output.splitlines())
    assert children == "no child"
    return queued, last


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("bytearray(2**30)", "memory"),
        ("itertools.repeat({'type': 'x' * 9999})", "size"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed"),
    ],
)
def test_a_search_that_stops_early_keeps_its_results_and_says_why(code, reason):
    assert run_bounded(code) == (
        [[{"type": "first"}], [{"type": "stopped", "reason": reason}]],
        {"type": "ok"},
    )


def test_a_stuck_search_ends_at_its_deadline_or_when_nobody_waits():
    stuck = "re.match('(a+)+b', 'a' * 99)"
    assert run_bounded(stuck, timeout_s=0.1)[0][1] == [{"type": "stopped", "reason": "timeout"}]
    assert run_bounded(stuck, host="hangs up") == (None, None)
