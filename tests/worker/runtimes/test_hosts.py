"""What a virtual machine's snapshots need of the host."""

import sys

import pytest

from space import FailedPrecondition
from space.images.catalog import Environments
from space.model.errors import HostError
from space.worker.runtimes.registry import known_runtimes
from tests.harness.server import installed

# Every Python of the server loads it.
SITE = """
import pathlib, platform
platform.release = pathlib.Path(__file__).with_name("kernel").read_text
"""
# Emulated QEMU, which says of its snapshots what it says on KVM.
AS_ON_KVM = """
from space.worker.runtimes import qemu, vm

class Bound(qemu.Qemu):
    name = "bound"

    @classmethod
    def install(cls, builder, isolation):
        made = super().install(builder, isolation)
        snapshot = vm.kvm_snapshot_profile(made.snapshot.format)
        return made.model_copy(update={"schema_version": 2, "snapshot": snapshot})
"""


@pytest.fixture
def vmm(runtime):
    if runtime == "gvisor":
        pytest.skip("it keeps no state in KVM")
    return runtime


def test_the_probe_fails_if_a_guest_boots_and_cannot_be_restored(server, vmm, monkeypatch):
    adapter = known_runtimes()[0][vmm]
    digest = server.runtimes().choose(vmm, {}).environment
    environment = Environments(server.installation.environments_dir).get(digest)
    module = sys.modules[adapter.__module__]
    save = module._save

    async def save_badly(socket):
        await save(socket)
        socket.with_name("state").write_bytes(b"damaged")

    monkeypatch.setattr(module, "_save", save_badly)
    before = set(server.installation.data_dir.iterdir())
    with pytest.raises(HostError, match=r"a test guest did not restore from its snapshot: \S"):
        adapter(environment, server.image_builder().settings).probe()
    assert set(server.installation.data_dir.iterdir()) == before


def test_a_kernel_upgrade_costs_a_suspended_sandbox_no_file(data_dirs, vmm, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    (tmp_path / "bound.py").write_text(AS_ON_KVM)
    (metadata := tmp_path / "bound-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: bound\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[space.runtimes]\nbound = bound:Bound\n")

    name = "bound" if vmm == "qemu" else vmm
    with installed(data_dirs(), runtimes=name, runtime=name) as server:

        def reboot_into(kernel):
            server.down()
            (tmp_path / "kernel").write_text(kernel)
            server.up()
            return server.client.connect(sandbox.id)

        server.env["PYTHONPATH"] = str(tmp_path)
        (tmp_path / "kernel").write_text("6.12.48-amd64")
        server.up()
        sandbox = server.client.create(memory_mib=128)
        sandbox.run("echo kept >/root/unsynced").check()

        sandbox = reboot_into("6.18.2-amd64")
        with pytest.raises(FailedPrecondition, match=r"need Linux 6\.12 .* is Linux 6\.18 .*`space start`"):
            sandbox.wake()
        assert sandbox.info().state == "suspended"
        server.cli("start", sandbox.id)
        assert sandbox.run("cat /root/unsynced").stdout == "kept\n"
        process = sandbox.start(["sleep", "3600"])

        sandbox = reboot_into("6.18.9-amd64")
        sandbox.wake()
        assert [each.id for each in sandbox.processes()] == [process.id]
