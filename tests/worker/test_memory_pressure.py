"""Sandboxes that were promised more than the host has. A memory cgroup around all services is that host."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from space.api.e2b.addresses import e2b_id
from space.linux.cgroups import Cgroup, CgroupLimits
from space.model.errors import ServiceUnavailable
from space.model.limits import MIB
from space.rpc.agent.calls import REPLY_TIMEOUT_S
from space.rpc.agent.client import AgentClient
from space.rpc.agent.files import FilesClient
from space.rpc.worker import calls
from tests.harness.server import SPACE, installed
from tests.harness.waiting import eventually

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(1800)]

FILL = """
import mmap, os, sys, time, zlib
def wait_for(path):
    while path and not os.path.exists(path):
        time.sleep(0.1)
mib, after, until, hold_s = int(sys.argv[1]), sys.argv[2], sys.argv[3], float(sys.argv[4])
wait_for(after)
held, marks = mmap.mmap(-1, mib * 2**20, mmap.MAP_PRIVATE), os.urandom(mib * 256)
held[::4096] = marks
checksum = zlib.crc32(held)
wait_for(until)
if hold_s >= 0:
    time.sleep(hold_s)
elif os.fork():
    sys.exit()
else:
    os.setsid()
    for fd in (0, 1, 2):
        os.close(fd)
    sys.stdout = open("/tmp/verdict", "w")
print("intact" if (held[::4096], zlib.crc32(held)) == (marks, checksum) else "damaged", flush=True)
"""
SMALL = {"memory_mib": 320}


def fill(mib, *, after="", until="", hold_s=0):
    return ["python3", "-c", FILL, str(mib), after, until, str(hold_s)]


def leave_filled(sandbox, mib):
    """Leaves an idle process that holds the memory, and checks it when `verdict` asks."""
    assert sandbox.run(["mkfifo", "/tmp/verdict"]).exit_code == 0
    assert sandbox.run(fill(mib, hold_s=-1)).exit_code == 0


def verdict(sandbox):
    return sandbox.run(["cat", "/tmp/verdict"]).stdout


@contextmanager
def small_host(data_dir, host_mib, **settings):
    host = Cgroup.parent_for_us().child(f"space-test-host-{os.getpid()}-{host_mib}")
    if host.is_v2:
        pytest.skip("on cgroup v2, machines are not below the server's own group")
    host.create()
    try:
        host.limit(CgroupLimits(host_mib * MIB, os.cpu_count(), 30_000))
        with installed(data_dir, gateway_processes=1, **settings) as server:
            server.skips_initdb = True
            server.cgroup = host.child(server.cgroup.name)
            server.cli = partial(server.cli, program=host.joined_by(SPACE))
            server.up()
            yield server
            groups = [host, server.cgroup, *server.cgroup.children()]
            assert not any(group.ran_out_of_memory() for group in groups)
    finally:
        host.destroy()


def events_of(server, sandbox):
    query = "SELECT event_type, event ->> 'reason' FROM lifecycle_events WHERE sandbox_id = $1"
    return [tuple(row) for row in server.sql(query, sandbox.id)]


def pressure_on(server, sandbox):
    body = server.http.get(f"/v1/sandboxes/{sandbox.id}").json()
    reasons = [each["reason"] for each in body["conditions"] if each["condition_type"] == "memory_pressure"]
    return (body["state"], *reasons)


def gate_of(server, sandbox):
    """Returns a function that makes /tmp/go, and needs neither the API server nor the worker."""
    connection = asyncio.run(server.worker.connect(sandbox.id))

    async def connect():
        return connection

    return lambda: asyncio.run(FilesClient(AgentClient(connect)).make_directory("/tmp/go"))


def set_suspendable(server, sandbox, is_suspendable):
    """The controller leaves a sandbox that has a failure alone, as it does a build's."""
    failure = None if is_suspendable else "held by the test"
    server.sql("UPDATE sandboxes SET failure = $2 WHERE id = $1", sandbox.id, failure)


@pytest.fixture(scope="module")
def tight(data_dirs):
    """Machines are frozen from 364 MiB, get no more turns from 492, and stall at 620."""
    with small_host(data_dirs(), 1536, runtimes="gvisor", memory_capacity_mib=620) as server:
        yield server


@pytest.fixture
def client(tight):
    yield tight.client
    for info in tight.client.list():
        tight.http.delete(f"/v1/sandboxes/{info.id}", headers={"Prefer": "wait=300"})


