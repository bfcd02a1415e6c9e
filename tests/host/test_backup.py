"""The manual's steps for a backup and a restore."""

import subprocess

import pytest

from space.linux import files
from space.worker.storage.local_store import LocalStore
from tests.harness.waiting import eventually


def test_restored_disks_reach_the_store_without_a_start(own_server):
    """That is where an older release looks for them."""
    installation = own_server.installation
    assert "no backup has been unpacked" in own_server.cli("restore-disks", check=False).stderr
    installation.templates_dir.mkdir(parents=True)
    (machine := installation.data_dir / "restored-disks/machine").mkdir(parents=True)
    (machine / "disk").write_text("files")
    own_server.cli("restore-disks")
    own_server.assert_nothing_left()
    assert not installation.database_dir.exists()
    (store := LocalStore(installation)).open()
    try:
        assert (store.machines_dir / "machine/disk").read_text() == "files"
    finally:
        store.close()


@pytest.mark.exhaustive
def test_a_restored_backup_has_the_files_of_sandboxes_in_every_state(own_server, tmp_path):
    server, archive, data_dir = own_server, tmp_path / "backup.tar", own_server.installation.data_dir
    server.up()
    server.client.volumes.create("data", size_mib=64)
    writer = server.client.create(memory_mib=256, volumes={"/data": "data"})
    writer.files.write("/data/file", "not saved yet")
    suspended, failed, stopped = made = server.client.create_many(3, memory_mib=256)
    for sandbox in made:
        sandbox.files.write("/file", sandbox.id)
    suspended.suspend()
    server.machine(failed)[1].kill()
    eventually(lambda: failed.info().state == "failed", "its end")
    assert "space down" in server.cli("backup", archive, check=False).stderr
    server.down("--no-suspend")

    server.cli("backup", archive)
    server.assert_nothing_left()
    assert archive.stat().st_mode & 0o777 == 0o600
    assert archive.stat().st_size < 2 * 2**30  # Each disk has 10 GiB, mostly holes.
    assert "must be a new file" in server.cli("backup", archive, check=False).stderr
    files.remove(data_dir)
    data_dir.mkdir(0o700)
    subprocess.run(["tar", "-C", data_dir, "-xf", archive], check=True)
    archive.unlink()
    server.up()

    for sandbox, disk in ((suspended, "snapshot"), (failed, "own"), (stopped, "own")):
        again = server.client.connect(sandbox.id)
        eventually(lambda again=again: again.info().state != "running", "its state")
        assert (again.start_from_disk(), again.files.read_text("/file")) == (disk, sandbox.id)
    server.client.connect(writer.id).delete()
    with server.client.create(memory_mib=256, volumes={"/data": "data:ro"}) as reader:
        assert reader.files.read_text("/data/file") == "not saved yet"
