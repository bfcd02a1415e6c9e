"""Syncs two local directories with the real client, and the guest's real code in place of a sandbox."""

import errno
import os
import shutil
import stat
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from space.client.sync.engine import Sync
from space.client.sync.records import SyncedDirectory
from space.client.sync.remote import parse_scan
from space.client.transport import finish
from space.guest.fs import mounts, syncing
from space.guest.protocol import CallError
from space.guest.sync import copies, directory, states
from space.guest.sync.copies import Copy, line
from space.model.errors import FailedPrecondition, GuestError, ServiceUnavailable
from tests.harness.host_mounts import read_tree, write_tree


class Pair:
    """`before` has work to do just before a call of that name."""

    def __init__(self, top, files=None, is_read_only=False):
        self.local, self.guest = top.resolve() / "local", top.resolve() / "guest"
        self.local.mkdir()
        self.guest.mkdir()
        self.count, self.before, self.digests = 0, {}, {}
        self.synced = SyncedDirectory(str(self.local), "/src", is_read_only, None, self.local.stat().st_ino)
        write_tree(self.local, files or {})
        self.sync()

    def sync(self, is_thorough=False):
        return finish(Sync(self.synced, self, is_thorough=is_thorough).run())

    def both(self):
        assert read_tree(self.local) == read_tree(self.guest)
        return read_tree(self.local)

    async def scan(self, *, begins, is_thorough):
        with directory.opened(str(self.guest)) as top:
            found, self.digests = states.scan(top, self.digests, 0 if is_thorough else None)
        return parse_scan(b"".join(map(line, [self.count, *found.items()])))

    async def send(self, wanted, take):
        self.before.pop("send", list)()
        with directory.opened(str(self.guest)) as top:
            stream = b"".join(copies.Sender(top, wanted))
        for start in range(0, len(stream), 7):
            take(stream[start : start + 7])

    async def receive(self, listed, stream):
        self.before.pop("receive", list)()
        with directory.opened(str(self.guest)) as top, closing(copies.Receiver(top, listed)) as receiver:
            for part in stream:
                receiver.feed(part)
            receiver.finish()
        return receiver.failed

    async def commit(self, count):
        self.before.pop("commit", list)()
        self.count = count


@pytest.fixture(autouse=True)
def _without_flushing_the_hosts_disks(monkeypatch):
    monkeypatch.setattr(os, "sync", lambda: None)


def cut():
    raise ServiceUnavailable("the connection was cut")


def test_changes_of_every_kind_go_both_ways(tmp_path):
    first = {"a": "1", "b": "1", "d/e": "1", "f/g": "1", "empty/": "", "caf\udce9\n": "1"}
    pair = Pair(tmp_path, first)
    assert pair.both() == first
    (pair.local / "a").unlink()
    shutil.rmtree(pair.guest / "d")
    shutil.rmtree(pair.guest / "f")
    write_tree(pair.local, {"a/inner": "2", "link": "->b"})
    write_tree(pair.guest, {"b": "2", "d": "now a file", "new/deep/file": ""})
    report = pair.sync()
    kept = {"empty/": "", "caf\udce9\n": "1"}
    assert pair.both() == kept | {
        "a/inner": "2",
        "link": "->b",
        "b": "2",
        "d": "now a file",
        "new/deep/file": "",
    }
    assert report.conflicts == report.not_uploaded == report.not_downloaded == {}
    assert (pair.sync().uploaded, pair.sync().downloaded) == (0, 0)


def test_times_and_modes_are_kept_but_never_setuid(tmp_path):
    pair = Pair(tmp_path, {"private": "1"})
    (pair.local / "private").chmod(0o600)
    write_tree(pair.guest, {"private": "2", "tool": "#!/bin/sh"})
    (pair.guest / "tool").chmod(0o6755)
    os.utime(pair.guest / "tool", ns=(0, 1_500_000_000_123_456_789))
    pair.sync()
    tool = (pair.local / "tool").stat()
    assert (tool.st_mode & 0o7100, tool.st_mtime_ns) == (0o100, 1_500_000_000_123_456_789)
    assert stat.S_IMODE((pair.local / "private").stat().st_mode) == 0o600


def test_a_conflict_keeps_both_versions_on_both_sides(tmp_path):
    pair = Pair(tmp_path, {"d/a.py": "1"})
    write_tree(pair.local, {"d/a.py": "mine", "x": "a file"})
    write_tree(pair.guest, {"d/a.py": "theirs", "x/y": "in a directory"})
    report = pair.sync()
    moved = report.conflicts
    theirs = {moved["d/a.py"]: "theirs", f"{moved['x']}/y": "in a directory"}
    assert pair.both() == {"d/a.py": "mine", "x": "a file"} | theirs
    assert not report.not_downloaded


@pytest.mark.parametrize(("deleter", "editor"), [("local", "guest"), ("guest", "local")])
def test_a_deletion_spares_what_the_other_side_has_changed(tmp_path, deleter, editor):
    pair = Pair(tmp_path, {"d/same": "1", "d/edited": "1"})
    shutil.rmtree(getattr(pair, deleter) / "d")
    write_tree(getattr(pair, editor), {"d/edited": "2", "d/e/new": "3"})
    pair.sync()
    assert pair.both() == {"d/edited": "2", "d/e/new": "3"}


