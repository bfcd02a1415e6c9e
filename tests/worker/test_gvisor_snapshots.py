"""How gVisor's checkpoint files become a snapshot."""

import os
import shutil

import pytest

from space.linux import files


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
