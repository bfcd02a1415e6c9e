"""A node's images of saved volumes, on a real store and with no sandbox."""

import asyncio
import io
import os
import random
import stat
import tarfile
from dataclasses import replace

import pytest

from space.control.keyring import Keyring
from space.guest.fs.members import ATTRIBUTE, SOCKET
from space.images import volumes
from space.images.ext4 import make_ext4
from space.linux import libc, loop, mounts
from space.model.errors import CapacityUnavailable, FailedPrecondition, OperationFailed
from space.model.ids import IdKind, uuid7
from space.model.limits import MIB
from space.model.shape import Shape
from space.rpc.worker import calls
from space.rpc.worker.messages import VolumeAttachment
from space.settings import Settings
from space.worker.sandboxes.shared_volumes import SharedVolumes
from space.worker.storage import object_keys, overlay, pins
from space.worker.storage.collector import Collector
from space.worker.storage.disk_buffer import DiskBuffer
from space.worker.storage.local_store import LocalStore
from space.worker.storage.object_storage import ObjectStorage
from space.worker.storage.volume_images import VolumeCache
from tests.harness import host
from tests.harness.disks import stored_mib
from tests.harness.waiting import eventually

KEYRING = Keyring().with_new_key()
OURS, THEIRS = (KEYRING.object_keys(uuid7()) for _ in range(2))
SHAPE = Shape(1, 128, 16, (32,))


def member(name, content=b"", **fields):
    info = tarfile.TarInfo(name)
    info.size = len(content)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, io.BytesIO(content)


class Node:
    def __init__(self, settings, store):
        self.store, self.buffer = store, DiskBuffer(store, 0)
        self.storage = ObjectStorage(settings, store, None, None, ())
        self.volumes = SharedVolumes(self.storage, self.buffer)
        self.collector = Collector(store, [VolumeCache(store.volumes_dir)], set, budget_mib=0, reserve_mib=0)
        self.mount = VolumeAttachment(0, IdKind.VOLUME.new(), "data", "/data", True, True)

    def images(self):
        return list(self.store.volumes_dir.iterdir())

    async def save(self, *members):
        async with self.store.scratch() as scratch:
            with tarfile.open(scratch / "tar", "w") as archive:
                for each in members:
                    archive.addfile(*each)
            return await self.storage.store_volume(self.mount.volume_id, scratch / "tar")

    async def new_disk(self, name="disk"):
        """As for a machine's start."""
        (directory := self.store.machines_dir / uuid7().hex).mkdir()
        make_ext4(directory, disk := directory / name, 32, offset_mib=SHAPE.disk_mib)
        with pins.scope():
            async with self.volumes.use([self.mount], SHAPE) as [image]:
                image.clone_into(disk)
        return disk

    async def look(self, disk, read):
        def mount_and_read():
            libc.mount("mounts", at, "tmpfs", 0)
            (top := at / "top").mkdir()
            with loop.attached(disk, SHAPE.disk_mib * MIB, 0, at / "device"):
                libc.mount(str(at / "device"), top, "ext4", libc.MS_NODEV)
            return read(top / "data")

        async with self.store.scratch() as at, mounts.private() as namespace:
            return await namespace.call(mount_and_read)

    async def text(self, disk):
        return await self.look(disk, lambda data: (data / "file").read_text())


@pytest.fixture(scope="module")
def settings(requires_root, tmp_path_factory):
    made = Settings(data_dir=tmp_path_factory.mktemp("node"), disk_reserve_mib=0)
    made.installation.runtime_dir.mkdir(parents=True)
    (store := LocalStore(made.installation)).open()
    yield made
    eventually(lambda: not host.processes_that_mention(f"{made.data_dir}/"), "every jail to end")
    store.close()
    made.installation.runtime_dir.rmdir()


@pytest.fixture
def run(settings):
    """Runs a coroutine function with a new volume of ours."""

    async def with_node(test):
        node = Node(settings, LocalStore(settings.installation))
        with object_keys.using(OURS):
            await test(node)
        await node.volumes.delete(calls.DeleteVolumeImages(node.mount.volume_id))
        assert node.images() == list(node.store.scratch_dir.iterdir()) == []

    return lambda test: asyncio.run(with_node(test))


def test_readers_that_start_at_once_share_one_image_until_the_next_save(run):
    async def test(node):
        await node.save(member("file", b"first"), member("large", random.Random(0).randbytes(12 * MIB)))
        disks = await asyncio.gather(*(node.new_disk() for _ in range(5)))
        [first] = node.images()
        assert 12 <= stored_mib(first / "image", *disks) < 24
        await node.look(disks[0], lambda data: (data / "file").write_text("changed"))
        assert await node.text(await node.new_disk()) == "first"

        await node.save(member("file", b"second"))
        assert [await node.text(disk) for disk in (await node.new_disk(), disks[1])] == ["second", "first"]
        assert len(node.images()) == 1

    run(test)


