"""Pause, suspend, fork and rollback, on every runtime."""

import hashlib
import time

import pytest

from space import Conflict, NotFound
from tests.harness import host
from tests.harness.counter import Counter
from tests.harness.emulated_host import rounds
from tests.harness.waiting import eventually

FILES = """
    set -e; mkdir -p /work/empty; cd /work
    echo kept >file; chown 1000:1000 file; chmod 4750 file; ln file twin; ln -s nowhere link
    truncate -s 50M sparse; echo "$(printf 'odd\\377\\nname')" >"$(printf 'odd\\377\\nname')"
    rm /etc/debian_version; rm -r /usr/share/doc; mkdir /usr/share/doc; rm -r /var/log; ln -s /tmp /var/log
"""
LISTING = """
    cd /work; find . /usr/share/doc /var/log -printf '%p %y %m %U %n %l\\n' -type f -printf '%p %s %Ts\\n' |
        grep -av ' d ' | sort
    cat file; ls -d empty; ls /etc/debian_version
"""


@pytest.fixture(scope="module", autouse=True)
def sleeper(shared_server, runtime):
    """Suspended before this file's first test, so that its last need not wait."""
    with shared_server.client.create(runtime=runtime, memory_mib=256) as sandbox:
        sandbox.suspend()
        yield sandbox, time.monotonic()


def clock_error_s(sandbox):
    before = time.time()
    said = float(sandbox.run(["date", "+%s.%N"]).stdout)
    return max(before - said, said - time.time(), 0)


def test_a_counter_and_unsynced_files_come_through_twenty_rounds(server, create):
    sandbox = create(memory_mib=256)
    counter = Counter(sandbox)
    numbers = [str(number) for number in range(rounds(20))]
    for number in numbers:
        sandbox.run(f"echo {number} >>/root/rounds")
        sandbox.suspend()
        assert (sandbox.info().state, server.cgroup.children()) == ("suspended", [])
        sandbox.wake()
    counter.assert_counts_on(sandbox)
    assert sandbox.run("cat /root/rounds").stdout.split() == numbers
    assert [process.pid for process in sandbox.processes()] == [counter.pid]
    assert len(sandbox.snapshots()) == 1
    sandbox.delete()
    eventually(lambda: len(server.stored("snapshots")) == len(server.client.snapshots()), "their collection")


def test_a_paused_sandbox_stands_still(server, create):
    sandbox = create(memory_mib=256)
    counter = Counter(sandbox)
    sandbox.start("while :; do date +%s.%N >>/dev/shm/times; sleep 0.05; done")
    eventually(lambda: sandbox.run("cat /dev/shm/times").stdout, "the first time")
    sandbox.pause()
    paused_at = time.time()
    with pytest.raises(Conflict, match="the sandbox is paused; wake it first"):
        sandbox.run("true")
    time.sleep(3)
    woken_at = time.time()
    sandbox.wake()
    assert clock_error_s(sandbox) < 1
    counter.assert_counts_on(sandbox)
    times = [float(line) for line in sandbox.run("cat /dev/shm/times").stdout.split()]
    assert [moment for moment in times if paused_at + 1 < moment < woken_at - 1] == []
    assert times[0] < paused_at + 1


def test_a_fork_has_its_parents_processes_and_its_own_identity(server, create):
    parent = create(memory_mib=128, env={"FLAVOUR": "plain"}, metadata={"kept": 1}, name="parent")
    counter = Counter(parent)
    children = parent.fork(10, metadata={"added": 2})
    seen = [
        each.run("head -c 16 /dev/urandom | od -An -x; hostname").stdout.splitlines()
        for each in (*children, parent)
    ]
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [11, 11]

    first, second = children[:2]
    assert (first.info().metadata, first.info().name) == ({"kept": 1, "added": 2}, None)
    assert [(process.id, process.pid) for process in first.processes()] == [(counter.id, counter.pid)]
    first.run("echo $FLAVOUR >/root/mine")
    first.process(counter.id).kill()
    assert first.process(counter.id).wait().stdout.startswith(f"1 {counter.pid}")
    assert [each.run("cat /root/mine").stdout for each in (first, second, parent)] == ["plain\n", "", ""]
    assert len(second.processes()) == 1
    counter.assert_counts_on(parent)
    assert parent.snapshots() == []


def test_forks_share_the_pages_that_they_do_not_change(server, virtual_machine):
    virtual_machine.run("head -c 64M /dev/urandom >/dev/shm/data").check()
    children = virtual_machine.fork(2)
    assert len({each.run("cksum </dev/shm/data").stdout for each in (virtual_machine, *children)}) == 1
    for child in children:
        mappings = [block for pid in server.machine(child)[1].pids() for block in host.mappings(pid)]
        assert (
            sum(
                block["Shared_Clean"] + block["Shared_Dirty"]
                for block in mappings
                if "/memory" in block["name"]
            )
            > 64 * 1024
        )


