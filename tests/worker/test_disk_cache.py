"""The disk cache among real sandboxes, with a budget of nothing."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from space.rpc.worker import calls
from tests.harness.images import busybox_layer, load
from tests.harness.server import installed
from tests.harness.waiting import eventually


def collect(server):
    return asyncio.run(server.worker.call(calls.CollectDisk(everything=False)))


def counts(server):
    [disk] = server.http.get("/v1/disks").json()["data"]
    return {kind: usage["count"] for kind, usage in disk["kinds"].items()}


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


@pytest.mark.parametrize(
    ("runtime", "rounds"),
    [
        pytest.param("gvisor", 2, marks=pytest.mark.slow),
        pytest.param("gvisor", 8, marks=pytest.mark.exhaustive),
        pytest.param("qemu", 1, marks=pytest.mark.exhaustive),
    ],
)
def test_sandboxes_lose_nothing_while_all_that_is_unused_goes(data_dirs, tmp_path, runtime, rounds):
    def live(name):
        for number in range(rounds):
            with server.client.create("tiny") as sandbox:
                sandbox.run(f"echo {name}{number} >/note").check()
                sandbox.suspend()
                collect(server)
                sandbox.wake()
                assert sandbox.run("cat /note").stdout == f"{name}{number}\n"

    with installed(data_dirs(), runtimes=runtime, gateway_processes=1, disk_cache_mib=0) as server:
        server.skips_initdb = True
        server.up()
        with collecting(server):
            load(server, tmp_path, "tiny", busybox_layer(server, "sh", "cat"))
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(live, "ab"))
            paused = server.client.create("tiny")
        paused.pause()

        # The next worker knows what a sandbox pins.
        server.kill("worker")
        eventually(lambda: server.http.get("/v1/disks").json()["data"], "the new worker")
        collect(server)
        assert counts(server)["base_snapshots"] == 1
        paused.wake()
        assert paused.run("cat /etc/group").stdout.startswith("root:")
        paused.delete()

        def is_empty():
            collect(server)
            return server.http.get("/v1/disks").json()["data"][0]["cached_bytes"] == 0

        eventually(is_empty, "the cache to be emptied")
        assert list(server.installation.store_dir.glob("bases/*")) == []
        assert "base_snapshots" in server.cli("admin", "disk").stdout
        assert json.loads(server.cli("admin", "gc", "--empty-caches", "--json").stdout)["cache_bytes"] == 0
        assert 'space_node_disk_cache_budget_bytes{node="local"} 0' in server.http.get("/metrics").text
