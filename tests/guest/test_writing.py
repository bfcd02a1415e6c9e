import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from space.guest.fs import mounts
from space.guest.fs.packing import walk
from space.guest.fs.staging import Staging
from space.guest.fs.writing import open_target, temporary_name

HOST = SimpleNamespace(parts=lambda: iter([memoryview(b"new")]))


@pytest.mark.parametrize(
    ("how", "old", "expected"),
    [
        ("replace", b"old", [("file", b"old"), ("directory", b"new")]),
        ("append", b"old", [("file", b"oldnew")]),
        ("append", None, [("file", b"new"), ("directory", b"new")]),
    ],
)
def test_a_write_syncs_its_data_and_then_its_name(tmp_path, monkeypatch, how, old, expected):
    path, synced = tmp_path / "file", []
    if old:
        path.write_bytes(old)

    def record(fd):
        synced.append(("directory" if Path(f"/proc/self/fd/{fd}").is_dir() else "file", path.read_bytes()))

    monkeypatch.setattr(os, "fsync", record)
    with open_target(path) as target:
        getattr(target, how)(HOST, lambda fd: None)
    assert synced == expected


def test_an_upload_syncs_its_data_and_then_its_names(tmp_path, monkeypatch):
    path, staging, synced = tmp_path / "file", Staging(), []
    monkeypatch.setattr(os, "sync", lambda: synced.append(path.exists()))
    staging.add(path, False).touch()
    staging.commit()
    assert synced == [False, True]


def test_a_walk_skips_unfinished_writes_and_nothing_else(tmp_path):
    for is_replacing in (False, True):
        (tmp_path / temporary_name(is_replacing)).touch()
        Staging().add(tmp_path / "file", is_replacing).touch()
    (tmp_path / ".space-new-notes").touch()
    assert [name for _, name in walk(tmp_path)] == [".", ".space-new-notes"]


def test_a_download_does_not_enter_the_systems_mounts():
    assert Path("/proc") in mounts.system_points()
    assert Path("/") not in mounts.system_points()
