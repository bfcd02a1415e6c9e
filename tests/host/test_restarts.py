"""No service's death ends a sandbox."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from space import Conflict, NotFound
from tests.harness import host
from tests.harness.server import installed
from tests.harness.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(data_dirs):
    with installed(data_dirs(), runtimes="gvisor") as made:
        made.may_log_tracebacks = True
        made.up()
        yield made


@pytest.mark.parametrize("service", ["api", "worker", "gateway", "postgres"])
def test_a_stream_outlives_a_killed_service(server, service):
    with server.client.create() as sandbox:
        process = sandbox.stream("echo before; until [ -e /tmp/go ]; do sleep 0.1; done; echo after")
        assert next(iter(process)).data == b"before\n"
        server.kill(service)
        eventually(lambda: server.http.get(f"/v1/sandboxes/{sandbox.id}/processes").is_success, "the server")
        sandbox.run("touch /tmp/go")
        assert (process.wait().stdout, process.wait().truncated) == ("after\n", False)
    server.assert_no_leaks()


def test_a_stream_that_breaks_while_its_sandbox_sleeps_waits_for_the_wake(server):
    with ThreadPoolExecutor(2) as threads, server.client.create() as woken, server.client.create() as deleted:
        script = "echo before; until [ -e /tmp/go ]; do sleep 0.1; done; echo after"
        processes = [sandbox.stream(script) for sandbox in (woken, deleted)]
        assert [next(iter(process)).data for process in processes] == [b"before\n"] * 2
        resumed, ended = (threads.submit(process.wait) for process in processes)
        woken.suspend()
        deleted.pause()
        server.kill("api")
        eventually(lambda: server.http.get("/v1/sandboxes").is_success, "the server")
        assert not wait([resumed, ended], timeout=3).done
        assert woken.info().state == "suspended"
        woken.wake()
        woken.run("touch /tmp/go")
        assert (resumed.result().stdout, resumed.result().truncated) == ("after\n", False)
        deleted.delete()
        assert isinstance(ended.exception(), Conflict | NotFound)


def test_a_stream_flows_while_the_database_is_down(server):
    with server.client.create() as sandbox:
        process = sandbox.stream("while :; do date +%s.%N; sleep 0.1; done")
        with server.stopped("supervisor"):  # Or it would restart the database.
            os.kill(server.pid("postgres"), signal.SIGKILL)
            eventually(lambda: server.http.get("/v1/sandboxes").status_code == 503, "the outage")
            later = time.time() + 2
            assert any(float(output.data.split()[-1]) > later for output in process)
            assert server.http.get("/v1/sandboxes").status_code == 503
        eventually(lambda: server.http.get("/v1/sandboxes").is_success, "the database")
        process.detach()


@pytest.mark.parametrize(("service", "memory_mib"), [("api", 200), ("worker", 202)])
def test_a_create_that_a_crash_cut_short_is_finished(server, service, memory_mib):
    body = {"template": "base", "memory_mb": memory_mib}
    accepted = server.http.post("/v1/sandboxes", json=body, headers={"Prefer": "respond-async"}).json()
    eventually(server.cgroup.children, "the boot to begin")
    server.kill(service)
    with server.http_with(server.api_key) as http:
        operation = http.get(
            f"/v1/operations/{accepted['operation_id']}", headers={"Prefer": "wait=200"}
        ).json()
    assert operation["state"] == "succeeded"
    with server.client.connect(accepted["sandbox_id"]) as sandbox:
        assert sandbox.run("echo made").stdout == "made\n"
    server.assert_no_leaks()


def test_up_after_a_killed_supervisor_adopts_the_sandboxes(server):
    sandbox_id = server.client.create().id
    supervisor = server.pid("supervisor")
    os.kill(supervisor, signal.SIGKILL)
    eventually(lambda: not host.is_alive(supervisor), "its death")
    server.up()
    with server.client.connect(sandbox_id) as sandbox:
        assert sandbox.run("echo alive").stdout == "alive\n"


def test_a_machine_that_the_database_does_not_know_is_removed(server):
    sandbox = server.client.create()
    directory, _ = server.machine(sandbox)
    server.sql("DELETE FROM sandboxes WHERE id = $1", sandbox.id)
    server.kill("api")
    eventually(lambda: not directory.exists(), "its removal")


def test_a_damaged_base_snapshot_is_made_anew(server):
    server.client.create().delete()
    for saved in server.installation.store_dir.glob("bases/*/*.img"):
        os.truncate(saved, 100)
    with server.client.create() as sandbox:
        assert sandbox.run("echo mended").stdout == "mended\n"
