import io
import tarfile
import warnings

import pytest

from space import FailedPrecondition
from tests.harness.disks import stored_mib
from tests.harness.images import busybox_layer, load
from tests.harness.oci import oci_archive
from tests.harness.waiting import eventually

FILL = """
    set -e; cd /data; mkdir -m 710 dir; echo one >dir/file; ln dir/file hard; ln -s /nowhere soft
    chown 7:8 hard; chmod 4755 hard; touch -d "2001-01-01 0:0:0.123456789" hard; truncate -s 20M holes
    deep=$(printf "%0200d/" $(seq 20))$(printf "%040d" 0); mkdir -p $deep; (cd $deep; touch f)
"""
SHOW = "cd /data; stat -c '%N %a %u %g %h' dir soft; stat -c '%a %u %g %h %y' hard; cat hard; sha256sum holes"

# Python, since the shell cannot make all of these. With `True`, the runtime has every kind.
MAKE = """
import os, socket, stat, struct, sys
os.chdir("/data")
for name in (b"odd\\xff\\nname", b"-", b" ", b"n" * 255):
    open(name, "w").write("x")
os.mkdir("sticky"); os.chmod("sticky", 0o1777); os.chown(" ", 3_000_000, 7); os.chmod(" ", 0o6751)
os.mkfifo("pipe"); os.symlink("nowhere", "link"); os.link("link", "same link", follow_symlinks=False)
socket.socket(socket.AF_UNIX).bind("socket")
with open("vast", "wb") as file:
    for offset in (5, 2**30 + 7):
        file.seek(offset); file.write(b"data")
    file.truncate(3 * 2**29)
if sys.argv[1] == "True":
    os.setxattr("-", b"user.odd=%41\\xff", b"\\0\\xff\\n"); os.setxattr("sticky", "user.empty", b"")
if sys.argv[2] == "True":
    os.setxattr("-", "trusted.note", b"x"); os.mknod("null", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    entries = ((1, 7, -1), (2, 5, 1000), (4, 5, -1), (16, 5, -1), (32, 0, -1))
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr("-", "system.posix_acl_access", acl); os.setxattr("sticky", "system.posix_acl_default", acl)
os.lchown("link", 5, 6); os.utime("-", ns=(0, 1_234_567_890_123_456_789)); os.utime("sticky", (0, 86_400))
for _ in range(25):
    os.mkdir("d" * 200); os.chdir("d" * 200)
open("deep", "w").write("deep"); os.link("deep", "/data/shallow")
"""
LIST = """
import os
def show(depth):
    for name in sorted(os.listdir(b".")):
        status = os.lstat(name)
        try:
            attributes = {key: os.getxattr(name, key) for key in os.listxattr(name)}
        except OSError:
            attributes = {}
        is_directory = os.path.isdir(name)
        links = name not in (b"pipe", b"socket") and status.st_nlink  # gVisor counts two for its own.
        sizes = None if is_directory else (status.st_size, links, status.st_blocks < 8192)
        print(depth, name, oct(status.st_mode), status.st_rdev, sizes, ascii(sorted(attributes.items())))
        print(status.st_uid, status.st_gid, status.st_mtime_ns)
        if is_directory:
            os.chdir(name); show(depth + 1); os.chdir("..")
os.chdir("/data"); show(0)
with open("vast", "rb") as file:
    print([os.pread(file.fileno(), 8, offset) for offset in (0, 2**30 + 4)])
"""


@pytest.fixture
def volume(server):
    yield server.client.volumes.create("data", size_mib=64).name
    server.client.volumes.release("data")
    server.client.volumes.delete("data")


def test_a_volume_keeps_its_files_and_its_size_from_one_sandbox_to_the_next(server, runtime, create, volume):
    with create(volumes={"/data": volume}) as writer:
        before = writer.run(f"{FILL} {SHOW}").check().stdout
        assert "No space left" in writer.run("head -c 70M /dev/zero >/data/big; rm /data/big").stderr
        writer.suspend()  # Deleting it must then look inside its snapshot.
    for other in {runtime, "gvisor"} & {info.runtime for info in server.runtimes().usable}:
        with server.client.create(runtime=other, volumes={"/data": f"{volume}:ro"}) as reader:
            assert reader.run(SHOW).check().stdout == before
            assert "Read-only file system" in reader.run("touch /data/new").stderr