def test_growth_waits_until_an_idle_sandbox_is_suspended_which_then_wakes_on_use(tight, client):
    e2b = partial(tight.http.request, headers={"X-API-Key": tight.api_key})
    idle, grower = client.create(**SMALL), client.create(**SMALL)
    path = f"/sandboxes/{e2b_id(idle.id)}"
    assert e2b("POST", f"{path}/timeout", json={"timeout": 3000}).status_code == 204
    ends_at = e2b("GET", path).json()["endAt"]
    leave_filled(idle, 240)
    process = grower.start(fill(240, after="/tmp/go", until="/tmp/done"), timeout=1800)
    _, cgroup = tight.machine(grower)

    def is_known_as_slowed():
        with suppress(ServiceUnavailable):
            return grower.id in asyncio.run(tight.worker.call(calls.WaitMemoryShortage(0))).slowed

    with tight.stopped("api"):
        gate_of(tight, grower)()
        eventually(lambda: tight.cgroup.unreclaimable_bytes() > 495 * MIB and cgroup.is_frozen(), "a freeze")
        assert tight.cgroup.stall_limit_bytes() == 620 * MIB
        tight.kill("worker")
        eventually(is_known_as_slowed, "the next worker to find the frozen sandbox")

    eventually(lambda: pressure_on(tight, idle) == ("suspended", "suspended_idle"), "a suspension")
    assert ("operation.completed", "memory_pressure") in events_of(tight, idle)
    assert ("operation.completed", "memory_pressure") not in events_of(tight, grower)
    listed = e2b("GET", "/v2/sandboxes?state=running").json()
    assert {"state": "running", "endAt": ends_at, "sandboxID": e2b_id(idle.id)}.items() <= listed[-1].items()
    assert e2b("POST", f"{path}/connect", json={"timeout": 1}).status_code == 200

    grower.run("mkdir /tmp/done")
    result = process.wait()
    assert (result.exit_code, result.stdout) == (0, "intact\n")
    assert verdict(idle) == "intact\n"
    assert e2b("GET", path).json()["endAt"] == ends_at


def test_sandboxes_that_the_kernel_stalled_while_the_worker_was_late_all_finish(tight, client):
    sandboxes = [client.create(**SMALL) for _ in range(3)]
    processes = [each.start(fill(240, after="/tmp/go", hold_s=2), timeout=1800) for each in sandboxes]
    gates = [gate_of(tight, each) for each in sandboxes]
    with tight.stopped("worker"):
        for open_gate in gates:
            open_gate()
        eventually(tight.cgroup.is_stalled, "the machines to reach the backstop")
    with ThreadPoolExecutor(len(sandboxes)) as pool:
        results = list(pool.map(lambda each: each.wait(), processes))
    assert [(each.exit_code, each.stdout) for each in results] == [(0, "intact\n")] * 3


def test_calls_outlast_a_long_freeze_and_the_suspension_that_ends_it(tight, client):
    deleted_if_idle = {
        "condition_sets": {"quiet": {"kind": "inactivity", "activity_source": "command"}},
        "stages": [{"condition_set": "quiet", "at": "1h", "action": "delete"}],
    }
    other, grower = client.create(**SMALL), client.create(**SMALL, auto_lifecycle=deleted_if_idle)
    leave_filled(other, 240)
    for sandbox in (other, grower):
        set_suspendable(tight, sandbox, False)
    _, cgroup = tight.machine(grower)
    process = grower.start(fill(260), timeout=1800)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(process.wait)
        eventually(lambda: tight.cgroup.unreclaimable_bytes() > 495 * MIB and cgroup.is_frozen(), "a freeze")
        grower.set_timeout(1)
        time.sleep(REPLY_TIMEOUT_S + 5)
        assert pressure_on(tight, grower) == ("running", "slowed")
        assert not result.done()

        grower.set_timeout("1h")
        appended = pool.submit(grower.files.write, "/tmp/log", "once", append=True)  # It is never retried.
        time.sleep(1)
        set_suspendable(tight, grower, True)
        eventually(lambda: ("operation.completed", "memory_pressure") in events_of(tight, grower), "a save")
        set_suspendable(tight, other, True)
        assert (result.result().exit_code, result.result().stdout) == (0, "intact\n")
        appended.result()
    assert grower.run("cat /tmp/log").stdout == "once"
    assert verdict(other) == "intact\n"


@pytest.mark.parametrize(("runtime", "count", "host_mib"), [("gvisor", 12, 1536), ("qemu", 4, 1792)])
def test_sandboxes_that_were_promised_the_host_several_times_over_all_use_it(
    data_dirs, runtime, count, host_mib
):
    with small_host(data_dirs(), host_mib, runtimes=runtime, guest_silence_s=10) as server:
        sandboxes = [server.client.create() for _ in range(count)]
        assert [each.run("echo here").stdout for each in sandboxes] == ["here\n"] * count
        assert {pressure_on(server, each) for each in sandboxes} == {("running",)}
        idle, busy = sandboxes[: count // 4], sandboxes[count // 4 :]

        with ThreadPoolExecutor(count) as pool:
            leaving = [pool.submit(leave_filled, each, 350) for each in idle]
            running = [pool.submit(each.run, fill(350, hold_s=2), timeout=3000) for each in busy]
            eventually(lambda: server.sql("SELECT FROM sandboxes WHERE state = 'suspending'"), "a suspension")
            server.kill("worker")
            results = [each.result() for each in running]
            for each in leaving:
                each.result()

        assert [(each.exit_code, each.stdout) for each in results] == [(0, "intact\n")] * len(busy)
        assert any(("sandbox.slowed", "memory_pressure") in events_of(server, each) for each in busy)
        assert [verdict(each) for each in idle] == ["intact\n"] * len(idle)
        assert [each.run("echo here").stdout for each in sandboxes] == ["here\n"] * count