def test_an_image_leaves_the_cache_with_the_last_machine_that_was_started_with_it(run):
    async def test(node):
        await node.save(member("file", b"kept"))
        disk = await node.new_disk()
        assert await node.collector.collect() == 0
        for other in set(disk.parent.iterdir()) - {disk}:
            other.unlink()
        assert await node.collector.collect() > 0
        assert (node.images(), await node.text(disk)) == ([], "kept")

    run(test)


def test_an_image_serves_neither_another_organization_nor_in_place_of_a_lost_save(run):
    async def test(node):
        number = await node.save(member("file", b"ours"))
        await node.new_disk()
        with object_keys.using(THEIRS), pytest.raises(OperationFailed):
            await node.new_disk()
        await node.new_disk()
        node.mount = replace(node.mount, last_save=number + 1)
        with pytest.raises(OperationFailed, match="has lost the later save"):
            await node.new_disk()

    run(test)


@pytest.mark.parametrize(
    "special",
    [
        member("special", type=tarfile.CHRTYPE, devmajor=1, devminor=3),
        member("special", gid=overlay.GUEST_IDS),
    ],
    ids=["device", "id"],
)
def test_what_only_a_virtual_machine_can_hold_reaches_no_disk_that_the_host_mounts(run, special):
    attributes = {f"{ATTRIBUTE}trusted.note": "x", f"{ATTRIBUTE}user.note": "y"}

    def described(data):
        file, status = data / "file", (data / "special").lstat()
        assert (stat.S_ISCHR(status.st_mode), status.st_gid) == (special[0].ischr(), special[0].gid)
        found = {key: os.getxattr(file, key) for key in os.listxattr(file)}
        return file.stat().st_uid, stat.S_IMODE(file.stat().st_mode), found

    async def test(node):
        await node.save(member("file", uid=7, gid=8, mode=0o6755, pax_headers=attributes), special)
        found = await node.look(await node.new_disk(), described)
        assert found == (7, 0o6755, {"trusted.note": b"x", "user.note": b"y"})
        assert not await node.look(await node.new_disk(overlay.DISK), lambda data: data.exists())

    run(test)


def test_gvisor_gets_an_image_with_a_socket_but_not_one_with_a_pipe(run):
    async def test(node):
        for headers, is_shared in (({SOCKET: "1"}, True), ({}, False)):
            await node.save(member("special", type=tarfile.FIFOTYPE, pax_headers=headers))
            assert await node.look(await node.new_disk(overlay.DISK), lambda data: data.exists()) == is_shared

    run(test)


def test_a_volume_that_its_files_fill_is_read_whole(run):
    """Equal attributes share one block of the filesystem, but their list would take 9 MB."""

    async def test(node):
        note = {f"{ATTRIBUTE}user.note": "\1" * 3000}
        noted = [member(f"noted{number}", pax_headers=note) for number in range(500)]
        await node.save(*noted, member("large", b"x" * 20 * MIB))
        found = await node.look(
            await node.new_disk(),
            lambda data: (os.getxattr(data / "noted499", "user.note"), (data / "large").stat().st_size),
        )
        assert found == (b"\1" * 3000, 20 * MIB)
        # Debian's gVisor needs the list, so its agent fills the working copy itself.
        assert not await node.look(await node.new_disk(overlay.DISK), lambda data: data.exists())

    run(test)


def test_a_save_that_cannot_be_unpacked_is_refused_and_leaves_nothing(run, monkeypatch):
    async def test(node):
        await node.save(member("large", b"x" * 33 * MIB))
        with pytest.raises(FailedPrecondition, match="volume data do not fit; make it larger"):
            await node.new_disk()
        await node.save(member("../file"))
        with pytest.raises(FailedPrecondition, match="data cannot be unpacked: a name leaves its directory"):
            await node.new_disk()
        await node.save(member("file"))
        monkeypatch.setattr(node.buffer, "free_bytes", lambda: -1)
        with pytest.raises(CapacityUnavailable, match="no room for volume data"):
            await node.new_disk()
        assert node.images() == []

    run(test)


def test_the_parser_of_a_tar_has_only_the_capabilities_to_make_files(requires_root, tmp_path, monkeypatch):
    """Its report carries them out of the jail, as the highest id."""
    script = """if True:
        import ctypes, json
        header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert not ctypes.CDLL(None).capget(header, sets)
        print(json.dumps({"highest_id": sets[1] | sets[4] << 32}))
    """
    monkeypatch.setattr(volumes, "_START", script)
    (tar := tmp_path / "tar").touch()
    permitted = volumes.unpack("data", tar, tmp_path, 600, lambda: None).highest_id
    chown, dac_override, fowner, fsetid, mknod = (1 << number for number in (0, 1, 3, 4, 27))
    assert permitted == chown | dac_override | fowner | fsetid | mknod
