import shutil

import pytest

from space import Conflict
from tests.harness.disks import mounted
from tests.harness.server import installed
from tests.harness.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def small_disk(tmp_path):
    with mounted(tmp_path, "3500M") as disk:
        yield disk.path


@pytest.mark.parametrize("runtime", ["gvisor", "qemu"])
def test_a_sandbox_that_would_fill_the_host_costs_only_itself(small_disk, runtime):
    with installed(small_disk / "data", runtimes=runtime) as server:
        server.may_log_tracebacks = True
        server.up()
        hog, neighbour = server.client.create(), server.client.create()
        with pytest.raises(Conflict, match="the host ran out of disk"):
            hog.run("dd if=/dev/zero of=/big bs=4M count=1000")
        assert shutil.disk_usage(small_disk).free > 0
        assert neighbour.run("echo kept >/note && sync && cat /note").stdout == "kept\n"
        eventually(lambda: shutil.disk_usage(small_disk).free > 1300 * 2**20, "the room to come back")
        assert server.client.create().run("true").exit_code == 0
        hog.delete()
