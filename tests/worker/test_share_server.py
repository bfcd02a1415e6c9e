"""The operations on a live directory, without a kernel in front of them."""

import os

import pytest

from space.linux import libc
from space.worker.shares.filesystem import Change, Filesystem
from tests.harness.host_mounts import write_tree

ROOT = 1


@pytest.fixture
def files(tmp_path, monkeypatch):
    write_tree(tmp_path, {"share/own": "1", "share/d/": "", "outside": "1"})
    monkeypatch.chdir(tmp_path / "share")
    return Filesystem(0, 0)


def test_a_hard_link_that_is_open_and_removed_does_not_change_the_file_outside(files, tmp_path):
    (tmp_path / "share/hard").hardlink_to(outside := tmp_path / "outside")
    handle = files.open_file(node := files.look_up(ROOT, b"hard").node, os.O_RDONLY)
    files.remove(ROOT, b"hard", os.unlink)
    before = outside.stat()
    for change in (Change(mode=0o777), Change(modified_ns=0)):
        with pytest.raises(FileNotFoundError):
            files.change(node, change)
    files.release(node, handle)
    assert outside.stat() == before


def test_an_open_file_with_no_name_left_can_be_changed(files):
    handle = files.open_file(node := files.look_up(ROOT, b"own").node, os.O_RDONLY)
    files.remove(ROOT, b"own", os.unlink)
    assert files.change(node, Change(mode=0o700)).mode & 0o777 == 0o700
    files.release(node, handle)


def test_an_open_directory_that_has_left_the_share_is_out_of_reach(files, tmp_path):
    handle = files.open_directory(node := files.look_up(ROOT, b"d").node)
    write_tree((tmp_path / "share/d").rename(tmp_path / "away"), {"private": "1"})
    with pytest.raises(FileNotFoundError):
        files.list_directory(node, handle, is_first=True)
    with pytest.raises(FileNotFoundError):
        files.change(node, Change(mode=0o777))
    files.release(node, handle)


def test_a_cached_size_is_that_of_stat(tmp_path):
    status = (path := write_tree(tmp_path, {"file": "hello"}) / "file").stat()
    assert libc.cached_size(path) == ((status.st_dev, status.st_ino), 5)
