"""A sandbox's files outlive its processes, and are those of an ordinary filesystem."""

import asyncio
import subprocess
import warnings
from pathlib import Path

import pytest

from space.images.ext4 import make_ext4
from space.model.shape import Shape
from space.worker.storage import overlay
from tests.harness import host, waiting
from tests.harness.waiting import eventually

HOLDS_DELETED = """
import os, time
for name in ("/root/deleted", "/root/replaced", "/root/new"):
    with open(name, "w") as file:
        file.write(name)
held = [open("/root/deleted"), open("/root/replaced")]
os.remove("/root/deleted")
os.rename("/root/new", "/root/replaced")
print("ready", flush=True)
while not os.path.exists("/root/go"):
    time.sleep(0.1)
print(*(file.read() for file in held))
"""


def test_synced_files_survive_the_runtimes_death(server, create):
    volume = server.client.volumes.create("survivor", size_mib=64)
    sandbox = create(volumes={"/data": volume.name})  # The shape that test_volumes.py boots too.
    sandbox.run("for each in /root /tmp /data; do echo kept >$each/note; done; sync").check()
    server.machine(sandbox)[1].kill()
    eventually(lambda: sandbox.info().state == "failed", "the new state")
    # As after a crash of the host. A stop must not then take its disk for a stored one.
    server.sql("UPDATE sandboxes SET state = 'stopped' WHERE id = $1", sandbox.id)
    sandbox.stop()
    assert sandbox.info().failure
    assert sandbox.start_from_disk() == "own"
    assert sandbox.run("cat /root/note /tmp/note /data/note").stdout == "kept\n" * 3
    sandbox.delete()
    server.client.volumes.delete(volume.name)


def test_an_overwrite_reaches_the_disk_before_the_hosts_kernel_would_write_it(
    server, sandbox, runtime, monkeypatch
):
    if runtime != "gvisor":
        pytest.skip("a virtual machine's sync is its kernel's own")
    read = ["debugfs", "-c", "-R", "cat /upper/root/overwritten", server.machine(sandbox)[0] / overlay.DISK]

    def on_disk():
        return subprocess.run(read, capture_output=True, check=False).stdout

    sandbox.run("echo old >/root/overwritten; sync").check()
    # debugfs does not read the journal, which is all that a sync puts the new file's name and inode in.
    eventually(lambda: on_disk() == b"old\n", "the file")
    sandbox.run("echo new | dd of=/root/overwritten conv=notrunc").check()
    monkeypatch.setattr(waiting, "WAIT_TIMEOUT_S", 25)  # The kernel waits for 30.
    eventually(lambda: on_disk() == b"new\n", "the write")


def test_the_disk_has_its_size_and_a_full_one_still_wakes_and_starts(create):
    sandbox = create(memory_mib=128, disk_mib=1024)

    def free_mib():
        return int(sandbox.run("df -m --output=avail /").stdout.split()[-1])

    assert 900 < int(sandbox.run("df -m --output=size /").stdout.split()[-1]) <= 1024
    sandbox.run(f"fallocate -l {(before := free_mib()) - 100}M /most").check()
    assert 90 < free_mib() <= 100 < before
    sandbox.run("fallocate -l 90M /more; cat /dev/zero >/rest; while mkdir /rest$((n += 1)); do :; done")
    sandbox.suspend()
    sandbox.wake()
    sandbox.suspend()
    sandbox.start_from_disk()
    assert sandbox.run("rm /more && echo fine >/note && cat /note").stdout == "fine\n"


@pytest.mark.usefixtures("requires_root")
def test_a_disk_with_no_inode_left_can_be_mounted_again(tmp_path):
    shape, image, at = Shape(1, 128, 16), tmp_path / overlay.DISK, tmp_path / "mounts"
    (empty := tmp_path / "empty").mkdir()
    make_ext4(empty, image, shape.disk_mib)

    def fill():
        with pytest.raises(OSError, match="No space left"):
            [(at / f"root/{number}").touch() for number in range(10_000)]

    def replace_one():
        (at / "root/0").unlink()
        fill()

    async def mount_thrice():
        for work in (fill, replace_one, replace_one):
            async with overlay.mounted(None, image, shape, at, None) as namespace:
                await namespace.call(work)
            eventually(lambda: not host.loop_devices_under(tmp_path), "the loop device to go")

    asyncio.run(mount_thrice())


def test_files_take_no_memory(server, create, runtime):
    if runtime != "gvisor":
        pytest.skip("a virtual machine caches them in its own memory")
    sandbox, count = create(memory_mib=128), 10_000

    def held_mib():
        return server.machine(sandbox)[1].held_bytes() / 2**20

    make = "import sys\nfor n in range(int(sys.argv[2])): open(f'/root/{sys.argv[1]}{n}', 'w').write('x')"
    sandbox.run(["python3", "-c", make, "warm", str(count // 5)]).check()
    before = held_mib()
    sandbox.run(["python3", "-c", make, "more", str(count)]).check()
    # gVisor hands back the memory of a process some time after its end.
    eventually(lambda: held_mib() < before + 10, "the sandbox to hold no more than before")


def test_owners_and_links_are_as_on_linux(sandbox):
    script = """
        set -e; mkdir /root/links; cd /root/links; echo one >first; ln first second; cat second
        echo two >>first; cat second; chown 1516583083:2000000000 first; stat -c '%h %u %g' second
        cp -a /usr/share/base-files /root/links/copy; mv /usr/share/base-files /usr/share/moved
        diff -r /usr/share/moved copy
    """
    assert sandbox.run(script).check().stdout == "one\none\ntwo\n2 1516583083 2000000000\n"


def test_none_of_its_files_is_mounted_on_the_host(server, sandbox):
    sandbox.run("cp /bin/sh /root/setuid; chmod 4755 /root/setuid").check()
    directory, cgroup = server.machine(sandbox)
    assert host.mounts_under(directory) == []
    for pid in cgroup.pids():
        for line in Path(f"/proc/{pid}/mountinfo").read_text().splitlines():
            if " - overlay " in line and "upperdir=disk/upper" in line:
                assert {"nosuid", "nodev"} <= set(line.split()[5].split(","))


def test_a_process_that_holds_a_deleted_file_costs_no_file(server, create, is_debians_gvisor):
    volume = server.client.volumes.create("held", size_mib=64)
    parent = create(volumes={"/data": volume.name})
    parent.run("echo kept >/data/note").check()
    holder = parent.stream(["python3", "-c", HOLDS_DELETED])
    next(iter(holder))
    holder.detach()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        [child] = parent.fork()
        assert [process.id for process in parent.processes()] == [holder.id]
        parent.suspend()
        parent.wake()
    said = [str(each.message) for each in caught if "processes" in str(each.message)]

    assert len(said) == (3 if is_debians_gvisor else 0)
    for sandbox in (parent, child):
        found = sandbox.run("cat /root/replaced /data/note; hostname; touch /root/go").stdout
        assert found == f"/root/newkept\nsbx-{sandbox.id[-12:]}\n"
        if is_debians_gvisor:
            assert sandbox.processes() == []
        else:
            assert sandbox.process(holder.id).wait().stdout == "ready\n/root/deleted /root/replaced\n"
        sandbox.delete()
    server.client.volumes.delete(volume.name)
