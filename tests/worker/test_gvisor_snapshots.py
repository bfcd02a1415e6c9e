"""How gVisor's checkpoint files become a snapshot, and which of them load in the background."""

import os
import shutil

import pytest

from space.linux import files
from space.worker.runtimes.gvisor import background_restore

RECENT = "release-20261109.0"


@pytest.fixture
def pages(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "clone", shutil.copyfile)  # Not every filesystem has reflinks.
    (tmp_path / "pages.img").write_bytes(b"saved")
    return tmp_path / "pages.img"


def test_a_file_that_nobody_can_write_to_is_moved_and_not_copied(pages):
    with pages.open("rb") as reader:
        files.move_or_clone(pages, taken := pages.with_name("taken"))
        assert os.path.samestat(taken.stat(), os.fstat(reader.fileno()))
    assert not pages.exists()


def test_a_kept_descriptor_cannot_change_the_snapshot(pages):
    with pages.open("r+b", 0) as kept:
        files.move_or_clone(pages, taken := pages.with_name("taken"))
        kept.write(b"wrong")
    assert taken.read_bytes() == b"saved"


@pytest.mark.parametrize(
    ("version", "is_allowed"),
    [(RECENT, True), ("release-20260817.0-70-g3c5eee17d", True), ("0.0~20240729.0", False), ("dev", False)],
)
def test_which_releases_load_in_the_background(pages, version, is_allowed):
    background_restore.allow(pages.parent, version)
    assert background_restore.is_allowed(pages.parent) == is_allowed


def test_pages_that_were_cut_short_are_not_loaded_in_the_background(pages):
    background_restore.allow(pages.parent, RECENT)
    os.truncate(pages, 2)
    assert not background_restore.is_allowed(pages.parent)


def test_a_snapshot_with_only_files_gets_no_mark(tmp_path):
    background_restore.allow(tmp_path, RECENT)
    assert list(tmp_path.iterdir()) == []
