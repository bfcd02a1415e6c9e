"""Stops, resizes and large sandboxes, on every runtime."""

import pytest

from space import Conflict, FailedPrecondition
from space.linux import hardware
from space.model.limits import MAX_MEMORY_MIB
from tests.harness.counter import Counter
from tests.harness.waiting import eventually

SMALL, LARGER = 256, 512


def seen_mib(sandbox):
    return int(sandbox.run("grep MemTotal /proc/meminfo").stdout.split()[1]) // 1024


def sizes_mib(sandbox):
    """What it has, and what it is waiting for."""
    info = sandbox.info()
    return info.effective_resources["memory_mib"], (info.pending_resources or {}).get("memory_mib")


def test_a_stop_keeps_unsynced_files_in_the_store_and_a_start_has_the_new_size(server, create):
    sandbox = create(memory_mib=LARGER)
    process = sandbox.stream("echo kept >/root/file; echo lost >/dev/shm/file; echo begun; sleep 1000")
    next(iter(process))
    with pytest.warns(RuntimeWarning, match="applies after a stop and a start"):
        sandbox.resize(memory_mib=SMALL)
    assert (sizes_mib(sandbox), len(sandbox.processes())) == ((LARGER, SMALL), 1)

    directory, _ = server.machine(sandbox)
    sandbox.stop()
    sandbox.stop()
    with pytest.raises(Conflict):
        process.wait()
    info = sandbox.info()
    assert (info.state, info.failure, info.node, sandbox.snapshots()) == ("stopped", None, None, [])
    for attempt in (sandbox.wake, lambda: sandbox.run("true")):
        with pytest.raises(Conflict, match="is stopped; start it first"):
            attempt()
    eventually(lambda: not directory.exists(), "its disk to go")
    server.http.post("/v1/garbage:collect").raise_for_status()
    server.empty_cache()

    assert sandbox.start_from_disk() == "own"
    assert sandbox.run("cat /root/file /dev/shm/file; pgrep -c sleep").stdout == "kept\n0\n"
    assert sizes_mib(sandbox) == (SMALL, None)
    assert SMALL / 2 < seen_mib(sandbox) <= SMALL


def test_memory_grows_under_running_processes_or_else_waits(server, create, runtime):
    sandbox = create(memory_mib=SMALL)
    counter, before = Counter(sandbox), sandbox.checkpoint()
    if runtime != "gvisor":
        with pytest.warns(RuntimeWarning, match=f"{runtime} cannot make this change"):
            sandbox.resize(memory_mib=LARGER)
        counter.assert_counts_on(sandbox)
        assert sizes_mib(sandbox) == (SMALL, LARGER)
        return
    sandbox.resize(memory_mib=LARGER)
    counter.assert_counts_on(sandbox)
    assert (sizes_mib(sandbox), seen_mib(sandbox)) == ((LARGER, None), LARGER)
    sandbox.run(["python3", "-c", f"b'x' * {SMALL + 32} * 2**20"]).check()
    spans = server.sql(
        "SELECT memory_mib FROM usage_spans WHERE sandbox_id = $1 ORDER BY began_at", sandbox.id
    )
    assert [span["memory_mib"] for span in spans] == [SMALL, LARGER]

    sandbox.suspend()
    [child] = sandbox.fork()
    assert (sizes_mib(child), seen_mib(child)) == ((LARGER, None), LARGER)
    sandbox.rollback(before)
    assert (sizes_mib(sandbox), seen_mib(sandbox)) == ((SMALL, LARGER), SMALL)


def test_a_size_beyond_the_host_is_refused_at_once(create, sandbox):
    for attempt in (create, sandbox.resize):
        with pytest.raises(FailedPrecondition, match="this host has") as raised:
            attempt(memory_mib=MAX_MEMORY_MIB)
        assert raised.value.details["field"] == "resources.memory_mib"
    assert sandbox.info().pending_resources is None


@pytest.mark.exhaustive
@pytest.mark.skipif(hardware.memory_mib("MemTotal") < 23 * 1024, reason="the host cannot promise 16 GiB")
def test_a_large_sandbox_costs_only_what_it_holds(server, create):
    sandbox = create(memory_mib=16 * 1024)
    counter = Counter(sandbox)
    sandbox.suspend()
    server.empty_cache()
    sandbox.wake()
    counter.assert_counts_on(sandbox)
    assert seen_mib(sandbox) > 15 * 1024
    _, cgroup = server.machine(sandbox)
    held_mib, stored_mib = cgroup.held_bytes() // 2**20, sandbox.snapshots()[0].size_bytes // 2**20
    print(f"holds {held_mib} MiB, and stored {stored_mib}")
    assert max(held_mib, stored_mib) < 1024
