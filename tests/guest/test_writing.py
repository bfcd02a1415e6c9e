import io
import os
import stat
import tarfile
import tracemalloc
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from space.guest.fs import archives, files, mounts
from space.guest.fs.packing import walk
from space.guest.fs.staging import Staging
from space.guest.fs.writing import open_target, rename_to_new, sync_path, temporary_name
from space.guest.protocol import MAX_INLINE_BYTES, CallError
from tests.harness.oci import layer, member

HOST = SimpleNamespace(parts=lambda: iter([memoryview(b"new")]))


@pytest.mark.parametrize(
    ("how", "old", "expected"),
    [
        ("replace", b"old", [("-rw-r-----", b"old"), ("drwxr-x---", b"new")]),
        ("append", b"old", [("-rw-r-----", b"oldnew")]),
        ("append", None, [("-rw-r-----", b"new"), ("drwxr-x---", b"new")]),
    ],
)
def test_a_write_syncs_its_data_and_mode_and_then_its_name(tmp_path, monkeypatch, how, old, expected):
    path, synced = tmp_path / "file", []
    tmp_path.chmod(0o750)
    if old:
        path.write_bytes(old)

    def record(fd):
        synced.append((stat.filemode(os.fstat(fd).st_mode), path.read_bytes()))

    monkeypatch.setattr(os, "fsync", record)
    with open_target(path) as target:
        getattr(target, how)(HOST, lambda fd: os.fchmod(fd, 0o640))
    assert synced == expected


@pytest.mark.parametrize(("size", "expected"), [(MAX_INLINE_BYTES, "d"), (MAX_INLINE_BYTES + 1, "-d")])
def test_on_a_disk_that_writes_in_order_a_small_write_has_one_sync(tmp_path, monkeypatch, size, expected):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(stat.filemode(os.fstat(fd).st_mode)[0]))
    with open_target(tmp_path / "file") as target:
        target.replace(SimpleNamespace(parts=lambda: [bytes(size)]), lambda fd: None, writes_in_order=True)
    assert "".join(synced) == expected


def test_a_replacement_has_its_owner_and_the_old_mode_before_its_rename(tmp_path, monkeypatch):
    path, owners, synced = tmp_path / "file", {}, []
    path.write_bytes(b"old")
    path.chmod(0o751)

    def record(fd):
        synced.append((owners.get(fd), stat.filemode(os.fstat(fd).st_mode), path.read_bytes()))

    # Only root can really give a file away.
    monkeypatch.setattr(os, "fchown", lambda fd, *owner: owners.update({fd: owner}))
    monkeypatch.setattr(os, "fsync", record)
    with open_target(path, (7, 8)) as target:
        target.replace(HOST, lambda fd: None)
    assert synced[0] == ((7, 8), "-rwxr-x--x", b"old")


def test_a_new_file_does_not_replace_one_that_appears_while_it_arrives(tmp_path):
    path = tmp_path / "file"

    def parts():
        yield b"uploaded"
        path.write_bytes(b"appeared")

    with pytest.raises(FileExistsError), open_target(path) as target:
        target.replace_with(parts(), only_new=True)
    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(path, b"appeared")]


def test_the_kernel_keeps_a_name_that_is_taken_after_the_check(tmp_path, monkeypatch):
    source, target = tmp_path / "source", tmp_path / "target"
    source.write_text("moved")

    def take_it(*_, **__):
        target.write_text("kept")
        raise FileNotFoundError

    with monkeypatch.context() as patch, pytest.raises(FileExistsError):  # noqa: PT012
        patch.setattr(os, "lstat", take_it)
        rename_to_new(source, target)
    assert (source.read_text(), target.read_text()) == ("moved", "kept")


class Upload(io.BytesIO):
    heartbeats = nullcontext

    def reply(self, message):
        pass


def request(**fields):
    unset = "name owner new_owner uid gid mode parents_mode"
    flags = "recursive with_details keeps_owners restamps is_exact"
    return dict.fromkeys(unset.split()) | dict.fromkeys(flags.split(), False) | fields


def test_an_upload_syncs_its_data_and_then_its_names_and_modes(tmp_path, monkeypatch):
    upload, directory, synced = Upload(), tarfile.TarInfo("dir"), []
    directory.type, directory.mode = tarfile.DIRTYPE, 0o710
    with tarfile.open(fileobj=upload, mode="w") as archive:
        archive.addfile(directory)
        archive.addfile(tarfile.TarInfo("dir/file"))
    upload.seek(0)

    def record():
        synced.append(((tmp_path / "dir/file").exists(), (tmp_path / "dir").stat().st_mode & 0o777 == 0o710))

    monkeypatch.setattr(os, "sync", record)
    archives.unpack(upload, **request(path=str(tmp_path)))
    assert synced == [(False, False), (True, True)]


