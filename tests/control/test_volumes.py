import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from space import Conflict, FailedPrecondition, OperationFailed
from space.worker.storage import overlay
from tests.harness.waiting import eventually

MOUNTED = {"/data": "data"}
SPOIL = "cd /dev/.space/volume{}; mv data aside"


@pytest.fixture
def volumes(server):
    server.client.volumes.create("data", size_mib=64)
    with server.client.create(volumes=MOUNTED) as first:
        first.files.write("/data/file", "first")
    yield server.client.volumes
    for volume in server.client.volumes.list():
        server.client.volumes.release(volume.name)
        server.client.volumes.delete(volume.name)
    eventually(
        lambda: not server.stored("volumes") and not server.sql("SELECT FROM volumes"), "their data to go"
    )


def saved(server):
    with server.client.create(volumes={"/data": "data:ro"}) as reader:
        return reader.files.read_text("/data/file")


def test_one_writer_at_a_time_and_readers_see_the_last_save(server, volumes):
    with ThreadPoolExecutor() as threads:
        attempts = [threads.submit(server.client.create, volumes=MOUNTED) for _ in range(4)]
    [writer] = [attempt.result() for attempt in attempts if not isinstance(attempt.exception(), Conflict)]
    assert volumes.get("data").writer_id == writer.id
    writer.files.write("/data/file", "second")
    assert saved(server) == "first"
    for change in (lambda: volumes.delete("data"), lambda: volumes.grow("data", size_mib=99)):
        with pytest.raises(Conflict, match=writer.id):
            change()
    writer.delete()
    assert (saved(server), volumes.get("data").writer_id) == ("second", None)


def test_a_stop_saves_the_volume_and_the_sandbox_stays_its_writer(server, volumes):
    writer = server.client.create(volumes=MOUNTED)
    writer.run("echo -n second >/data/file").check()
    writer.stop()
    assert (saved(server), volumes.get("data").writer_id) == ("second", writer.id)
    writer.delete()
    assert (saved(server), volumes.get("data").failure) == ("second", None)


def test_a_download_has_the_volumes_below_it_and_no_unfinished_write(server, volumes, tmp_path):
    with server.client.create(volumes={"/top/data": "data"}) as box:
        box.files.write("/top/data/.space-new-0123456789ab", "unfinished")
        box.files.download("/top", tmp_path)
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")} == {"data", "data/file"}


def test_a_released_volume_never_gets_its_old_writers_changes(server, volumes):
    old = server.client.create(volumes=MOUNTED)
    old.files.write("/data/file", "abandoned")
    volumes.release("data")
    old.delete()
    assert saved(server) == "first"


def test_a_delete_that_cannot_save_keeps_the_sandbox_but_a_lifetime_ends_it(server, volumes):
    writer = server.client.create(volumes=MOUNTED)
    ticker = writer.start("while sleep 0.1; do [ ! -e /mended ] || echo tick; done")
    writer.run(f"echo -n second >/data/file; {SPOIL.format(0)}").check()
    with pytest.raises(FailedPrecondition, match=r"not deleted.*No such file"):
        writer.delete()
    writer.files.write("/after", "")
    assert writer.info().state == "running"
    writer.run("cd /dev/.space/volume0; mv aside data; touch /mended").check()
    assert next(iter(writer.process(ticker.id)))
    writer.delete()
    assert saved(server) == "second"

    stubborn = server.client.create(volumes=MOUNTED)
    stubborn.run(f"echo third >/data/file; {SPOIL.format(0)}").check()
    expire(server, stubborn)
    assert stubborn.id in eventually(lambda: volumes.get("data").failure, "the deletion")
    assert saved(server) == "second"


def expire(server, sandbox):
    server.sql("UPDATE sandboxes SET ends_at = now(), review_at = now() WHERE id = $1", sandbox.id)


def test_one_volume_that_cannot_be_saved_spoils_no_other(server, volumes):
    volumes.create("bad", size_mib=16)
    writer = server.client.create(volumes=MOUNTED | {"/bad": "bad"})
    writer.run(f"echo -n second >/data/file; {SPOIL.format(1)}").check()
    with pytest.raises(FailedPrecondition, match="bad: "):
        writer.delete()
    assert saved(server) == "first"
    expire(server, writer)
    eventually(lambda: volumes.get("bad").failure, "the deletion")
    assert (saved(server), volumes.get("data").failure) == ("second", None)


def test_a_fault_of_the_hosts_loses_nothing_even_when_the_time_is_up(server, volumes):
    writer = server.client.create(volumes=MOUNTED)
    writer.files.write("/data/file", "second")
    (objects := server.installation.objects_dir / "v2").rename(aside := objects.with_name("aside"))
    objects.touch()
    try:
        with writer.events() as events:
            expire(server, writer)
            assert next(event for event in events if event.operation).state == "failed"
    finally:
        objects.unlink()
        aside.rename(objects)
    writer.delete()
    assert saved(server) == "second"


def test_a_writer_that_died_saves_what_its_disk_has(server, volumes):
    writer = server.client.create(volumes=MOUNTED, runtime="gvisor")
    writer.files.write("/data/file", "checkpointed")
    writer.checkpoint()
    writer.run("echo -n later >/data/file").check()
    for pid in server.machine(writer)[1].pids():
        with suppress(ProcessLookupError):  # It ended with an earlier one.
            os.kill(pid, signal.SIGKILL)
    eventually(lambda: writer.info().state == "failed", "its end")
    writer.delete()
    assert saved(server) == "later"


def test_a_writer_that_a_crash_takes_back_to_a_snapshot_keeps_the_later_save(server, volumes):
    writer = server.client.create(volumes=MOUNTED)
    writer.checkpoint()
    writer.run("echo -n second >/data/file").check()
    before = volumes.get("data").saved_at
    server.sql("UPDATE volumes SET checked_at = now() - interval '1 day'")
    eventually(lambda: volumes.get("data").saved_at != before, "a save")
    directory, cgroup = server.machine(writer)
    cgroup.kill()
    eventually(lambda: writer.info().state == "failed", "its end")
    (directory / overlay.DISK).unlink()  # As if with its host.
    server.sql("UPDATE sandboxes SET state = 'stopped', was_lost = true WHERE id = $1", writer.id)
    with pytest.warns(RuntimeWarning, match="a volume is newer than its snapshot"):
        writer.wake()
    assert writer.files.read_text("/data/file") == "second"


def test_a_volume_that_the_store_has_lost_is_never_taken_for_empty(server, volumes):
    [folder] = server.stored("volumes")
    [manifest] = folder.iterdir()
    # On the same shelf, or a sweep might take its chunks meanwhile.
    (aside := manifest.with_name("aside")).hardlink_to(manifest)
    manifest.unlink()
    with pytest.raises(OperationFailed, match="object store has no"):
        server.client.create(volumes=MOUNTED)
    eventually(lambda: not volumes.get("data").writer_id, "its release")
    assert not manifest.exists()
    manifest.hardlink_to(aside)
    assert saved(server) == "first"
    aside.unlink()


def test_an_earlier_save_that_is_put_back_in_the_store_is_refused(server, volumes):
    folder = server.installation.objects_dir / "v2/volumes" / volumes.get("data").id
    [first] = folder.iterdir()
    earlier = first.read_bytes()
    with server.client.create(volumes=MOUNTED) as writer:
        writer.files.write("/data/file", "second")
    [last] = folder.iterdir()
    first.write_bytes(earlier)
    aside = last.rename(last.with_name("aside"))
    with pytest.raises(OperationFailed, match="has lost the later save"):
        saved(server)
    aside.rename(last)
    assert saved(server) == "second"
