import asyncio
import os
import signal
import time
from pathlib import Path

import pytest

from space import Conflict, NotFound
from space.linux.files import read_record
from space.rpc.worker import calls
from space.rpc.worker.messages import MachineSpec, PoolState
from space.worker.machines.machine import RECORD_NAME, MachineRecord
from space.worker.runtimes.gvisor import stubs
from tests.harness import host
from tests.harness.guest import AGENT_PID
from tests.harness.waiting import eventually


def failure_of(sandbox):
    return eventually(lambda: sandbox.info().failure, "the sandbox to fail")


@pytest.fixture
def pool(server, sandbox):
    """Keeps one machine ready, and lets it grow a little old."""
    spec: MachineSpec = read_record(server.machine(sandbox)[0] / RECORD_NAME, MachineRecord).spec
    asyncio.run(server.worker.call(calls.SetPools([PoolState(spec, 1)])))
    server.wait_pools_full()
    yield
    asyncio.run(server.worker.call(calls.SetPools([PoolState(spec, 0)])))
    server.wait_pools_full()


def assert_is_its_own_machine(sandbox):
    before = time.time()
    now, hostname, resolved = sandbox.run(
        "date +%s.%N; hostname; getent hosts $(hostname)"
    ).stdout.splitlines()
    assert before - 1 < float(now) < time.time() + 1
    assert hostname == f"sbx-{sandbox.id[-12:]}"
    assert resolved.split() == ["127.0.1.1", hostname]


def test_a_restored_sandbox_has_the_time_and_its_own_name(sandbox, create):
    time.sleep(2)  # So that the snapshot's clock would be found out.
    assert_is_its_own_machine(create())


def test_a_pooled_sandbox_has_the_time_and_its_own_name(pool, server, create):
    [idle] = {group.name for group in server.cgroup.children()} - {
        record.parent.name for record in server.installation.store_dir.glob(f"machines/*/{RECORD_NAME}")
    }
    claimed = create()
    assert server.machine(claimed)[1].name == idle
    assert_is_its_own_machine(claimed)


def test_a_pooled_machine_that_cannot_be_thawed_is_passed_over(pool, server, create, runtime):
    if runtime == "gvisor":
        pytest.skip("a signal thaws it, and it has no socket to lose")
    machines = (server.installation.store_dir / "machines").iterdir()
    [idle] = [directory for directory in machines if not (directory / RECORD_NAME).exists()]
    (idle / ("monitor" if runtime == "qemu" else "jail/api")).unlink()
    claimed = create()
    assert not idle.exists()
    assert claimed.run("echo fine").stdout == "fine\n"


def test_the_kernels_random_generator_differs_between_clones(create):
    seen = set()
    for _ in range(10):
        with create() as clone:
            seen.add(clone.run(["head", "-c", "16", "/dev/urandom"]).stdout_bytes)
    assert len(seen) == 10


def test_sandboxes_share_no_files(sandbox, create):
    sandbox.run("echo mine >/etc/note; rm /usr/bin/tac; sync").check()
    assert create().run("test ! -e /etc/note && test -e /usr/bin/tac").exit_code == 0


def test_the_shape_is_what_was_asked_for(create):
    sandbox = create(vcpu=2, memory_mib=128, disk_mib=1024)
    cpus, memory_kib = sandbox.run("nproc; awk '/MemTotal/ {print $2}' /proc/meminfo").check().stdout.split()
    assert min(2, len(os.sched_getaffinity(0))) <= int(cpus) <= 2
    assert 64 < int(memory_kib) / 1024 <= 128
    assert sandbox.run("python3 -c 'print(6*7)'").stdout == "42\n"


def test_no_stub_of_an_old_gvisor_can_preempt_its_kernel(server, create, is_debians_gvisor):
    if not is_debians_gvisor:
        pytest.skip("only the stubs of gVisor's older releases spin")
    sandbox = create()
    _, cgroup = server.machine(sandbox)
    first = set(stubs.find(cgroup))

    def later_priorities():
        return [os.getpriority(os.PRIO_PROCESS, pid) for pid in set(stubs.find(cgroup)) - first]

    sandbox.run("for _ in $(seq 20); do sleep 3600 >/dev/null 2>&1 & done").check()
    eventually(lambda: later_priorities().count(stubs.NICE) >= 10, "new stubs with the lowest priority")
    [kernel] = (
        pid for pid in cgroup.pids() if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"runsc-sandbox")
    )
    assert os.getpriority(os.PRIO_PROCESS, kernel) == os.getpriority(os.PRIO_PROCESS, server.pid("worker"))


def test_the_network_holds_one_link_and_leads_nowhere(server, sandbox):
    _, cgroup = server.machine(sandbox)
    for pid in cgroup.pids():
        links = [
            line.split(":")[0].strip() for line in Path(f"/proc/{pid}/net/dev").read_text().splitlines()[2:]
        ]
        assert set(links) - {"lo"} in ({"guest"}, {"eth0"}, set())
        routes = [line.split() for line in Path(f"/proc/{pid}/net/route").read_text().splitlines()[1:]]
        assert all(route[1] != "00000000" for route in routes)


