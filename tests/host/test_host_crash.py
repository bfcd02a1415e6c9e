"""The power goes: every process ends, and whatever was not synced is lost."""

import pytest

from space import Conflict
from tests.harness.counter import Counter
from tests.harness.disks import mounted
from tests.harness.power import cut_power
from tests.harness.server import installed
from tests.harness.waiting import eventually

pytestmark = pytest.mark.slow


def create_with_volume(server, runtime):
    volume = server.client.volumes.create(f"of-{runtime}", size_mib=64)
    return server.client.create(runtime=runtime, memory_mib=256, volumes={"/data": volume.name})


def test_suspended_sandboxes_wake_and_running_ones_start_from_their_disks(tmp_path):
    # No periodic save, so a volume's file can come only from the sandbox's disk.
    settings = {"runtimes": "gvisor,qemu", "volume_save_interval_s": "3600"}
    with mounted(tmp_path, "12G") as disk, installed(disk.path / "data", **settings) as server:
        server.may_log_tracebacks = True
        server.up()
        made = {
            name: server.client.create(runtime="gvisor", memory_mib=256)
            for name in ("gvisor", "gvisor saved", "gvisor paused", "gvisor suspended")
        }
        made["qemu"] = create_with_volume(server, "qemu")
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
        made["gvisor new"] = create_with_volume(server, "gvisor")
        made["gvisor new"].run("echo kept >/tmp/fsynced; echo first >file; sync /tmp/fsynced file").check()
        writers = ("qemu", "gvisor new")
        for name in writers:
            made[name].run(f"echo {name} >/data/fsynced; sync /data/fsynced /data").check()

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
        for name in writers:
            assert made[name].run("cat /data/fsynced").stdout == f"{name}\n"