def test_a_layer_replaces_what_is_in_its_way_or_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sync", lambda: None)
    top = str(tmp_path / "top")

    def listing():
        return {name: stat.filemode(path.lstat().st_mode)[0] for path, name in walk(Path(top))}

    old = layer("real/kept", "link -> real", "file", "tree/deep/gone", "merged/kept")
    archives.unpack(Upload(old), **request(path=top))
    before, new = listing(), layer("link/", "link/new", "file/", "tree -> real", "merged/", "merged/new")
    with pytest.raises(CallError, match="not a whole tar"):
        archives.unpack(Upload(new[: 6 * tarfile.BLOCKSIZE]), **request(path=top, is_layer=True))
    assert listing() == before

    archives.unpack(Upload(new), **request(path=top, is_layer=True))
    directories = dict.fromkeys([".", "real", "link", "file", "merged"], "d")
    regular = dict.fromkeys(["real/kept", "link/new", "merged/kept", "merged/new"], "-")
    assert listing() == directories | regular | {"tree": "l"}
    assert len(list(Path(top).iterdir())) == 5


def test_an_upload_holds_no_object_for_each_directory(tmp_path, monkeypatch):
    count, objects_held = 3000, []
    names = [f"directory-{number}\udcff" for number in range(count)]
    members = [member(f"{name}/", mode=0o750, mtime=number) for number, name in enumerate(names)]
    upload = Upload(layer(*members))

    def measure():
        if tracemalloc.is_tracing():
            objects_held.append(len(tracemalloc.take_snapshot().traces))
            tracemalloc.stop()

    monkeypatch.setattr(os, "sync", measure)
    tracemalloc.start()
    try:
        archives.unpack(upload, **request(path=str(tmp_path)))
    finally:
        tracemalloc.stop()
    assert objects_held[0] < count
    statuses = [(tmp_path / name).stat() for name in names]
    assert [(each.st_mode & 0o777, each.st_mtime) for each in statuses] == [(0o750, n) for n in range(count)]


@pytest.mark.parametrize(
    ("call", "fields", "expected"),
    [
        (files.remove, {"path": "a/file"}, {"a": []}),
        (files.remove, {"path": "a", "recursive": True}, {".": ["b"]}),
        (files.rename, {"path": "a/file", "new_path": "b/moved"}, {"a": [], "b": ["moved"]}),
        (files.make_directory, {"path": "b/c/d", "parents": True}, {"b": ["c"], "b/c": ["d"], "b/c/d": []}),
        (files.set_permissions, {"path": "a", "mode": 0o700}, {"a": ["file"]}),
    ],
)
def test_a_change_syncs_each_directory_that_it_touched(tmp_path, monkeypatch, call, fields, expected):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        Path(name).mkdir()
    Path("a/file").touch()
    synced = {}

    def record(fd):
        path = Path(f"/proc/self/fd/{fd}").resolve().relative_to(tmp_path)
        synced[str(path)] = sorted(child.name for child in path.iterdir())

    monkeypatch.setattr(os, "fsync", record)
    call(Upload(), **request(**fields))
    assert synced == expected


def test_a_path_that_cannot_be_opened_is_synced_with_everything_else(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "sync", lambda: synced.append("all"))
    sync_path("/proc")
    assert synced == []
    sync_path(tmp_path / "gone")
    assert synced == ["all"]


def test_a_walk_is_sorted_and_depth_first(tmp_path):
    names = ["a", "a/b", "a/b/c", "a/d", "a-", "e"]
    for name in reversed(names):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
    assert list(walk(tmp_path)) == [(tmp_path / name, name) for name in (".", *names)]


def test_a_walk_holds_only_the_names_of_a_large_directory(tmp_path):
    count = 5000
    for number in range(count):
        (tmp_path / f"{number:020}").touch()
    paths = walk(tmp_path)
    next(paths)
    tracemalloc.start()
    try:
        next(paths)
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held_bytes < 150 * count
    assert sum(1 for _ in paths) == count - 1


def test_a_walk_skips_unfinished_writes_and_nothing_else(tmp_path):
    for is_replacing in (False, True):
        (tmp_path / temporary_name(is_replacing)).touch()
        Staging().add(tmp_path / "file", is_replacing).touch()
    (tmp_path / ".space-new-notes").touch()
    assert [name for _, name in walk(tmp_path)] == [".", ".space-new-notes"]


def test_a_download_does_not_enter_the_systems_mounts():
    assert Path("/proc") in mounts.system_points()
    assert Path("/") not in mounts.system_points()
