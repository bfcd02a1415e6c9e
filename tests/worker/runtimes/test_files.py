import hashlib
import os
import time

import pytest

from space import Conflict, FailedPrecondition, FileEvent, Forbidden, InvalidRequest, NotFound
from tests.harness import host
from tests.harness.waiting import eventually

NAMES = ["a b", "-rf", "ü😀", "new\nline", "\udcff\udcfe", "%2F?&=+#", "\\", "'\"$(x)", "\x1b[2J", "x" * 255]


def test_any_name_that_linux_allows(sandbox):
    for name in NAMES:
        assert sandbox.files.write(f"/names/{name}", os.fsencode(name)).name == name
    assert sorted(info.name for info in sandbox.files.list("/names")) == sorted(NAMES)
    assert sorted(sandbox.run("cd /names; printf '%s\\0' *").stdout_bytes.split(b"\0")[:-1]) == sorted(
        map(os.fsencode, NAMES)
    )
    for name in NAMES[3:6]:
        sandbox.files.move(f"/names/{name}", f"/names/{name}2")
        assert sandbox.files.read(f"/names/{name}2") == os.fsencode(name)
        sandbox.files.remove(f"/names/{name}2")
        assert not sandbox.files.exists(f"/names/{name}2")


def test_the_kernel_judges_each_user(sandbox):
    root, user = sandbox.files, sandbox.files.as_user("user")
    made = user.write("sub/own", "mine")
    assert (made.path, made.uid, made.mode) == ("/home/user/sub/own", 1000, 0o644)
    root.write("/home/user/roots", "secret", mode=0o600)
    for refused in (
        lambda: user.read("roots"),
        lambda: user.write("roots", "its directory is the user's, but the file is not"),
        lambda: user.write("/etc/new", ""),
        lambda: user.list("/root"),
    ):
        with pytest.raises(Forbidden, match="Permission denied"):
            refused()
    assert root.read_text("/home/user/roots") == "secret"


def test_each_failure_names_its_cause(sandbox):
    files = sandbox.files
    sandbox.run("mkdir -p /odd/full; touch /odd/full/file; mkfifo /odd/fifo; ln -s loop /odd/loop").check()
    for kind, words, attempt in (
        (NotFound, "/odd/absent: No such file", lambda: files.read("/odd/absent")),
        (InvalidRequest, "Is a directory", lambda: files.write("/odd/full", "")),
        (InvalidRequest, "not a regular file", lambda: files.read("/odd/fifo")),
        (InvalidRequest, "not a regular file", lambda: files.read("/dev/zero")),
        (InvalidRequest, "Too many levels", lambda: files.read("/odd/loop")),
        (InvalidRequest, "Not a directory", lambda: files.list("/odd/full/file")),
        (Conflict, "not empty", lambda: files.remove("/odd/full")),
        (Conflict, "File exists", lambda: files.mkdir("/odd/full", parents=False)),
        (InvalidRequest, "root directory", lambda: files.remove("/odd/..", recursive=True)),
        (InvalidRequest, "no user 'nobody2'", lambda: files.as_user("nobody2").stat("/")),
    ):
        with pytest.raises(kind, match=words):
            attempt()
    assert files.read("/proc/meminfo").startswith(b"MemTotal")


def test_an_overwrite_is_whole_or_nothing(sandbox):
    files = sandbox.files
    sandbox.run(
        "mkdir /atomic; cd /atomic; echo old >real; chown 7:8 real; chmod 4751 real; ln -s real link"
    ).check()

    def parts(fail):
        yield b"new" * 100_000
        eventually(lambda: len(files.list("/atomic")) == 3, "the temporary file")
        assert files.read("/atomic/real") == b"old\n"
        if fail:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        files.write("/atomic/link", parts(fail=True))
    eventually(lambda: len(files.list("/atomic")) == 2, "the temporary file to go")
    written = files.write("/atomic/link", parts(fail=False))
    assert (written.name, written.size_bytes, written.uid, written.gid, written.mode) == (
        "real",
        300_000,
        7,
        8,
        0o4751,
    )
    assert files.stat("/atomic/link").symlink_target == "real"