def test_a_working_copy_is_rolled_back_forked_and_started_anew_with_its_sandbox(create, volume):
    with create(volumes={"/data": volume}) as writer:
        writer.run("echo kept >/data/log").check()
        writer.checkpoint("early")
        writer.run("echo undone >>/data/log").check()
        writer.rollback("early")
        with pytest.warns(
            RuntimeWarning, match="only a copy of volume data: its writes there are never saved"
        ):
            [child] = writer.fork()
        assert child.run("echo child >>/data/log; cat /data/log").stdout == "kept\nchild\n"
        writer.suspend()
        writer.start_from_disk()
        writer.run("echo parent >>/data/log").check()
        writer.pause()
    child.delete()
    assert create(volumes={"/data": volume}).files.read_text("/data/log") == "kept\nparent\n"


def test_a_volume_keeps_whatever_its_filesystem_holds(server, create, volume, runtime, is_debians_gvisor):
    with create(volumes={"/data": volume}) as writer:
        writer.run(["python3", "-c", MAKE, str(not is_debians_gvisor), str(runtime != "gvisor")]).check()
        before = writer.run(["python3", "-c", LIST]).check().stdout
    assert "25 b'deep'" in before
    for mount in (volume, f"{volume}:ro"):
        with create(volumes={"/data": mount}) as again:
            assert again.run(["python3", "-c", LIST]).check().stdout == before
            again.run(["python3", "-c", "import os; os.open('/data/pipe', os.O_NONBLOCK)"]).check()
    if runtime != "gvisor" and "gvisor" not in server.runtimes().unavailable:
        with pytest.raises(FailedPrecondition, match="this runtime cannot hold volume data"):
            server.client.create(runtime="gvisor", volumes={"/data": f"{volume}:ro"})


def disk_of(server, sandbox):
    [disk] = server.machine(sandbox)[0].glob("*disk")
    return disk


def test_readers_share_one_copy_that_none_can_change_for_the_others(server, create, volume):
    noted = tarfile.TarInfo("noted")
    noted.pax_headers = {"SCHILY.xattr.user.note": "kept"}
    with create(volumes={"/data": volume}) as writer:
        url, tar = f"/v1/sandboxes/{writer.id}/files/archive?path=/data", noted.tobuf() + bytes(1024)
        server.http.put(url, content=tar).raise_for_status()
        digest = writer.run("head -c 24M /dev/urandom | tee /data/large | cksum").check().stdout
    first, second = (create(volumes={"/data": f"{volume}:ro"}) for _ in range(2))
    disks = [disk_of(server, each) for each in (first, second)]
    assert stored_mib(*disks) - stored_mib(disks[0]) < 12 < 24 <= stored_mib(disks[1])

    # Only the mount is read-only, and root can get beneath it.
    first.run("echo spoiled | dd of=/dev/.space/volume0/data/large conv=notrunc,fsync", user="root").check()
    for reader in (second, create(volumes={"/data": f"{volume}:ro"})):
        assert reader.run("cksum </data/large").stdout == digest
    tar = server.http.get(url.replace(writer.id, second.id)).raise_for_status().content
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        assert archive.getmember("noted").pax_headers["SCHILY.xattr.user.note"] == "kept"


