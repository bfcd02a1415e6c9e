import io
import os
import tarfile
from pathlib import Path

import pytest

from space.client.build_context import pack_context
from space.model.dockerfile.ignore import Ignore
from space.model.errors import InvalidRequest


def make(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)


def packed(directory, dockerfile=None):
    with tarfile.open(fileobj=io.BytesIO(b"".join(pack_context(directory, dockerfile)))) as archive:
        return {member.name: member for member in archive}


@pytest.mark.parametrize(
    ("rules", "excluded", "kept"),
    [
        ("a", "a a/b/c", "ab b/a"),
        (" /a/./b/ ", "a/b", "a b"),
        ("# a\n\n.\n/", "", "a #"),
        ("*.md", "a.md .md a.md/b", "b/a.md amd"),
        ("*/t*", "a/t a/tmp/x", "t a/b/t"),
        ("t?", "ta", "t tab t/a"),
        ("[a-c][^x]", "ay cz", "ax dy"),
        ("[!a]\n[\\]\\-]", "! a ] -", "b"),
        ("\\*\n(a)+", "* (a)+", "a"),
        ("**/*.go", "a.go a/b/c.go", "a.goo"),
        ("**.go", "a.go a/b.go", "ago"),
        ("a/**", "a/b a/b/c", "a"),
        ("a/**/b", "a/b a/x/y/b", "a/xb b"),
        ("**", "a a/b", ""),
        ("*.md\n!README*.md\nREADME-secret.md", "a.md README-secret.md", "README.md"),
        ("!a\n*", "a", ""),
        ("*\n! a/b", "a a/c", "a/b a/b/c"),
    ],
)
def test_the_last_matching_pattern_decides(rules, excluded, kept):
    ignore = Ignore(rules)
    assert list(filter(ignore.excludes, f"{excluded} {kept}".split())) == excluded.split()


@pytest.mark.timeout(5)
def test_no_pattern_takes_exponential_time():
    assert not Ignore("*a" * 100 + "b").excludes("a" * 255)
    assert not Ignore("**/a/" * 100 + "b").excludes("/".join("a" * 200))


@pytest.mark.parametrize("pattern", ["!", "[a", "[]", "[^]", "[z-a]", "a\\", "a\0", "a" * 5000], ids=len)
def test_a_bad_pattern_is_refused_before_anything_is_sent(tmp_path, pattern):
    (tmp_path / ".dockerignore").write_text(f"a\n{pattern}\n")
    with pytest.raises(InvalidRequest, match=r"\.dockerignore, line 2: "):
        pack_context(tmp_path, None)


def test_a_context_is_sorted_and_has_no_owners(tmp_path):
    make(tmp_path, "b", "a/z")
    (tmp_path / "b").chmod(0o751)
    os.utime(tmp_path / "b", (5, 5))
    (tmp_path / "c").symlink_to("a")
    members = packed(tmp_path)
    assert list(members) == [".", "a", "a/z", "b", "c"]
    assert {(each.uid, each.gid, each.uname, each.gname) for each in members.values()} == {(0, 0, "", "")}
    assert (members["b"].mode, members["b"].mtime, members["c"].linkname) == (0o751, 5, "a")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_exceptions_reach_into_excluded_directories(tmp_path, encoding):
    make(tmp_path, "a/b/drop", "a/c/keep", "a/c/z", "a/d/drop", "e/drop", "keep")
    (tmp_path / ".dockerignore").write_bytes("*\r\n!**/keep".encode(encoding))
    assert list(packed(tmp_path)) == [".", "a", "a/c", "a/c/keep", "keep"]


def test_ignored_directories_are_walked_only_for_an_exception(tmp_path, monkeypatch):
    make(tmp_path, "a/x/f", "a/y/f", "b/f", "c/f")
    (tmp_path / ".dockerignore").write_text("!c/f\n*\n!a/x/f")
    listed, iterdir = [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: listed.append(path.name) or iterdir(path))
    assert list(packed(tmp_path)) == [".", "a", "a/x", "a/x/f"]
    assert listed[1:] == ["a", "x"]


def test_the_dockerfiles_own_ignore_file_wins(tmp_path):
    make(tmp_path, "context/a", "context/b")
    (tmp_path / "context/.dockerignore").write_text("a\n.*")
    (tmp_path / "web.Dockerfile.dockerignore").write_text("b\n.*")
    assert list(packed(tmp_path / "context", tmp_path / "web.Dockerfile")) == [".", "a"]
    assert list(packed(tmp_path / "context", tmp_path / "Dockerfile")) == [".", "b"]


def test_a_context_must_be_a_directory(tmp_path):
    with pytest.raises(InvalidRequest, match="not a directory"):
        pack_context(tmp_path / "missing", None)