def test_its_traffic_reaches_the_gateway_whose_authority_it_trusts(sandbox):
    # With no policy, the gateway answers all of this itself and sends nothing on.
    assert sandbox.run("getent hosts denied.example").exit_code == 2
    refusal = (
        sandbox.run("curl -sS --resolve denied.example:443:192.0.0.1 https://denied.example").check().stdout
    )
    assert "denied.example is not in the sandbox's egress policy" in refusal
    assert [event.kind for event in sandbox.egress_events(decision="deny")][-1] == "tls"


def test_a_guest_takes_no_place_in_the_hosts_neighbour_table(server, virtual_machine):
    ask = "import socket; socket.create_connection(('192.0.0.1', 1), 2, ('198.51.100.1', 0))"
    script = f'ip address add 198.51.100.1/32 dev eth0; ip neigh flush all; python3 -c "{ask}"'
    assert "Error" in virtual_machine.run(script).stderr
    pid = min(server.machine(virtual_machine)[1].pids())
    assert [line.split()[0] for line in Path(f"/proc/{pid}/net/arp").read_text().splitlines()[1:]] == [
        "192.0.0.2"
    ]


def test_the_agent_answers_no_one_inside(sandbox):
    ask = r"""
import socket
with socket.create_connection(("192.0.0.2", 999)) as agent:
    try:
        request = b'{"version": 1, "call": "list", "after": "", "limit": 9}'
        agent.sendall(b"\x01" + len(request).to_bytes(4, "big") + request)
        print(agent.recv(100))
    except ConnectionError:
        print(b"")
"""
    assert sandbox.run(["python3", "-c", ask], user="user").stdout == "b''\n"


def test_a_killed_agent_comes_back(create):
    sandbox = create()
    assert sandbox.run(["pgrep", "-f", "python"]).stdout == ""
    with pytest.raises(NotFound, match="agent was killed"):
        sandbox.run(f"touch /tmp/kept; sleep 3600 & sleep 1; kill -9 {AGENT_PID}; wait")
    assert sandbox.run("ls /tmp/kept").exit_code == 0
    assert sandbox.run(["pgrep", "-f", "sleep 3600"]).stdout == ""


def test_a_new_worker_adopts_it(server, create):
    sandbox = create()
    process = sandbox.stream("until [ -e /tmp/go ]; do sleep 0.1; done; echo after")
    server.kill("worker")
    eventually(lambda: server.http.get(f"/v1/sandboxes/{sandbox.id}/processes").is_success, "the worker")
    sandbox.run("touch /tmp/go")
    assert process.wait().stdout == "after\n"


def test_it_says_what_confines_it(server, sandbox, runtime):
    info = sandbox.info()
    listed = {item["digest"]: item for item in server.http.get("/v1/environments").json()["data"]}
    environment = listed[info.environment]["environment"]
    assert (info.runtime, info.isolation) == (environment["runtime"]["name"], environment["isolation"])
    assert info.runtime == runtime
    assert "kernel" in server.http.get(f"/v1/sandboxes/{sandbox.id}").json()["isolation_description"]


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("/.space/bin/busybox poweroff -f", "the guest (powered off|halted)"),
        ("/.space/bin/busybox halt -f", "the guest halted"),
        ("/.space/bin/busybox reboot -f", "the guest rebooted"),
        ("echo c >/proc/sysrq-trigger", "the guest's kernel panicked: sysrq triggered crash"),
    ],
)
def test_a_guest_that_ends_itself_says_how(virtual_machine, script, why):
    with pytest.raises(Conflict, match=why):
        virtual_machine.run(script)
    assert failure_of(virtual_machine)
    with pytest.raises(Conflict, match=why):
        virtual_machine.run("true")


def test_a_runtime_that_dies_fails_its_sandbox_and_no_other(server, sandbox, create):
    doomed = create()
    waiting = doomed.stream(["sleep", "3600"])
    _, cgroup = server.machine(doomed)
    os.kill(max(cgroup.pids(), key=host.resident_mib), signal.SIGKILL)
    with pytest.raises(Conflict, match="ended unexpectedly"):
        waiting.wait()
    assert "ended unexpectedly" in failure_of(doomed)
    assert f"the runtime of sandbox {doomed.id} ended with code" in server.logs()
    assert sandbox.run("echo fine").stdout == "fine\n"


def test_deleting_a_sandbox_ends_its_streams_and_frees_the_host(server, create):
    sandbox = create()
    waiting = sandbox.stream(["sleep", "3600"])
    directory, cgroup = server.machine(sandbox)
    pids = cgroup.pids()
    assert pids
    sandbox.delete()
    with pytest.raises(Conflict, match="deleted"):
        waiting.wait()
    assert not directory.exists()
    assert not any(path.exists() for path in cgroup.paths.values())
    assert not any(map(host.is_alive, pids))
