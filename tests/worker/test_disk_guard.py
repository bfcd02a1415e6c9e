import shutil

import pytest

from tests.harness.disks import mounted
from tests.harness.server import installed
from tests.harness.waiting import eventually


@pytest.fixture
def small_disk(tmp_path):
    with mounted(tmp_path, "3500M") as disk:
        yield disk.path


@pytest.mark.parametrize(
    "runtime",
    [pytest.param("gvisor", marks=pytest.mark.slow), pytest.param("qemu", marks=pytest.mark.exhaustive)],
)
def test_a_sandbox_that_would_fill_the_host_is_paused_and_nobody_loses_a_file(small_disk, runtime):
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
        assert largest.run("echo kept >/note && sync && stat -c %s /big").stdout == f"{size_mib * 2**20}\n"

        largest.delete()
        eventually(
            lambda: shutil.disk_usage(small_disk).free > (size_mib + 256) * 2**20, "the room to come back"
        )
        hog.wake()
        assert [process.id for process in hog.processes()] == [writing.id]
        writing.kill()
        assert hog.run("rm /big; cat /note").stdout == "kept\n"
        assert (hog.info().state, hog.info().failure) == ("running", None)
        hog.delete()
