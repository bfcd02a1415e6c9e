"""The power goes: every process ends, and whatever was not synced is lost."""

import pytest

from space import Conflict
from tests.harness.counter import Counter
from tests.harness.disks import mounted
from tests.harness.power import cut_power
from tests.harness.server import installed
from tests.harness.waiting import eventually

pytestmark = pytest.mark.slow


def test_suspended_sandboxes_wake_and_running_ones_start_from_their_disks(tmp_path):
    with mounted(tmp_path, "12G") as disk, installed(disk.path / "data", runtimes="gvisor,qemu") as server:
        server.may_log_tracebacks = True
        server.up()
        made = {
            name: server.client.create(runtime=name.split()[0], memory_mib=256)
            for name in ("qemu", "gvisor", "gvisor saved", "gvisor paused", "gvisor suspended")
        }
        for sandbox in made.values():
            sandbox.run("echo first >/root/file; sync")
        server.client.delete_snapshot(made["gvisor saved"].checkpoint())
        [made["gvisor fork"]] = made["gvisor saved"].fork()
        made["gvisor saved"].run("echo second >/root/file; sync")
        made["gvisor paused"].pause()
        counter = Counter(made["gvisor suspended"])
        counter.process.detach()
        made["gvisor suspended"].suspend()
        many = "mkdir many; for n in $(seq 1500); do echo $n >many/$n; done; touch old; mv old renamed; sync"
        made["gvisor"].run(many).check()
        made["gvisor new"] = server.client.create(runtime="gvisor", memory_mib=256)
        made["gvisor new"].run("echo kept >/tmp/fsynced; echo first >file; sync /tmp/fsynced file").check()

        cut_power(server, disk)
        server.up()
        made = {name: server.client.connect(sandbox.id) for name, sandbox in made.items()}
        (woken := made.pop("gvisor suspended")).wake()
        counter.process, counter.last = woken.process(counter.id), 0
        counter.assert_counts_on(woken)

        found = {}
        for name, sandbox in made.items():
            eventually(lambda: sandbox.info().state == "stopped", "the new state")  # noqa: B023
            why = sandbox.info().failure
            assert "its memory is gone" in why
            with pytest.raises(Conflict, match="start it first"):
                sandbox.wake()
            found[name] = (
                "its disk is kept" in why,
                sandbox.start_from_disk(),
                sandbox.run("cat /root/file").stdout,
            )
            assert (sandbox.info().state, sandbox.info().failure) == ("running", None)
        assert found == {
            name: (True, "own", "second\n" if name == "gvisor saved" else "first\n") for name in made
        }
        # More than gVisor keeps open, which is all that its sync() reaches by itself.
        assert (
            made["gvisor"].run("cat /root/many/* | wc -l; ls /root/renamed").stdout == "1500\n/root/renamed\n"
        )
        assert made["gvisor new"].run("cat /tmp/fsynced").stdout == "kept\n"
