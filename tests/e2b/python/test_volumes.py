import io
import random

import e2b
import pytest
from e2b import VolumeFileType

from sdk import Sandbox, Volume, sh, unique

BLOB = random.Random(0).randbytes(1_500_000)


@pytest.fixture(scope="module")
def shared():
    volume = Volume.create(unique("shared"))
    yield volume
    Volume.destroy(volume.volume_id)


@pytest.fixture
def volume():
    volume = Volume.create(unique("volume"))
    yield volume
    Volume.destroy(volume.volume_id)


def test_a_volume_is_found_until_it_is_destroyed(volume):
    info = Volume.get_info(volume.volume_id)
    assert (info.volume_id, info.name) == (volume.volume_id, volume.name)
    assert e2b.VolumeInfo(volume.volume_id, volume.name) in Volume.list()
    assert Volume.connect(volume.volume_id).list("/") == []
    with pytest.raises(e2b.VolumeException, match="409"):
        Volume.create(volume.name)

    assert (Volume.destroy(volume.volume_id), Volume.destroy(volume.volume_id)) == (True, False)
    assert volume.volume_id not in [info.volume_id for info in Volume.list()]
    with pytest.raises(e2b.NotFoundException):
        Volume.connect(volume.volume_id)
    with pytest.raises(e2b.SandboxException, match=volume.name):
        Sandbox.create(volume_mounts={"/mnt/data": volume.name})


def test_a_bad_name_is_refused():
    with pytest.raises(e2b.VolumeException, match="400"):
        Volume.create("no spaces/or slashes")


def test_files_are_written_and_read_in_every_format(shared):
    written = shared.write_file("/a b+é", "é", uid=1000, gid=1001, mode=0o640)
    assert (written.name, written.path, written.type) == ("a b+é", "/a b+é", VolumeFileType.FILE)
    assert (written.size, written.uid, written.gid, written.mode) == (2, 1000, 1001, 0o640)
    assert shared.get_info("/a b+é").mtime == written.mtime
    assert shared.read_file("/a b+é") == "é"

    shared.write_file("/blob", BLOB)
    assert shared.read_file("/blob", format="bytes") == BLOB
    assert b"".join(shared.read_file("/blob", format="stream")) == BLOB

    with pytest.raises(e2b.VolumeException, match="409"):
        shared.write_file("/blob", "refused", force=False)
    shared.write_file("/blob", io.BytesIO(b""), force=True)
    assert shared.read_file("/blob") == ""


def test_directories(shared):
    with pytest.raises(e2b.NotFoundException):
        shared.make_dir("/tree/b")
    made = shared.make_dir("/tree/b", uid=1000, gid=1000, mode=0o700, force=True)
    assert (made.path, made.type, made.uid, made.mode) == ("/tree/b", VolumeFileType.DIRECTORY, 1000, 0o700)
    with pytest.raises(e2b.VolumeException, match="409"):
        shared.make_dir("/tree/b")
    for path in ("/tree/b/deep", "/tree/a"):
        shared.write_file(path, "x")
    assert [entry.path for entry in shared.list("/tree")] == ["/tree/a", "/tree/b"]
    assert [entry.path for entry in shared.list("/tree", depth=2)] == ["/tree/a", "/tree/b", "/tree/b/deep"]

    changed = shared.update_metadata("/tree/b", gid=7, mode=0o755)
    assert (changed.uid, changed.gid, changed.mode) == (1000, 7, 0o755)
    assert shared.exists("/tree/b/deep")
    shared.remove("/tree")
    assert not shared.exists("/tree")


def test_a_missing_path_is_not_found(shared):
    for call in (
        shared.read_file,
        shared.get_info,
        shared.list,
        shared.remove,
        lambda path: shared.update_metadata(path, mode=0o600),
        lambda path: list(shared.read_file(path, format="stream")),
    ):
        with pytest.raises(e2b.NotFoundException):
            call("/absent")


def test_a_token_is_for_its_own_volume(shared, volume):
    assert shared.exists("/", token=shared.token)
    with pytest.raises(e2b.AuthenticationException):
        shared.exists("/", token=volume.token)


def test_one_sandbox_at_a_time_mounts_a_volume(volume, create):
    volume.write_file("/before", "stored")
    writer = create(volume_mounts={"/mnt/data": volume})
    assert writer.get_info().volume_mounts == [{"name": volume.name, "path": "/mnt/data"}]
    assert sh(writer, "cat before; printf guest >written; ln -s written link", cwd="/mnt/data") == "stored"
    volume.write_file(odd := '/odd/50%10off "é"\n', "odd")
    sh(writer, "ln odd/50* odd/hard; mkfifo odd/pipe; touch odd/$'\\xff'", cwd="/mnt/data")
    with pytest.raises(e2b.SandboxException, match="409"):
        Sandbox.create(volume_mounts={"/mnt/data": volume})

    assert volume.read_file("/written") == "guest"
    link = volume.get_info("/link")
    assert (link.type, link.target) == (VolumeFileType.SYMLINK, "written")
    volume.write_file("/live", "api")
    assert writer.files.read("/mnt/data/live") == "api"

    writer.kill()
    following = create(volume_mounts={"/home/user/elsewhere": volume.name})
    assert sh(following, "cd elsewhere; cat before link live") == "storedguestapi"
    assert sh(following, "cd elsewhere/odd; test -p pipe && stat -c %h hard").strip() == "2"
    following.kill()
    assert [entry.name for entry in volume.list("/odd")] == [odd[5:], "hard", "pipe", "\ufffd"]
    assert volume.read_file(odd) == "odd"
    assert [entry.name for entry in volume.list("/")] == ["before", "link", "live", "odd", "written"]