def test_a_reader_keeps_its_version_when_the_volume_is_rewritten_and_deleted(server, create):
    def save(text):
        with create(volumes={"/data": volume.name}) as writer:
            writer.files.write("/data/file", text)

    volume = server.client.volumes.create("versions", size_mib=64)
    save("first")
    reader = create(volumes={"/data": "versions:ro"})
    reader.checkpoint("early")
    reader.suspend()
    save("second")
    later = create(volumes={"/data": "versions:ro"})
    server.client.volumes.delete(volume.name)
    eventually(
        lambda: not list(server.installation.store_dir.glob(f"volumes/{volume.id}*")), "its image to go"
    )
    server.empty_cache()
    reader.wake()
    seen = [reader.files.read_text("/data/file"), reader.fork()[0].files.read_text("/data/file")]
    reader.rollback("early")
    seen.append(reader.files.read_text("/data/file"))
    reader.stop()
    reader.start_from_disk()
    seen += [each.files.read_text("/data/file") for each in (reader, later)]
    assert seen == ["first", "first", "first", "first", "second"]


def test_a_writers_changes_reach_the_object_store_while_it_lives(server, create, volume):
    def wait_saved(text):
        seen = {None}

        def is_saved():
            server.sql("UPDATE volumes SET checked_at = now() - interval '1 day'")  # As if time had passed.
            if (saved_at := server.client.volumes.get(volume).saved_at) in seen:
                return False
            seen.add(saved_at)
            with create(volumes={"/data": f"{volume}:ro"}) as reader:
                return reader.files.read_text("/data/log") == text

        eventually(is_saved, f"a save that holds {text}")

    with create(volumes={"/data": volume}) as writer:
        busy = writer.start("sleep 3600")
        writer.run("echo running >/data/log").check()
        wait_saved("running\n")
        assert [process.id for process in writer.processes()] == [busy.id]
        writer.run("echo suspended >/data/log").check()
        writer.suspend()
        wait_saved("suspended\n")
        assert server.client.volumes.get(volume).failure is None


@pytest.mark.parametrize("is_suspended", [False, True], ids=["running", "suspended"])
def test_a_last_save_that_the_guest_fails_is_made_from_its_disk(server, create, volume, is_suspended):
    writer = create(volumes={"/data": volume})
    # Its agent can then neither find the working copy nor mount it again. Neither change is on the disk.
    writer.run("echo unsynced >/data/log; mv /dev/.space /dev/aside; rm -f /dev/loop-control").check()
    if is_suspended:
        writer.suspend()
        writer.delete()
    else:
        server.sql("UPDATE sandboxes SET ends_at = now(), review_at = now() WHERE id = $1", writer.id)
    eventually(lambda: not server.client.volumes.get(volume).writer_id, "its deletion")
    assert server.client.volumes.get(volume).failure is None
    with create(volumes={"/data": f"{volume}:ro"}) as reader:
        assert reader.files.read_text("/data/log") == "unsynced\n"


def test_a_mount_over_what_the_start_command_uses_is_warned_of(server, runtime, create, volume, tmp_path):
    script = "busybox mkdir -p /data /data2 /logs; cd /data2; exec 3>>/logs/log; >/dev/ready; exec sleep 3600"
    config = {"Cmd": ["sh", "-c", script], "Env": ["PATH=/bin"]}
    archive = oci_archive([busybox_layer(server, "sh", "sleep")], {"config": config})
    load(server, tmp_path, "early", archive, ready_command="test -e /dev/ready", runtime=runtime)
    try:
        mounts = [{"name": volume, "path": "/logs"}]
        through_e2b = server.http.post("/sandboxes", json={"templateID": "early", "volumeMounts": mounts})
        assert (through_e2b.status_code, "open file under /logs" in through_e2b.text) == (400, True)
        assert server.client.volumes.get(volume).writer_id is None
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            writer = create(template="early", volumes={"/data": volume})
        with writer:
            assert writer.run(["busybox", "stat", "-c", "%a", "/data"]).stdout == "777\n"
        with pytest.warns(RuntimeWarning, match=r"process \d+ \(\w+\) was using /data2 before volume data"):
            create(template="early", volumes={"/data2": volume}).delete()
        with pytest.warns(RuntimeWarning, match="was using /logs"):
            writer = create(template="early", volumes={"/logs": volume})
        with writer:
            writer.suspend()
            with pytest.warns(RuntimeWarning, match="was using /logs"):
                writer.start_from_disk()
    finally:
        server.client.templates.delete("early")