def test_a_file_larger_than_memory_goes_in_and_out_and_the_server_stays_flat(server, create):
    files, block = create(memory_mib=128).files, os.urandom(2**20)
    before = host.resident_mib(server.pid("api"))
    sent, received, peaks = hashlib.sha256(), hashlib.sha256(), []

    def stall():
        time.sleep(1)  # Long enough for all of it to pile up, if anything let it.
        peaks.append(host.resident_mib(server.pid("api")))

    def parts():
        for number in range(200):
            sent.update(part := block[number:] + block[:number])
            yield part
            if number == 100:
                stall()

    def take(part):
        if len(peaks) < 3:
            stall()
        received.update(part)

    files.write("large", parts())
    files.read_into("large", take)
    assert received.digest() == sent.digest()
    assert max(peaks) - before < 40
    assert files.read("large", offset=2**20, length=5) == block[1:6]


def test_a_full_disk_keeps_the_old_file(create):
    sandbox = create(memory_mib=128, disk_mib=1024)  # A size that other tests boot too.
    sandbox.run("fallocate -l $(($(df -m --output=avail / | tail -n 1) - 20))M /most").check()
    files = sandbox.files
    files.write("/full/kept", "old")
    with pytest.raises(FailedPrecondition, match="No space left"):
        files.write("/full/kept", (b"x" * 2**20 for _ in range(100)))
    assert [(info.name, info.size_bytes) for info in files.list("/full")] == [("kept", 3)]


def test_a_directory_keeps_its_modes_and_links_both_ways(sandbox, tmp_path):
    (tree := tmp_path / "tree" / "deep").mkdir(parents=True)
    (tree / "\udcffrun").write_text("#!/bin/sh\n")
    (tree / "\udcffrun").chmod(0o750)
    (tree / "hard").hardlink_to(tree / "\udcffrun")
    (tree / "soft").symlink_to("/etc/passwd")
    (tree / "empty").mkdir(0o500)
    os.utime(tree / "hard", (1e9, 1e9))

    def described(top):
        found = ((path, path.lstat()) for path in sorted(top.rglob("*")))
        return [
            (
                path.relative_to(top),
                status.st_mode,
                path.is_symlink() and path.readlink(),
                path.name == "hard" and (status.st_nlink, status.st_mtime),
            )
            for path, status in found
        ]

    sandbox.files.as_user("user").upload(tree.parent, "copied")
    assert sandbox.run("stat -c '%a %h %U' /home/user/copied/deep/hard").stdout == "750 2 user\n"
    sandbox.files.download("/home/user/copied", tmp_path / "back")
    assert described(tmp_path / "back") == described(tree.parent)


def test_a_watch_reports_changes_and_says_when_it_may_have_missed_some(create):
    sandbox = create()
    sandbox.files.mkdir("/w/old")
    with sandbox.files.watch("/w", recursive=True) as watch:
        sandbox.files.write("/w/old/a", "1")
        sandbox.files.write("/w/old/a", "2")
        sandbox.run("cd /w; chmod 600 old/a; mv old/a b; rm b").check()
        expected = ["created old/a", "modified old/a", "chmod old/a", "renamed old/a", "created b"]
        assert [f"{event.kind} {event.path[3:]}" for event in (next(watch) for _ in expected)] == expected
        sandbox.run("mkdir -p /w/new/deeper; touch /w/new/deeper/c").check()
        assert FileEvent("created", "/w/new/deeper/c") in watch
        sandbox.pause()
        sandbox.wake()
        assert FileEvent("missed", "/w") in watch
        sandbox.files.remove("/w", recursive=True)
        assert list(watch)[-1] == FileEvent("removed", "/w")


def test_a_watch_follows_a_replaced_file_and_ends_with_a_moved_directory(sandbox):
    sandbox.files.write("/one/file", "1")
    with sandbox.files.watch("/one/file") as file, sandbox.files.watch("/one") as directory:
        for path in ("/one/other", "/one/file", "/one/file"):
            sandbox.files.write(path, "2")
        assert [next(file), next(file)] == [FileEvent("modified", "/one/file")] * 2
        sandbox.files.move("/one", "/two")
        assert list(directory)[-1] == FileEvent("renamed", "/one")
