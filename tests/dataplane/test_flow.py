"""Large output, and readers that do not keep up."""

import hashlib
from contextlib import ExitStack
from pathlib import Path

from space.model.limits import MAX_HELD_BYTES, MIB
from tests.harness import host
from tests.harness.guest import AGENT_PID
from tests.harness.http import attach, events, new_command
from tests.harness.waiting import eventually

SIZE = 200_000_000
FLAT_MIB = 20


def growth_mib(server):
    """Starts the services' peak memory afresh, and returns what says how far it has risen since."""
    pids = [server.pid("api"), server.pid("worker")]
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = sum(map(host.resident_mib, pids))
    return lambda: sum(host.resident_mib(pid, "VmHWM") for pid in pids) - before


def test_200_mb_arrive_whole_with_flat_server_memory(server, sandbox):
    block = sandbox.run("head -c 1000000 /dev/urandom | tee /tmp/block").stdout_bytes
    grown, received = growth_mib(server), hashlib.sha256()
    process = sandbox.stream(["cat", *["/tmp/block"] * (SIZE // len(block))])
    for output in process:
        received.update(output.data)
    assert (process.wait().exit_code, process.wait().truncated) == (0, False)
    assert received.digest() == hashlib.sha256(block * (SIZE // len(block))).digest()
    assert grown() < FLAT_MIB


def wait_blocked(sandbox, pid):
    def written():
        return sandbox.run(["grep", "wchar", f"/proc/{pid}/io"]).check().stdout

    eventually(lambda: written() == written() == written(), "the writer to block")


def test_a_stalled_reader_holds_up_only_its_own_command(server, sandbox):
    grown = growth_mib(server)
    # More than the two connections can buffer: each may grow to 32 MiB for receiving and 4 for sending.
    stalled = sandbox.stream("exec head -c 100000000 /dev/zero")
    [info] = [process for process in sandbox.processes() if process.id == stalled.id]
    wait_blocked(sandbox, info.pid)
    assert sandbox.run("seq 100000").stdout.endswith("100000\n")
    assert grown() < FLAT_MIB
    result = stalled.wait()
    assert (len(result.stdout_bytes), result.truncated) == (100_000_000, False)


def test_a_stalled_reader_holds_up_no_other_reader_and_loses_nothing(server, sandbox):
    command = new_command(server, sandbox, "head -c 80000000 /dev/zero")
    with attach(server, command) as stalled, attach(server, command) as quick:
        for reader in (quick, stalled):
            *_, ending, _ = events(reader)
            assert (ending["exit_code"], ending["output_truncated"]) == (0, False)


def test_readers_that_vanish_free_the_command_and_leave_nothing_open(server, sandbox):
    def sockets():
        return sum(name.startswith("socket:") for name in host.descriptors(server.pid("api")))

    command = new_command(server, sandbox, "head -c 40000000 /dev/zero; touch /tmp/finished")
    before = sockets()
    with ExitStack() as readers:
        for _ in range(20):
            readers.enter_context(attach(server, command))
    eventually(lambda: sandbox.run("test -e /tmp/finished").exit_code == 0, "the command to finish")
    eventually(lambda: sockets() < before + 10, "their connections to close")


def test_results_that_nobody_reads_are_held_to_a_budget(server, sandbox):
    body = {"command": ["sh", "-c", "head -c 9M /dev/zero; head -c 9M /dev/zero >&2"], "stream": False}
    path, grown = f"/v1/sandboxes/{sandbox.id}/commands", growth_mib(server)
    with ExitStack() as readers:
        responses = [readers.enter_context(server.http.stream("POST", path, json=body)) for _ in range(9)]
        assert [response.status_code for response in responses] == [200] * 8 + [429]
        assert grown() < MAX_HELD_BYTES / MIB + 2 * FLAT_MIB
    eventually(lambda: server.http.post(path, json=body | {"command": ["echo"]}).is_success, "the budget")


def test_a_flood_that_has_ended_gives_back_its_large_pipe(sandbox):
    script = """if True:
        import fcntl, os, sys, time
        def size(): return fcntl.fcntl(1, fcntl.F_GETPIPE_SZ)
        usual = size()
        while size() == usual: os.write(1, bytes(2 * usual))
        while size() != usual: time.sleep(0.1)
    """
    assert sandbox.run(["python3", "-c", script], timeout=60).exit_code == 0


def test_many_stalled_floods_cost_the_smallest_sandboxs_agent_little(server):
    sandbox = server.client.create(memory_mib=128, disk_mib=1024)

    def agent_mib():
        return int(sandbox.run(f"grep VmRSS /proc/{AGENT_PID}/status").check().stdout.split()[1]) / 1024

    before = agent_mib()
    stalled = [sandbox.stream(["dd", "if=/dev/zero", "bs=512K"]) for _ in range(24)]
    counters = [f"/proc/{process.pid}/io" for process in sandbox.processes()]

    def written():
        return sandbox.run(["grep", "wchar", *counters]).check().stdout

    eventually(lambda: written() == written() == written(), "the writers to block")
    assert len(counters) == len(stalled)
    assert agent_mib() - before < 28
    for process in stalled:
        process.detach()
