"""Directories into the object store and out again, and the collection of what nothing names."""

import functools
import json
import os
import random
import tempfile
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock
from uuid import UUID

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from space.control.keyring import Keyring
from space.images.artifacts import digest_path
from space.model.errors import FailedPrecondition
from space.model.ids import uuid7
from space.settings import Settings
from space.storage import garbage
from space.storage.chunking import MAX_CHUNK_BYTES, cut
from space.storage.chunks import VerifiedChunks
from space.storage.download import download, read_manifest
from space.storage.manifests import DirectoryManifest
from space.storage.objects import Damaged, Unreachable, open_objects
from space.storage.upload import upload

CHUNK_BYTES = 64 * 1024
NAME, VERIFIED = garbage.RunId("tests"), VerifiedChunks()
KEYS = Keyring().with_new_key().object_keys(uuid7())


def put(objects, key, path):
    return upload(objects, key, {"top": path}, KEYS, NAME, VERIFIED)


def get(objects, key, target, digest=None, keys=KEYS):
    target.mkdir()
    download(read_manifest(objects, key, keys, digest), target)
    return target / "top"


def chunks(objects):
    return {listed.key for listed in objects.listing("chunks")}


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "memory").write_bytes(random.Random(1).randbytes(3 * CHUNK_BYTES + 5))
    return path


def test_a_tree_comes_back_as_it_was(objects, tmp_path):
    (tree := tmp_path / "tree" / "empty").mkdir(parents=True)
    tree = tree.parent
    (tree / "nothing").touch()
    (tree / "prögram x").write_text("#!/bin/sh")
    (tree / "prögram x").chmod(0o755)
    (tree / "link").symlink_to("/etc/passwd")
    with (tree / "sparse").open("wb") as sparse:
        sparse.write(bytes(CHUNK_BYTES))
        for offset in (2**26 - 3, 2**27):
            sparse.seek(offset)
            sparse.write(b"across")
    digest = put(objects, "snapshots/a", tree).digest
    copy = get(objects, "snapshots/a", tmp_path / "copy", digest)
    assert digest_path(copy) == digest_path(tree)
    assert len(chunks(objects)) == 3
    assert (copy / "sparse").stat().st_blocks * 512 < 4 * CHUNK_BYTES


def test_only_what_has_changed_is_stored_again(objects, file):
    put(objects, "snapshots/a", file)
    before = set(objects.listing("chunks"))
    with file.open("r+b") as opened:
        opened.write(b"changed")
    put(objects, "snapshots/b", file)
    assert len(set(objects.listing("chunks")) - before) == 1


def test_a_large_memory_is_cut_into_larger_chunks(tmp_path):
    with (path := tmp_path / "memory").open("wb") as file:
        file.truncate(2**36)
        os.pwrite(file.fileno(), b"x" * 4 * CHUNK_BYTES, 2**35 + 4096)
    assert list(cut(path)) == [(2**35, 4 * CHUNK_BYTES), (2**35 + 4 * CHUNK_BYTES, 4 * CHUNK_BYTES)]


def test_a_manifest_too_large_to_read_is_never_written(objects, file, monkeypatch):
    monkeypatch.setattr("space.storage.upload.MAX_MANIFEST_BYTES", 200)
    with pytest.raises(FailedPrecondition, match="too much to store at once"):
        put(objects, "snapshots/a", file)
    assert not objects.find("snapshots/a")


def test_a_page_more_at_the_start_does_not_change_the_rest(objects, tmp_path):
    (path := tmp_path / "packed").write_bytes(random.Random(2).randbytes(20 * 2**20))
    put(objects, "snapshots/a", path)
    before = chunks(objects)
    path.write_bytes(b"x" * 4096 + path.read_bytes())
    put(objects, "snapshots/b", path)
    assert len(chunks(objects) - before) <= 2 < 40 < len(before)


