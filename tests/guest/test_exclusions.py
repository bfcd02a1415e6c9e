"""What a copy leaves out, in both directions, compared with git."""

import io
import os
import random
import subprocess
import tarfile

import pytest

from space.client import archives
from space.client.unpacking import Unpacker
from space.guest.fs.packing import walk
from space.guest.patterns.exclusions import Exclusions
from space.model.errors import GuestError, InvalidRequest
from tests.harness.file_calls import make_tree
from tests.harness.oci import layer, member

NAMES = [
    "a",
    "b",
    "ab",
    "a.c",
    ".a",
    "A",
    "a b",
    "a ",
    "#a",
    "!a",
    "[a]",
    "*",
    "-",
    "é",
    "\udcff",
    "a\nb",
    "\\",
]
PIECES = [
    *["a", "b", "*", "?"] * 4,
    *[
        "ab",
        ".",
        ".c",
        "é",
        "\udcff",
        " ",
        "#",
        "!",
        "-",
        "[",
        "]",
        r"\*",
        r"\ ",
        r"\#",
        r"\!",
        r"\[",
        "\\\\",
    ],
    *[
        "[ab]",
        "[!a]",
        "[^b]",
        "[a-c]",
        "[b-a]",
        "[]a]",
        "[a-]",
        "[--a]",
        r"[\]-b]",
        "[a/]",
        "[[:a]",
        "[a-a-b]",
    ],
    *["[[:upper:]]", "[![:alpha:]]", "[[:punct:]a]", "[[:space:]]", "[[:odd:]]", "{a,b}"],
]


def git(directory, *arguments):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "HOME": os.devnull}
    return subprocess.run(["git", *arguments], cwd=directory, env=env, check=True, capture_output=True).stdout


def uploaded(top, patterns=(), gitignore=True):
    packed = b"".join(archives.pack(top, archives.without(top, patterns, gitignore)))
    with tarfile.open(fileobj=io.BytesIO(packed), encoding="utf-8") as archive:
        return {each.name for each in archive if not each.isdir()}


def downloaded(top, patterns=(), gitignore=True):
    found = walk(top, exclusions=Exclusions(top, patterns, gitignore))
    return {name for path, name in found if path.is_symlink() or not path.is_dir()}


def random_line(chance):
    def segment():
        if chance.random() < 0.2:
            return chance.choice(["**", "**", "***"])
        # Git before 2.52 takes the `**` of `a**/b` for a whole segment, against its own manual.
        text = "".join(chance.choices(PIECES, k=chance.choice([1, 1, 1, 2, 3])))
        return segment() if "**" in text else text

    def maybe(text, odds):
        return text * (chance.random() < odds)

    body = "/".join(segment() for _ in range(chance.choice([1, 1, 1, 2, 2, 3])))
    return maybe("!", 0.3) + maybe("/", 0.2) + body + maybe("/", 0.2) + maybe("  ", 0.1) + maybe("\\", 0.02)


def random_ignore_file(chance):
    ending = chance.choice(["\n", "\r\n"])
    lines = ending.join(random_line(chance) for _ in range(chance.randint(1, 5)))
    return os.fsencode(chance.choice(["", "\ufeff"]) + lines + chance.choice(["", ending]))


def grow(directory, chance, depth):
    directory.mkdir()
    if depth == 3 or chance.random() < 0.4:
        (directory / ".gitignore").write_bytes(random_ignore_file(chance))
    for name in {*chance.sample(NAMES, 4), "a", "b"}:
        if depth and chance.random() < 0.3:
            grow(directory / name, chance, depth - 1)
        elif chance.random() < 0.1:
            (directory / name).symlink_to(".")
        else:
            (directory / name).touch()