@pytest.mark.parametrize(
    ("call", "first", "late"), [("send", "guest", "local"), ("receive", "local", "guest")]
)
def test_a_change_between_the_scan_and_the_copy_is_not_overwritten(tmp_path, call, first, late):
    pair = Pair(tmp_path, {"edited": "1", "deleted": "1"})
    write_tree(getattr(pair, first), {"edited": "first", "new": "first new"})
    (getattr(pair, first) / "deleted").unlink()
    changes = {"edited": "late", "deleted": "late too", "new": "late new"}
    pair.before[call] = lambda: write_tree(getattr(pair, late), changes)
    pair.sync()
    assert sorted(pair.both().values()) == sorted(["first", "first new", *changes.values()])


@pytest.mark.parametrize("downloaded", [{}, {"new": "work"}], ids=["now", "by an interrupted sync"])
def test_downloads_are_on_disk_before_they_count_as_agreed(tmp_path, monkeypatch, downloaded):
    pair, steps = Pair(tmp_path), []
    write_tree(pair.guest, {"new": "work"})
    write_tree(pair.local, downloaded)
    monkeypatch.setattr(os, "sync", lambda: steps.append(read_tree(pair.local)))
    pair.before["commit"] = lambda: steps.append("commit")
    pair.sync()
    assert steps == [{"new": "work"}, "commit"]


def test_where_all_cannot_be_flushed_at_once_each_file_and_directory_is(tmp_path, monkeypatch):
    pair, steps = Pair(tmp_path), []
    write_tree(pair.guest, {"new": "work", "a/b/one": "1", "a/b/two": "2"})
    monkeypatch.setattr(copies, "_CAN_FLUSH_ALL", False)
    monkeypatch.delattr(os, "sync")
    monkeypatch.setattr(os, "fsync", lambda fd: steps.append(os.fstat(fd).st_ino))
    pair.before["commit"] = lambda: steps.append("commit")
    pair.sync()

    def inodes(*names):
        return sorted((pair.local / name).stat().st_ino for name in names)

    assert sorted(steps[:3]) == inodes("new", "a/b/one", "a/b/two")
    assert sorted(steps[3:6]) == inodes(".", "a", "a/b")
    assert steps[6:] == ["commit"]


def test_a_rollback_of_the_sandbox_takes_nothing_from_the_user(tmp_path):
    pair = Pair(tmp_path, {"a": "old"})
    shutil.copytree(pair.guest, checkpoint := tmp_path / "checkpoint")
    count = pair.count
    write_tree(pair.local, {"a": "new", "b": "later"})
    pair.sync()
    shutil.rmtree(pair.guest)
    checkpoint.rename(pair.guest)
    pair.count = count
    moved = pair.sync().conflicts["a"]
    assert pair.both() == {"a": "new", "b": "later", moved: "old"}


def test_a_local_directory_that_is_gone_or_replaced_deletes_nothing(tmp_path):
    pair = Pair(tmp_path, {"a": "1"})
    pair.local.rename(tmp_path / "elsewhere")
    with pytest.raises(FailedPrecondition, match="cannot sync"):
        pair.sync()
    pair.local.mkdir()
    pair.sync()
    assert pair.both() == {"a": "1"}


def test_an_unreadable_directory_does_not_count_as_empty(tmp_path, monkeypatch):
    pair = Pair(tmp_path, {"d/a": "1"})
    child, locked = directory.Directory.child, (pair.guest / "d").stat()

    def refusing(self, name):
        if os.path.samestat(self.status(name), locked):
            raise PermissionError(errno.EACCES, "Permission denied")
        return child(self, name)

    monkeypatch.setattr(directory.Directory, "child", refusing)
    assert pair.sync().not_downloaded == {"d": "Permission denied"}
    assert read_tree(pair.local) == {"d/a": "1"}


def test_what_a_mount_in_the_sandbox_hides_is_not_deleted(tmp_path, monkeypatch):
    pair, points = Pair(tmp_path, {"d/a": "1"}), set()
    monkeypatch.setattr(mounts, "points", lambda: {Path("/"), *points})
    monkeypatch.setattr(syncing, "_RECORDS", tmp_path / "records")

    async def scan(**_):
        return pair.count, syncing._scan(str(pair.guest), (os.geteuid(), os.getegid()), False, False)[1]

    pair.scan = scan
    (pair.guest / "d/a").rename(pair.guest / "d/in the mount")
    points.add(pair.guest / "d")
    assert not pair.sync().not_downloaded
    points.add(pair.guest)
    with pytest.raises(CallError, match="a mount in the sandbox covers it"):
        pair.sync()
    assert read_tree(pair.local) == {"d/a": "1"}


