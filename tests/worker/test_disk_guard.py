import os
import shutil
from types import SimpleNamespace

import pytest

from space.worker.machines.machine import RunState
from space.worker.sandboxes.disk_guard import DiskGuard
from tests.harness.disks import filled, mounted
from tests.harness.server import installed
from tests.harness.waiting import eventually


@pytest.fixture
def small_disk(tmp_path):
    with mounted(tmp_path, "4000M") as disk:
        yield disk.path


@pytest.mark.parametrize(
    "runtime",
    [pytest.param("gvisor", marks=pytest.mark.slow), pytest.param("qemu", marks=pytest.mark.exhaustive)],
)
def test_a_sandbox_that_would_fill_the_host_is_paused_and_nobody_loses_a_file(small_disk, runtime):
    with (spare := small_disk / "spare").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, 512 * 2**20)
    with installed(small_disk / "data", runtimes=runtime, runtime=runtime) as server:
        server.may_log_tracebacks = True
        server.up()
        largest, hog = server.client.create(), server.client.create()
        # All but a little of what may be written.
        size_mib = (shutil.disk_usage(small_disk).free // 2**20 - 512) * 2 // 3
        largest.run(f"dd if=/dev/zero of=/big bs=1M count={size_mib} conv=fsync").check()
        # All that is left, and so no more than fits once `largest` is gone, or it would be paused again.
        blocks = shutil.disk_usage(small_disk).free // 2**22 + 1
        writing = hog.start(f"echo kept >/note; dd if=/dev/zero of=/big bs=4M count={blocks}; sleep 3600")
        eventually(lambda: hog.info().state == "paused", "the pause")
        assert "the host is short of disk" in hog.info().failure
        assert shutil.disk_usage(small_disk).free > 0
        # How far the hog got depends on the load, and under a quarter of the reserve any write is paused.
        spare.unlink()
        eventually(lambda: server.cgroup.dirty_bytes() < 16 * 2**20, "the hog's writes to reach the disk")
        assert largest.run("echo kept >/note && sync && stat -c %s /big").stdout == f"{size_mib * 2**20}\n"

        with filled(small_disk, leaving_mib=400):  # While the host is short, it gets the room back at once.
            largest.delete()
            eventually(lambda: shutil.disk_usage(small_disk).free > size_mib * 2**20, "the room to come back")
        hog.wake()
        assert [process.id for process in hog.processes()] == [writing.id]
        writing.kill()
        assert hog.run("rm /big; cat /note").stdout == "kept\n"
        assert (hog.info().state, hog.info().failure) == ("running", None)
        hog.delete()


class Writer:
    """A sandbox as the guard sees it."""

    id = "writer"

    def __init__(self, disk):
        disk.touch()
        self.mib, self.is_paused = 100, False
        self.record = SimpleNamespace(ended=None, run_state=RunState.RUNNING)
        slot = SimpleNamespace(cgroup=SimpleNamespace(dirty_bytes=lambda: 0))
        self.machine = SimpleNamespace(disk=disk, size_mib=lambda: self.mib, slot=slot)

    def write(self, grown_mib):
        self.mib += grown_mib
        os.utime(self.machine.disk, ns=(0, 0))

    def force_pause(self, reason):
        self.is_paused = True


@pytest.mark.parametrize(
    ("free_mib", "grown_mib", "is_paused"),
    [(512, 1000, False), (511, 17, True), (256, 16, False), (255, 0, True), (0, None, False)],
)
def test_the_less_is_free_the_less_a_sandbox_may_write(tmp_path, free_mib, grown_mib, is_paused):
    writer = Writer(tmp_path / "disk")
    guard = DiskGuard(None, None, [writer], None, 1024, None)
    guard.pause_writers(free_mib)
    if grown_mib is not None:
        writer.write(grown_mib)
    guard.pause_writers(free_mib)
    assert writer.is_paused == is_paused
