"""The collector on a plain directory. `test_disk_cache.py` has it among real sandboxes."""

import asyncio
import os
from unittest import mock

import pytest

from space.installation import Installation
from space.model import eviction
from space.model.ids import uuid7
from space.model.limits import MIB
from space.worker.storage import pins, template_copies
from space.worker.storage.collector import Cache, Collector, disk_bytes
from space.worker.storage.local_store import LocalStore

RESERVE_MIB = 100


class Files(Cache):
    """Each file's name stands for its spec, and it is said to take 10 MiB."""

    def __init__(self, directory):
        super().__init__("files", directory)
        self.measured, self.needed, self.on_confirm = [], {}, lambda path: True

    def add(self, *names):
        for name in names:
            (self.directory / name).touch()
            os.utime(self.directory / name, (0, len(self.names())))

    def names(self):
        return "".join(sorted(path.name for path in self.paths()))

    def used_by(self, spec):
        return [self.directory / spec]

    def needs(self, path):
        return [self.directory / name for name in self.needed.get(path.name, "")]

    def measure(self, path):
        self.measured.append(path.name)
        return 10 * MIB

    async def confirm(self, path):
        return self.on_confirm(path)


@pytest.fixture
def store(tmp_path):
    made = LocalStore(Installation(tmp_path))
    for directory in (made.scratch_dir, made.bases_dir):
        directory.mkdir(parents=True)
    made.give_back = lambda: None
    return made


@pytest.fixture
def cache(store):
    made = Files(store.bases_dir)
    made.add(*"abcd")
    return made


def collector(store, cache, budget_mib, in_use=()):
    return Collector(store, [cache], lambda: set(in_use), budget_mib=budget_mib, reserve_mib=RESERVE_MIB)


def test_the_least_recently_used_go_unless_a_sandbox_or_a_call_has_them(store, cache):
    with pins.scope():
        with pins.scope():
            pins.take(cache.directory / "b")
        assert asyncio.run(collector(store, cache, 30, in_use="a").collect()) == 10 * MIB
    assert cache.names() == "abd"
    asyncio.run(collector(store, cache, 0, in_use="a").collect())
    assert cache.names() == "a"
    assert list(store.scratch_dir.iterdir()) == []


def test_the_end_of_a_long_use_counts_as_the_last_use(store, cache):
    in_use = {"a"}
    made = collector(store, cache, 40, in_use)

    async def check():
        await made.collect()
        in_use.clear()
        cache.add("e")
        await made.collect()

    asyncio.run(check())
    assert cache.names() == "acde"


def test_a_call_that_comes_and_goes_during_a_collection_keeps_its_files(store, cache):
    def call(path):
        with pins.scope():
            pins.take(cache.directory / "d")
        return True

    cache.needed, cache.on_confirm = {"d": "c"}, call
    asyncio.run(collector(store, cache, 0).collect())
    assert cache.names() == "cd"


def test_what_cannot_be_had_again_stays_with_what_it_needs(store, cache):
    cache.needed, cache.on_confirm = {"b": "a"}, lambda path: path.name != "b"
    asyncio.run(collector(store, cache, 30).collect())
    assert cache.names() == "abd"


@pytest.mark.parametrize(("budget_mib", "left"), [(40, "abcd"), (39, "bcd"), (20, "cd"), (19, "d")])
def test_no_more_goes_than_the_budget_requires(store, cache, budget_mib, left):
    asyncio.run(collector(store, cache, budget_mib).collect())
    assert cache.names() == left


def test_entries_that_must_stay_do_not_each_cost_a_walk_of_the_cache(store, cache):
    """Every template stays while the object store is down, and a walk blocks the worker's loop."""
    cache.on_confirm = lambda path: False

    def walks():
        with mock.patch.object(eviction, "removable", wraps=eviction.removable) as removable:
            assert asyncio.run(collector(store, cache, 0).collect()) == 0
        return removable.call_count

    with_few = walks()
    cache.add(*"efghijkl")
    assert walks() == with_few


def test_a_template_that_is_built_again_is_the_only_copy_until_it_is_stored_again(tmp_path):
    owner = uuid7()
    for is_new in (True, False):
        template_copies.add_owner(tmp_path, owner, is_new=is_new)
        assert template_copies.is_only_copy(tmp_path)
        template_copies.mark_stored(tmp_path, owner)
        assert not template_copies.is_only_copy(tmp_path)


def test_a_short_disk_is_measured_again_until_it_has_room(store, cache):
    # The first shares all its blocks with another file.
    store.free_mib = lambda: RESERVE_MIB + 10 * sum(name not in cache.names() for name in "bcd")
    made = collector(store, cache, 1000)

    async def check():
        for spare_mib, left in ((0, "abcd"), (10, "cd"), (1000, "")):
            await made.make_room(spare_mib)
            assert cache.names() == left

    asyncio.run(check())


def test_a_size_is_measured_once_even_across_workers(store, cache):
    for _ in range(2):
        usage = asyncio.run(collector(store, cache, 1000, in_use="a").usage())
        assert (usage.cached_bytes, usage.kinds["files"].unused_bytes) == (40 * MIB, 30 * MIB)
    assert sorted(cache.measured) == list("abcd")
    store.sizes_file.write_text("{")
    assert asyncio.run(collector(store, cache, 1000).usage()).cached_bytes == 40 * MIB


def test_a_size_counts_a_linked_file_once_and_follows_no_link(tmp_path):
    (tree := tmp_path / "tree").mkdir()
    (tree / "file").write_bytes(os.urandom(MIB))
    (tmp_path / "outside").write_bytes(os.urandom(MIB))
    (tree / "twin").hardlink_to(tree / "file")
    (tree / "link").symlink_to(tmp_path)
    (tree / "hole").touch()
    os.truncate(tree / "hole", 10 * MIB)
    assert MIB <= disk_bytes(tree, tmp_path / "absent") < 2 * MIB