def test_work_that_has_no_place_here_is_reported(tmp_path):
    pair = Pair(tmp_path)
    os.mkfifo(pair.local / "pipe")
    os.mkfifo(pair.guest / "other")
    write_tree(pair.guest, {"pipe": "work"})
    assert list(pair.sync().not_downloaded) == ["pipe"]


def test_nothing_comes_back_to_a_read_only_directory(tmp_path):
    pair = Pair(tmp_path, {"a": "1", "b": "1", "c": "1"}, is_read_only=True)
    (pair.guest / "c").unlink()
    write_tree(pair.guest, {"a": "theirs", "b": "theirs", "new": "theirs"})
    write_tree(pair.local, {"a": "mine"})
    pair.sync()
    assert read_tree(pair.local) == {"a": "mine", "b": "1", "c": "1"}
    assert read_tree(pair.guest) == {"a": "mine", "b": "theirs", "new": "theirs"}


def test_a_thorough_sync_finds_a_write_that_left_the_times_alone(tmp_path):
    pair = Pair(tmp_path, {"mapped": "1"})
    write_tree(pair.guest, {"mapped": "2"})
    pair.digests = {states.stamp_of((pair.guest / "mapped").stat()): pair.synced.agreed["mapped"][1:]}
    pair.sync(is_thorough=True)
    assert pair.both() == {"mapped": "2"}


def test_no_link_is_followed_and_no_other_name_of_a_file_is_written(tmp_path):
    outside = write_tree(tmp_path / "outside", {"secret": "kept", "linked": "kept too"})
    pair = Pair(tmp_path, {"out": f"->{outside}", "file": f"->{outside}/secret", "d/": ""})
    (pair.local / "hard").hardlink_to(outside / "linked")
    pair.sync()
    assert "kept" not in read_tree(pair.guest).values()
    for name in ("out", "file"):
        (pair.guest / name).unlink()
    write_tree(pair.guest, {"out/secret": "x", "file": "x", "hard": "x", "d/secret": "x"})
    pair.before["send"] = lambda: [(pair.local / "d").rmdir(), (pair.local / "d").symlink_to(outside)]
    pair.sync()
    assert read_tree(outside) == {"secret": "kept", "linked": "kept too"}
    assert pair.both()["out/secret"] == "x"


@pytest.mark.parametrize(
    "entries",
    [
        [["../x", "f0"]],
        [["/x", "f0"]],
        [["..", "d"], ["../x", "f0"]],
        [["a", "d"], ["a/..", "d"]],
        [["no/parent", "f0"]],
        [["a/" * depth + "a", "d"] for depth in range(states.MAX_DEPTH + 1)],
        [["a", ""]],
        [["a", 1]],
        ["a"],
    ],
)
def test_a_list_that_no_directory_could_have_is_refused(entries):
    with pytest.raises(GuestError, match="damaged"):
        parse_scan(b"".join(map(line, [0, *entries])))


@pytest.mark.parametrize(
    ("stream", "error"),
    [
        (line(["l/etc", 0, 0]), copies.DamagedStream),
        (line(["f", 0, 0]) + line(-1), copies.DamagedStream),
        (line(["f", 0, 0]) + line(2) + b"a", copies.DamagedStream),
        (line(None) + line(None), copies.DamagedStream),
        (b"[" * 40_000, copies.DamagedStream),
        (line(["f", 0, 0]) + line(11), copies.TooLarge),
    ],
    ids=["kind", "length", "cut", "extra", "endless", "large"],
)
def test_a_bad_stream_leaves_no_file(tmp_path, stream, error):
    with directory.opened(str(tmp_path.resolve())) as top:
        receiver = copies.Receiver(top, [Copy("a", "f")], max_bytes=10)
        with pytest.raises(error), closing(receiver):
            receiver.feed(stream), receiver.finish()
    assert not list(tmp_path.iterdir())


STEPS = st.tuples(
    st.sampled_from(["local", "guest"]),
    st.sampled_from(["write", "write", "remove", "mkdir", "sync", "send", "receive", "commit"]),
    st.sampled_from(["a", "b", "a/a", "a/b", "a/b/a"]),
)


@settings(max_examples=150)
@given(st.lists(STEPS, min_size=5, max_size=25))
def test_no_content_is_lost_unless_somebody_removed_it(steps):
    def clear(path):
        below = read_tree(path).values() if path.is_dir() else [path.read_text()] if path.exists() else []
        wanted.difference_update(below)
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    with tempfile.TemporaryDirectory() as top:
        pair, wanted = Pair(Path(top), {"a/a": "first"}), {"first"}
        for number, (side, action, name) in enumerate(steps):
            path = getattr(pair, side) / name
            if action in ("write", "remove", "mkdir"):
                for parent in filter(Path.is_file, reversed(path.parents)):
                    clear(parent)
                clear(path)
                if action != "remove":
                    write_tree(getattr(pair, side), {name if action == "write" else f"{name}/": str(number)})
                wanted |= {str(number)} if action == "write" else set()
                continue
            pair.before = {action: cut}
            try:
                pair.sync()
            except ServiceUnavailable:
                continue
        pair.before = {}
        assert not pair.sync().not_downloaded
        assert wanted <= set(pair.both().values())