@given(
    st.lists(st.tuples(st.integers(0, 12 * 2**20), st.integers(0, 3 * 2**20)), max_size=4),
    st.sampled_from(["memory", "disk"]),
)
@settings(max_examples=40)
def test_the_cuts_cover_all_data_once(writes, name):
    with tempfile.TemporaryDirectory() as scratch:
        with (path := Path(scratch, name)).open("wb") as file:
            for offset, size in writes:
                os.pwrite(file.fileno(), random.Random(size).randbytes(size), offset)
        left, end = bytearray(path.read_bytes()), 0
        for offset, size in cut(path):
            assert end <= offset < offset + size <= min(len(left), offset + MAX_CHUNK_BYTES)
            left[offset : (end := offset + size)] = bytes(size)
        assert left.count(0) == len(left)


def test_memory_stays_bounded(objects, tmp_path):
    with (path := tmp_path / "large").open("wb") as large:
        for _ in range(150):
            large.write(os.urandom(2**20))
    tracemalloc.start()
    put(objects, "snapshots/a", path)
    get(objects, "snapshots/a", tmp_path / "copy")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40 * 2**20


@functools.cache
def bomb():
    return zstandard.compress(bytes(2**30))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "is missing"),
        (b"", "is corrupt"),
        (b"not zstd", "is corrupt"),
        (zstandard.compress(b"other"), "is corrupt"),
        (bomb, "is corrupt"),
        (bytes(2**21), "exceeds"),
    ],
    ids=["missing", "empty", "garbled", "another", "bomb", "huge"],
)
def test_a_bad_chunk_is_named_and_never_built_on(objects, file, tmp_path, content, complaint):
    put(objects, "snapshots/a", file)
    # A whole chunk: the file's short last one would refuse the bomb for its size alone.
    key = max(chunks(objects), key=lambda key: len(objects.get(key, 2 * CHUNK_BYTES)))
    content = content() if callable(content) else content
    objects.delete(key) if content is None else objects.put(key, content)
    with pytest.raises(Damaged, match=f"{key[7:]}.* {complaint}"):
        get(objects, "snapshots/a", tmp_path / "copy")
    put(objects, "snapshots/b", file)
    assert get(objects, "snapshots/a", tmp_path / "mended").read_bytes() == file.read_bytes()


def test_a_bucket_that_is_not_there_is_not_taken_for_lost_data(s3):
    with pytest.raises(Unreachable, match="no such bucket"):
        read_manifest(open_objects(Settings(**s3.settings("s3://absent"))).encrypted, "snapshots/a", KEYS)


@pytest.mark.parametrize(
    "entries",
    [
        {"../out": {"kind": "file"}},
        {"/etc/out": {"kind": "file"}},
        {"top": {"kind": "link", "target": "/etc/shadow"}},
        {"top": {"kind": "directory"}, "top/a": {"kind": "link", "target": "/"}, "top/a/b": {"kind": "file"}},
        {"top": {"kind": "file", "size": 1, "chunks": [[1, 1, "0" * 64]]}},
        {"top": {"kind": "file", "size": 1, "chunks": [[0, 1, "../../x"]]}},
    ],
)
def test_a_manifest_cannot_reach_outside(entries):
    with pytest.raises(Damaged, match="is damaged"):
        DirectoryManifest.decode(json.dumps({"version": 1, "entries": entries}), "key")


def test_a_manifest_must_match_its_digest_and_its_version(objects, file):
    digest = put(objects, "snapshots/a", file).digest
    raw = objects.get("snapshots/a", 2**20)
    upload(objects, "snapshots/a", {"toq": file}, KEYS, NAME, VERIFIED)
    with pytest.raises(Damaged, match="does not match its digest"):
        read_manifest(objects, "snapshots/a", KEYS, digest)
    objects.put("snapshots/a", b"3" + raw[1:])
    with pytest.raises(Damaged, match="a later release"):
        read_manifest(objects, "snapshots/a", KEYS)
    with pytest.raises(Damaged):
        garbage.collect(objects, NAME)
    assert len(chunks(objects)) == 4