def test_a_rollback_undoes_memory_and_disk(server, create):
    sandbox = create(memory_mib=256)
    kept = sandbox.start(
        "cat /dev/shm/value; until [ -e /go ]; do sleep 0.1; done; cat /dev/shm/value /value"
    )
    sandbox.run("echo old | tee /dev/shm/value >/value")
    snapshot = sandbox.checkpoint("before")
    sandbox.run("echo new | tee /dev/shm/value >/value; sync")
    kept.kill()
    later = sandbox.stream("sleep 1000")
    server.empty_cache()

    for _ in range(2):
        sandbox.rollback("before")
        assert [process.id for process in sandbox.processes()] == [kept.id] != [later.id]
        sandbox.run("touch /go")
        assert sandbox.process(kept.id).wait().stdout.endswith("old\nold\n")
    with pytest.raises(NotFound, match="rolled back to before this command"):
        later.wait()

    sandbox.delete()
    copy = server.client.create(snapshot=snapshot.id)
    server.client.delete_snapshot(snapshot)
    copy.suspend()
    eventually(
        lambda: snapshot.id not in [path.name for path in server.stored("snapshots")], "its collection"
    )
    [grandchild] = copy.fork()
    assert grandchild.run("cat /value; hostname").stdout == f"old\nsbx-{grandchild.id[-12:]}\n"
    assert copy.info().state == "suspended"


def test_a_reader_loses_nothing_of_a_flood(create):
    sandbox = create(memory_mib=256)
    process, digest = sandbox.stream(["seq", "3000000"]), hashlib.sha256()
    for action in (sandbox.pause, sandbox.suspend):
        digest.update(next(iter(process)).data)
        action()
        sandbox.wake()
    result = process.wait()
    digest.update(result.stdout_bytes)
    assert not result.truncated
    assert digest.digest() == hashlib.sha256(b"".join(b"%d\n" % n for n in range(1, 3_000_001))).digest()


def test_a_guest_whose_memory_is_full_can_be_suspended(create):
    sandbox = create(memory_mib=256)
    fill = (
        "import os, time, zlib\ndata = os.urandom(2**20) * 120\nos.write(1, b'%d' % zlib.crc32(data))\n"
        "while not os.path.exists('/go'): time.sleep(0.1)\nos.write(1, b'%d' % zlib.crc32(data))"
    )
    process = sandbox.stream(["python3", "-c", fill])
    checksum = next(iter(process)).data
    sandbox.suspend()
    sandbox.wake()
    sandbox.run("touch /go")
    assert process.wait().stdout_bytes == checksum


def test_a_second_suspend_stores_what_has_changed(server, create):
    sandbox = create(memory_mib=256)
    sandbox.run("head -c 40M /dev/urandom >/dev/shm/unchanged").check()
    sandbox.suspend()
    sandbox.wake()
    sandbox.run("head -c 10000000 /dev/urandom >/root/changed").check()
    before = set(server.stored("chunks"))
    sandbox.suspend()
    assert 10e6 < sum(path.stat().st_size for path in set(server.stored("chunks")) - before) < 30e6


def test_a_start_from_the_disk_keeps_the_files_and_not_the_processes(create, runtime, is_debians_gvisor):
    sandbox = create(memory_mib=256)
    sandbox.run(FILES).check()
    if runtime != "gvisor":  # Whose named pipes are in its memory.
        sandbox.run("mkfifo /work/pipe").check()
    if not is_debians_gvisor:
        sandbox.run(["python3", "-c", "import os; os.setxattr('/work/file', 'user.note', b'x')"]).check()
    sandbox.start("while :; do echo x >>/root/busy; sleep 0.01; done")
    before = sandbox.run(LISTING)
    sandbox.suspend()
    assert sandbox.start_from_disk() == "snapshot"
    after = sandbox.run(LISTING)
    assert (after.stdout_bytes, after.stderr) == (before.stdout_bytes, before.stderr)
    assert "No such file" in after.stderr
    if not is_debians_gvisor:
        sandbox.run(
            ["python3", "-c", "import os; assert os.getxattr('/work/file', 'user.note') == b'x'"]
        ).check()
    assert sandbox.processes() == []
    assert sandbox.run("hostname").stdout == f"sbx-{sandbox.id[-12:]}\n"
    assert clock_error_s(sandbox) < 1


def test_the_clock_is_right_after_half_a_minute(sleeper):
    sandbox, suspended_at = sleeper
    time.sleep(max(suspended_at + 30 - time.monotonic(), 0))
    sandbox.wake()
    assert clock_error_s(sandbox) < 1
