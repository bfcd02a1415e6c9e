"""The disk cache among real sandboxes, with a budget of nothing."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from space.rpc.worker import calls
from space.storage.encryption import chunks_named_by
from tests.harness.disks import filled, mounted
from tests.harness.images import busybox_layer, load
from tests.harness.oci import layer, oci_archive
from tests.harness.server import installed
from tests.harness.tenants import Tenant
from tests.harness.waiting import eventually


def collect(server):
    return asyncio.run(server.worker.call(calls.CollectDisk(everything=False)))


def disk_of(server):
    [disk] = server.http.get("/v1/disks").json()["data"]
    return disk


def cached_files(server):
    store = server.installation.store_dir
    return {path for name in ("bases", "roots", "disks") for path in (store / name).glob("[!.]*")}


@contextmanager
def collecting(server):
    has_ended = threading.Event()

    def run():
        while not has_ended.wait(0.05):
            collect(server)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            yield
        finally:
            has_ended.set()
            running.result()


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("gvisor", 1), marks=pytest.mark.slow, id="gvisor"),
        pytest.param(("gvisor", 8), marks=pytest.mark.exhaustive, id="gvisor-long"),
        pytest.param(("qemu", 1), marks=pytest.mark.exhaustive, id="qemu"),
    ],
)
def server(request, data_dirs):
    runtime, rounds = request.param
    with installed(data_dirs(), runtimes=runtime, gateway_processes=1, disk_cache_mib=0) as server:
        server.skips_initdb, server.rounds = True, rounds
        server.up()
        yield server


def add_template(server, tenant, tmp_path, name):
    """Returns its directory on the node."""
    archive = oci_archive([busybox_layer(server, "sh", "cat"), layer(("name", name))], {})
    return server.installation.templates_dir / load(tenant, tmp_path, name, archive).removeprefix("sha256:")


def wait_emptied(server):
    def is_empty():
        collect(server)
        return disk_of(server)["cached_bytes"] == 0

    eventually(is_empty, "the cache to be emptied")


def test_sandboxes_lose_nothing_while_all_that_is_unused_goes(server, tmp_path):
    def live(name):
        for number in range(server.rounds):
            with server.client.create("tiny") as sandbox:
                sandbox.run(f"echo {name}{number} >/note").check()
                sandbox.suspend()
                collect(server)
                sandbox.wake()
                assert sandbox.run("cat /name /note").stdout == f"tiny{name}{number}\n"

    with collecting(server):
        template = add_template(server, server, tmp_path, "tiny")
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(live, "ab"))
        wait_emptied(server)
        assert not template.exists()
        paused = server.client.create("tiny")
    paused.pause()

    # The next worker knows what a sandbox pins.
    collect(server)
    pinned = cached_files(server)
    assert "bases" in {path.parent.name for path in pinned}
    server.kill("worker")
    eventually(lambda: server.http.get("/v1/disks").json()["data"], "the new worker")
    collect(server)
    assert template.exists()
    assert cached_files(server) >= pinned
    assert disk_of(server)["kinds"]["base_snapshots"]["size_bytes"] > 0
    paused.wake()
    assert paused.run("cat /name").stdout == "tiny"

    paused.delete()
    wait_emptied(server)
    assert cached_files(server) == set()
    # A scrape leaves out a node that is slow to answer.
    gauge = 'space_node_disk_cache_budget_bytes{node="local"} 0'
    eventually(lambda: gauge in server.http.get("/metrics").text, "the budget's gauge")


def test_a_template_stays_until_the_store_has_it_whole_for_each_organization(server, tmp_path):
    def store_for(tenant):
        with tenant.client.create("shared") as sandbox:
            sandbox.suspend()

    before, other = set(server.stored("templates/*")), Tenant(server)
    with other.http, other.client:
        template = add_template(server, server, tmp_path, "shared")
        assert add_template(server, other, tmp_path, "shared") == template
        store_for(server)
        [stored] = set(server.stored("templates/*")) - before
        wait_emptied(server)
        assert template.exists()

        for chunk in chunks_named_by("manifest", stored.read_bytes()):
            (server.installation.objects_dir / "v2/chunks" / chunk).unlink()
        store_for(other)
        wait_emptied(server)
        assert template.exists()

        store_for(server)  # It repairs the copy.
        wait_emptied(server)
        assert not template.exists()


@pytest.mark.exhaustive
@pytest.mark.usefixtures("requires_root")
def test_a_cache_within_its_budget_gives_way_before_a_create_is_refused(tmp_path):
    with (
        mounted(tmp_path, "6000M") as disk,
        installed(disk.path / "data", runtimes="gvisor", gateway_processes=1) as server,
    ):
        server.up()
        add_template(server, server, tmp_path, "tiny")
        server.client.create().delete()
        collect(server)
        unused = cached_files(server)
        assert disk_of(server)["cached_bytes"] > 200 * 2**20
        assert "unpacked layers" in server.cli("doctor", check=False).stdout

        # Less than the reserve is left, even if the guard has had no time to look.
        with filled(disk.path, leaving_mib=1000), server.client.create("tiny") as sandbox:
            assert sandbox.run("cat /name").stdout == "tiny"
            assert unused - cached_files(server)