@pytest.mark.parametrize(
    ("part", "keys"),
    [("plaintext", None), ("encrypted", Keyring({"golden": bytes(32)}).object_keys(UUID(int=1)))],
)
def test_each_format_still_opens(tmp_path, part, keys):
    objects = getattr(open_objects(Settings(object_store=str(Path(__file__).with_name("golden")))), part)
    copy = get(objects, "snapshots/first", tmp_path / "copy", keys=keys)
    assert copy.read_bytes() == bytes(2**19) + b"golden\n"


def test_collection_removes_only_what_nothing_names(objects, file, tmp_path):
    put(objects, "snapshots/a", file)
    file.write_bytes(b"changed" + file.read_bytes()[7:])
    put(objects, "templates/b", file)
    assert garbage.collect(objects, NAME) == 0
    objects.delete("snapshots/a")
    assert garbage.collect(objects, NAME) == 1
    assert get(objects, "templates/b", tmp_path / "copy").read_bytes() == file.read_bytes()
    assert [*objects.listing("pending"), *objects.listing("sweeps")] == []


def test_an_upload_that_lost_its_store_is_collected_by_its_writer_alone(objects, file):
    away = Mock(wraps=objects)
    away.sync.side_effect = away.delete.side_effect = Unreachable("away")
    with pytest.raises(Unreachable):
        put(away, "snapshots/a", file)
    assert garbage.collect(objects, garbage.RunId("another")) == 0
    assert garbage.collect(objects, NAME) > 0
    assert [*objects.listing("pending"), *chunks(objects)] == []


class Interleaved:
    """The same store, which runs `other` in a thread just before its own nth call."""

    def __init__(self, objects, nth, other):
        self._objects, self._left, self._lock = objects, nth, threading.Lock()
        self.other = threading.Thread(target=other)

    def __getattr__(self, name):
        with self._lock:
            self._left -= 1
            if self._left == 0:
                self.other.start()
                self.other.join(0.3)  # It may be waiting for us.
        return getattr(self._objects, name)


@pytest.mark.parametrize("interrupted", ["collector", "writer"])
def test_a_writer_and_a_collector_can_meet_at_any_step(objects, tmp_path, interrupted):
    (file := tmp_path / "file").write_bytes(b"what a deleted snapshot held too")
    steps = {
        "collector": lambda store: garbage.collect(store, NAME),
        "writer": lambda store: put(store, "snapshots/new", file),
    }
    first, (second,) = steps.pop(interrupted), steps.values()
    for nth in range(1, 100):
        put(objects, "snapshots/new", file)
        objects.delete("snapshots/new")
        first(store := Interleaved(objects, nth, lambda: second(objects)))
        if not store.other.ident:
            break
        store.other.join()
        assert get(objects, "snapshots/new", tmp_path / str(nth)).read_bytes() == file.read_bytes()
    assert 6 < nth < 99


def test_many_writers_beside_two_collectors(objects, tmp_path):
    blocks = [random.Random(seed).randbytes(CHUNK_BYTES) for seed in range(6)]
    done = threading.Event()

    def write(writer):
        for number in range(8):
            content = b"".join(random.Random(f"{writer} {number}").sample(blocks, 2))
            (path := tmp_path / f"{writer}-{number}").write_bytes(content)
            put(objects, f"snapshots/{writer}", path)
            assert get(objects, f"snapshots/{writer}", path.with_suffix(".copy")).read_bytes() == content
            objects.delete(f"snapshots/{writer}")

    def collect():
        while not done.is_set():
            garbage.collect(objects, garbage.RunId("collector"))

    with ThreadPoolExecutor(5) as pool:
        collectors = [pool.submit(collect) for _ in range(2)]
        try:
            list(pool.map(write, range(3)))
        finally:
            done.set()
    assert [collector.exception() for collector in collectors] == [None, None]
    garbage.collect(objects, NAME)
    assert chunks(objects) == set()