@pytest.mark.parametrize("seed", range(3))
def test_a_copy_has_the_files_that_git_tracks_or_would_add(tmp_path, seed):
    chance = random.Random(seed)
    git(tmp_path, "init", "-q", f"--object-format={'sha256' if seed % 2 else 'sha1'}")
    make_tree(tmp_path, {".git/info/exclude": "/*/ab\n-\n", ".gitignore": "!/*/-\n/*/*/A\n"})
    ignored = 0
    for number in range(30):
        grow(top := tmp_path / f"tree{number}", chance, 3)
        forced = chance.sample(sorted(downloaded(top, gitignore=False)), 3)
        git(
            top,
            "--literal-pathspecs",
            "add",
            "--force",
            *["--intent-to-add"] * (seed % 3 == 1),
            "--",
            *forced,
        )
        git(top, "update-index", "--index-version", str(2 + seed % 3))
        listed = git(top, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        expected = set(map(os.fsdecode, listed.split(b"\0")[:-1]))
        assert downloaded(top) == uploaded(top) == expected, top
        ignored += len(downloaded(top, gitignore=False) - expected)
    assert ignored > 100


@pytest.mark.parametrize("copied", [uploaded, downloaded])
class TestBothDirections:
    def test_git_directories_are_whole_and_another_repository_has_its_own_rules(self, tmp_path, copied):
        kept = [".git/logs/HEAD", ".git/a.log", "sub/.git", "sub/a.log"]
        files = dict.fromkeys([*kept, "a.log", "logs/a", "sub/b"], "")
        make_tree(tmp_path, files | {".gitignore": "*.log\nlogs\n.*\n", "sub/.gitignore": "b\n.gitignore"})
        assert copied(tmp_path) == set(kept)
        assert copied(tmp_path, [".git"]) == {"sub/a.log"}

    def test_a_directory_that_is_named_is_copied_even_if_git_ignores_it(self, tmp_path, copied):
        make_tree(tmp_path, {".git/": "", ".gitignore": "build/\n*.o", "build/a": "", "build/a.o": ""})
        assert copied(tmp_path / "build") == {"a"}

    def test_a_linked_worktree_has_its_own_index_and_its_repositorys_patterns(self, tmp_path, copied):
        names = {f"out/{'n' * 200}/a", "out/b"}  # Version 4 needs two bytes to say what the second drops.
        main = make_tree(tmp_path / "main", dict.fromkeys(names, ""))
        git(main, "init", "-q")
        git(main, "add", ".")
        git(main, "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-qm", "first")
        git(main, "worktree", "add", "-q", linked := tmp_path / "linked")
        git(linked, "update-index", "--index-version", "4")
        make_tree(tmp_path, {"main/.git/info/exclude": "out", "linked/out/c": ""})
        assert copied(linked) == {".git", *names}
        assert copied(linked, ["!out/", "b"]) == {".git", "out/c", *names} - {"out/b"}

    def test_patterns_start_at_the_top_and_win_over_ignore_files(self, tmp_path, copied):
        names = ["a.o", "a.so", "keep.log", "other.log", "build/x", "src/build/x", "src/a.o"]
        make_tree(tmp_path, dict.fromkeys(names, "") | {".gitignore": "*.log\n!a.o\n.gitignore"})
        patterns = ["*.{o,so}", "./build", "!keep.log"]
        assert copied(tmp_path, patterns) == {"keep.log", "src/build/x"}
        assert copied(tmp_path, patterns, gitignore=False) == {
            ".gitignore",
            "keep.log",
            "other.log",
            "src/build/x",
        }

    def test_only_a_regular_ignore_file_is_read_and_it_may_be_utf_16(self, tmp_path, copied):
        make_tree(tmp_path, {"all": "*", "link/a": "", "pipe/a": "", "wide/.env": ""})
        (tmp_path / "link/.gitignore").symlink_to("../all")
        os.mkfifo(tmp_path / "pipe/.gitignore")
        (tmp_path / "wide/.gitignore").write_text(".env\r\n", "utf-16")
        assert copied(tmp_path, [".gitignore"]) == {"all", "link/a", "pipe/a"}

    def test_no_pattern_takes_exponential_time(self, tmp_path, copied):
        make_tree(tmp_path, {(name := "a/" * 60 + "a" * 200): ""})
        assert copied(tmp_path, ["*a" * 50 + "b", "**/a/" * 30 + "b"]) == {name}


@pytest.mark.parametrize(
    ("pattern", "words"),
    [("[a", "not closed"), ("a\\", "backslash"), ("", "1 to"), ("../a", r"\.\."), ("{a,b}" * 30, "braces")],
)
def test_a_bad_pattern_is_refused(tmp_path, pattern, words):
    with pytest.raises(InvalidRequest, match=words):
        uploaded(tmp_path, [pattern])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("sub/.gitignore", "#" * 2**21, "gitignore is longer than"),
        (".git/index", b"DIRC", "index is damaged"),
        (".git/index", b"DIRC\0\0\0\2\xff\xff\xff\xff" + bytes(999), "index is damaged"),
        (".git/index", b"DIRC\0\0\0\4\0\0\0\1" + b"\xff" * 999, "index is damaged"),
    ],
    ids=["long", "short", "overcounted", "endless"],
)
def test_a_file_of_gits_that_cannot_be_used_fails_the_copy(tmp_path, name, content, words):
    with pytest.raises(InvalidRequest, match=words):
        uploaded(make_tree(tmp_path, {name: content, "sub/a": "", "b": "", ".gitignore": "b"}))


@pytest.mark.parametrize("name", [".git/hooks/pre-commit", "./sub//.git/config"])
def test_a_download_does_not_rely_on_the_guest_to_exclude(tmp_path, name):
    keep = archives.without(tmp_path, [".git/"], gitignore=False)
    with Unpacker(tmp_path, keep=keep) as unpacker, pytest.raises(GuestError, match="was excluded"):
        unpacker.feed(layer(member("wanted", b"x"), member(name, b"x")))
    assert [path.name for path in tmp_path.iterdir()] == ["wanted"]
