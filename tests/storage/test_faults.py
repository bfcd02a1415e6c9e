"""A damaged store and a full disk each give a clear error, and leave the last good state."""

import json
import os

import pytest

from space import CapacityUnavailable, OperationFailed
from space.control.keyring import Keyring
from space.settings import Settings
from space.storage.chunks import key_of
from space.storage.download import read_manifest
from space.storage.objects import open_objects
from space.worker.storage.local_store import LocalStore
from tests.harness.counter import Counter
from tests.harness.disks import filled, mounted
from tests.harness.server import installed
from tests.harness.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def disks(tmp_path_factory):
    with (
        mounted(tmp_path_factory.mktemp("host"), "6G") as host,
        mounted(tmp_path_factory.mktemp("store"), "2G") as store,
    ):
        yield host.path, store.path


@pytest.fixture(scope="module")
def faulty_server(disks):
    with installed(
        disks[0] / "data", runtimes="gvisor", object_store=disks[1], disk_reserve_mib=200
    ) as server:
        server.up()
        yield server


@pytest.fixture
def sandbox(faulty_server):
    with faulty_server.client.create(memory_mib=256) as created:
        created.run("head -c 4M /dev/urandom >/root/own; echo kept >/dev/shm/file").check()
        yield created


def a_chunk_of(server, store, snapshot):
    [(owner,)] = server.sql("SELECT organization_id FROM snapshots WHERE id = $1", snapshot.id)
    keys = Keyring.read(server.installation.keyring_file).object_keys(owner)
    objects = open_objects(Settings(object_store=str(store))).encrypted
    found = read_manifest(objects, f"snapshots/{snapshot.id}", keys)
    return store / "v2" / key_of(found.manifest.entries["checkpoint.img"].chunks[0], found.codec)


@pytest.mark.parametrize(("damage", "complaint"), [(b"garbled", "is corrupt"), (None, "is missing")])
def test_a_bad_chunk_leaves_the_sandbox_as_it_was(faulty_server, disks, sandbox, damage, complaint):
    named = sandbox.checkpoint()
    sandbox.suspend()
    faulty_server.empty_cache()
    for snapshot, attempt, state in (
        (sandbox.snapshots()[0], sandbox.wake, "suspended"),
        (named, lambda: sandbox.rollback(named), "running"),
    ):
        good = (chunk := a_chunk_of(faulty_server, disks[1], snapshot)).read_bytes()
        chunk.write_bytes(damage) if damage else chunk.unlink()
        with pytest.raises(
            OperationFailed, match=f"chunk {chunk.name} of .*{snapshot.id} {complaint}"
        ) as raised:
            attempt()
        assert (raised.value.details["reason"], sandbox.info().state) == ("store_damaged", state)
        chunk.write_bytes(good)
        attempt()
        assert sandbox.run("cat /dev/shm/file").stdout == "kept\n"


def test_storing_a_template_again_mends_it(faulty_server, disks):
    digest = faulty_server.client.store_template("base")
    manifest = json.loads((disks[1] / "v1/templates" / digest.removeprefix("sha256:")).read_text())
    (chunk := disks[1] / "v1/chunks" / manifest["entries"]["rootfs.tar"]["chunks"][1][2]).unlink()
    faulty_server.client.store_template("base")
    assert chunk.exists()


@pytest.mark.parametrize("name", ["checkpoint.img", "pages.img"])
def test_a_damaged_copy_in_the_cache_is_fetched_anew(faulty_server, sandbox, name):
    sandbox.suspend()
    cached = faulty_server.installation.store_dir / "snapshots" / sandbox.snapshots()[0].id / name
    os.truncate(cached, cached.stat().st_size // 2)
    sandbox.wake()
    assert sandbox.run("cat /dev/shm/file").stdout == "kept\n"


def test_a_suspend_into_a_full_store_fails_and_the_sandbox_runs_on(faulty_server, disks, sandbox):
    counter = Counter(sandbox)
    with filled(disks[1], leaving_mib=0):
        for attempt in (sandbox.suspend, lambda: sandbox.checkpoint("name")):
            with pytest.raises(OperationFailed, match="the object store is full"):
                attempt()
        assert (sandbox.info().state, sandbox.snapshots()) == ("running", [])
        counter.assert_counts_on(sandbox)
    assert sandbox.checkpoint("name").name == "name"


def test_a_full_host_refuses_to_save_and_gives_up_its_cache_first(faulty_server, disks, sandbox):
    counter = Counter(sandbox)
    faulty_server.empty_cache()  # Dropping an earlier test's snapshot could make room enough.
    snapshot = sandbox.checkpoint()
    LocalStore(faulty_server.installation).give_back()
    with filled(disks[0], leaving_mib=150):
        eventually(lambda: not faulty_server.cached(), "the cache to give way")
        LocalStore(faulty_server.installation).give_back()
        with filled(disks[0], leaving_mib=150):
            for attempt in (sandbox.suspend, sandbox.fork):
                with pytest.raises(CapacityUnavailable, match="the host's disk is full"):
                    attempt()
            counter.assert_counts_on(sandbox)
    eventually(lambda: [info.id for info in faulty_server.client.list()] == [sandbox.id], "the fork to go")
    sandbox.rollback(snapshot)
    assert sandbox.run("cat /dev/shm/file").stdout == "kept\n"


def test_a_save_needs_room_for_the_memory_that_is_held_and_no_more(faulty_server, disks):
    with faulty_server.client.create(memory_mib=1024) as sandbox:
        sandbox.run("echo kept >/dev/shm/file; head -c 400M /dev/zero >/dev/shm/large").check()
        faulty_server.empty_cache()
        LocalStore(faulty_server.installation).give_back()
        with (
            filled(disks[0], leaving_mib=500),
            pytest.raises(CapacityUnavailable, match=r"a snapshot needs [4-9]\d\d MiB"),
        ):
            sandbox.suspend()
        assert sandbox.run("cat /dev/shm/file; rm /dev/shm/large").stdout == "kept\n"
        eventually(lambda: faulty_server.machine(sandbox)[1].held_bytes() < 200 * 2**20, "its memory back")
        with filled(disks[0], leaving_mib=1000):
            sandbox.suspend()


def test_deleting_makes_room_even_in_a_full_store(faulty_server, disks, sandbox):
    sandbox.suspend()
    chunk = a_chunk_of(faulty_server, disks[1], sandbox.snapshots()[0])
    with filled(disks[1], leaving_mib=0):
        sandbox.delete()
        eventually(lambda: not chunk.exists(), "its collection")
