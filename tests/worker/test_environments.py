"""Which runtimes a worker offers, and what becomes of an environment after an upgrade."""

import asyncio
import os
import shutil
from dataclasses import replace

import pytest

from space import FailedPrecondition
from space.images.catalog import Environments
from space.images.kernel import build_kernel
from space.model.environment import Environment, OperatingSystem
from space.model.ids import IdKind
from space.rpc.worker import calls
from space.worker.pool import base_snapshots
from space.worker.storage import snapshots
from tests.harness.waiting import eventually

pytestmark = pytest.mark.slow


def listed(server):
    return {item["digest"]: item for item in server.http.get("/v1/environments").json()["data"]}


def start_in(server, spec):
    """As a controller would, for a snapshot that it had on record."""
    sandbox_id = IdKind.SANDBOX.new()
    path = asyncio.run(server.worker.call(calls.Start(sandbox_id, 1, spec)))
    asyncio.run(server.worker.call(calls.RemoveSandbox(sandbox_id, 1)))
    return path


def runtime_count(server):
    """After all that is unused has been collected."""
    asyncio.run(server.worker.call(calls.CollectDisk(everything=True)))
    return len(list(server.installation.artifacts_dir.glob("*/runsc")))


def restart(server, **settings):
    server.down()
    server.configure(**settings)
    return server.up()


def test_the_strongest_working_runtime_is_the_default(server):
    environments = listed(server)
    assert all(
        Environment.model_validate(item["environment"], strict=False).digest == digest
        for digest, item in environments.items()
    )
    [default] = [item["environment"] for item in environments.values() if item["default"]]
    classes = {item["environment"]["isolation"] for item in environments.values()}
    assert default["isolation"] == ("hardware-vm" if "hardware-vm" in classes else "userspace-kernel")


def test_a_snapshot_outlives_an_upgrade_of_its_runtime(own_server, gvisor_copy):
    own_server.configure(gvisor_dir=gvisor_copy)
    own_server.up()
    (sandbox := own_server.client.create()).suspend()
    [base] = own_server.installation.store_dir.glob("bases/*")
    old = snapshots.spec_of(base)

    with (gvisor_copy / "runsc").open("ab") as program:
        program.write(b"a later release")
    assert "still has its earlier runtimes" in own_server.cli("setup").stderr
    restart(own_server)
    environments = listed(own_server)
    [new] = environments.keys() - {old.environment}
    assert (environments[old.environment]["offered"], environments[new]["offered"]) == (False, True)
    assert start_in(own_server, old) == "restore"

    # Under another environment's name, it is refused, and that environment boots for itself.
    shutil.copytree(
        base,
        base.with_name(
            base_snapshots.name_of(replace(old, environment=new), own_server.installation.certificate())
        ),
    )
    assert start_in(own_server, replace(old, environment=new)) == "boot"
    assert "the snapshot restores only into" in own_server.logs()

    os.utime(base, (0, 0))
    restart(own_server)
    assert list(listed(own_server)) == [new]
    assert len(list(own_server.installation.artifacts_dir.glob("*/runsc"))) == 1

    # A wake fetches it. It then stays for as long as the sandbox, and goes without a restart.
    (sandbox := own_server.client.connect(sandbox.id)).wake()
    own_server.empty_cache()
    assert runtime_count(own_server) == 2
    assert sandbox.run("echo hi").stdout == "hi\n"
    sandbox.delete()
    eventually(lambda: runtime_count(own_server) == 1, "the old environment to go")
    assert Environments(own_server.installation.environments_dir).digests() == [new]


def test_each_of_the_three_checks_has_its_own_error(own_server):
    own_server.up()
    own_server.client.create().delete()
    [base] = own_server.installation.store_dir.glob("bases/*")
    spec = snapshots.spec_of(base)
    stored = Environments(own_server.installation.environments_dir)
    good = stored.get(spec.environment)
    lacking = good.model_copy(
        update={"runtime": good.runtime.model_copy(update={"binaries": "sha256:" + "0" * 64})}
    )
    foreign = good.model_copy(update={"host": good.host.model_copy(update={"os": OperatingSystem.MACOS})})
    expected = {
        lacking.digest: "artifacts",
        foreign.digest: "unauthorized",
        "sha256:" + "1" * 64: "undecodable",
    }
    stored.add(lacking)
    stored.add(foreign)
    (own_server.installation.environments_dir / f"{'1' * 64}.json").write_text('{"schema_version": 3}')
    for digest in expected:
        snapshots.publish([], replace(spec, environment=digest), base.with_name(digest[-32:]))

    own_server.kill("worker")
    eventually(lambda: len(listed(own_server)) == 4, "the new worker")
    assert {
        digest: item["problem"]["reason"] for digest, item in listed(own_server).items() if item["problem"]
    } == expected
    for digest, reason in expected.items():
        with pytest.raises(FailedPrecondition) as refused:
            start_in(own_server, replace(spec, environment=digest))
        assert refused.value.details["reason"] == reason
    assert start_in(own_server, spec) == "restore"


def test_the_operator_sets_the_least_isolation(own_server):
    own_server.configure(min_isolation="hardware-vm")
    refused = own_server.cli("up", "--detach", check=False)
    assert refused.returncode == 125
    assert (
        "gvisor is not used: here it would be userspace-kernel, and min_isolation is hardware-vm"
        in refused.stderr
    )

    own_server.configure(min_isolation="Userspace-Kernel", runtimes="gvisor,qemu")
    own_server.up()
    late = own_server.cli("run", "true", check=False, SPACE_MIN_ISOLATION="hardware-vm")
    assert (late.returncode, "Run `space down` first" in late.stderr) == (125, True)
    assert {info.isolation for info in own_server.runtimes().usable} - {"hardware-vm"} == {"userspace-kernel"}


def test_another_package_can_add_a_runtime(own_server, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from space.worker.runtimes.gvisor import Gvisor\nclass Mine(Gvisor):\n    name = 'mine'\n"
    )
    (metadata := tmp_path / "mine-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[space.runtimes]\nmine = mine:Mine\nbroken = mine:Absent\n")
    own_server.env["PYTHONPATH"] = str(tmp_path)
    own_server.configure(runtimes="mine")
    assert "Runtime mine, userspace-kernel" in own_server.up().stderr
    assert own_server.client.create(runtime="mine").run("echo hi").stdout == "hi\n"
    with pytest.raises(FailedPrecondition, match="cannot load mine:Absent"):
        own_server.client.create(runtime="broken")


@pytest.mark.exhaustive
def test_the_operator_can_supply_the_guest_kernel(own_server, tmp_path):
    own_server.configure(runtimes="qemu", guest_kernel=tmp_path / "vmlinux")
    (tmp_path / "vmlinux").write_text("not one")
    assert "vmlinux is not a Linux kernel" in own_server.cli("setup", check=False).stderr

    image_builder = own_server.image_builder()
    build_kernel(next(image_builder.guest_packages.glob("boot/vmlinuz-*")), tmp_path / "vmlinux")
    (tmp_path / "vmlinux").write_bytes((tmp_path / "vmlinux").read_bytes().replace(b"#1 SMP", b"#7 SMP"))
    own_server.configure(guest_kernel_modules=image_builder.guest_packages / "usr/lib/modules")
    own_server.up()
    assert own_server.client.create().run("uname -v").stdout.startswith("#7 SMP")
