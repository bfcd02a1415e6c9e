"""What a sandbox can reach and use, read from the host."""

import os
import stat
import time
from pathlib import Path

import pytest

from space import Conflict, ServiceUnavailable
from space.linux.files import read_record
from space.linux.libc import loader
from space.worker.machines.machine import RECORD_NAME, MachineRecord
from space.worker.pool import base_snapshots
from tests.harness import host
from tests.harness.guest import AGENT_PID
from tests.harness.waiting import eventually

STAND_IN = Path(__file__).with_name("stand_in_agent.py").read_text()
BWRAP = Path(loader()).name[:15]
"""The name that the kernel gives bubblewrap, which is started through the dynamic loader."""


def confined_processes(server, sandbox):
    """All of its processes but the two that only wait for it to end."""
    statuses = {pid: host.status(pid) for pid in server.machine(sandbox)[1].pids()}
    confined = {pid: status for pid, status in statuses.items() if status["Name"][0] not in (BWRAP, "cat")}
    assert confined
    return confined


def base_of(server, sandbox):
    spec = read_record(server.machine(sandbox)[0] / RECORD_NAME, MachineRecord).spec
    return (
        server.installation.store_dir
        / "bases"
        / base_snapshots.name_of(spec, server.installation.certificate())
    )


def memory_limit_mib(server, sandbox):
    _, cgroup = server.machine(sandbox)
    return (cgroup.stall_limit_bytes() or int((cgroup.paths["memory"] / "memory.max").read_text())) / 2**20


def regular_files(root):
    """Their paths, by device and inode."""
    found = {}
    for directory, subdirectories, names in os.walk(root):
        subdirectories[:] = [name for name in subdirectories if name != "proc"]
        for path in (Path(directory, name) for name in names):
            if stat.S_ISREG((facts := path.lstat()).st_mode):
                found[facts.st_dev, facts.st_ino] = path
    return found


def test_it_runs_as_a_user_of_its_own_under_seccomp(server, sandbox, create):
    users = []
    for each in (sandbox, create()):
        processes = confined_processes(server, each)
        [uid] = {int(number) for status in processes.values() for number in status["Uid"] + status["Gid"]}
        users.append(uid)
        everyone = map(host.status, server.machine(each)[1].pids())
        assert [status["Name"] for status in everyone if int(status["Uid"][0]) != uid] == [[BWRAP]]
        for pid, status in processes.items():
            assert (status["NoNewPrivs"], status["Groups"]) == (["1"], [])
            assert {host.status(task.name)["Seccomp"][0] for task in Path(f"/proc/{pid}/task").iterdir()} == {
                "2"
            }
            namespaces = {
                kind
                for kind in ("mnt", "net", "pid", "ipc", "user")
                if Path(f"/proc/{pid}/ns/{kind}").readlink() != Path(f"/proc/self/ns/{kind}").readlink()
            }
            assert namespaces >= {"mnt", "net", "pid", "ipc"}
            assert "user" in namespaces or int(status["CapEff"][0], 16) == 0
    assert len({0, *users}) == 3


def test_its_root_holds_only_its_own_files(server, sandbox):
    own = (server.machine(sandbox)[0], base_of(server, sandbox), server.installation.artifacts_dir)
    allowed = {key for directory in own for key in regular_files(directory)}
    for pid in confined_processes(server, sandbox):
        found = regular_files(f"/proc/{pid}/root/")
        # gVisor's gofer has the guest's own files.
        if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"runsc-gofer"):
            found = {key: path for key, path in found.items() if path.parts[4] != "root"}
        assert [path for key, path in found.items() if key not in allowed] == []
    assert regular_files(f"/proc/{server.pid('worker')}/root/etc").keys() - allowed


def test_it_cannot_write_to_the_base_snapshot(server, runtime, sandbox):
    shared = regular_files(base_of(server, sandbox))
    assert {(path.stat().st_uid, path.stat().st_mode & 0o022) for path in shared.values()} == {(0, 0)}
    used = set()
    for pid in confined_processes(server, sandbox):
        for link in (*Path(f"/proc/{pid}/fd").iterdir(), *Path(f"/proc/{pid}/map_files").iterdir()):
            if link.exists() and (link.stat().st_dev, link.stat().st_ino) in shared:
                used.add(link)
                assert not link.lstat().st_mode & stat.S_IWUSR  # The link's mode says how it was opened.
    assert used or runtime == "gvisor"  # Which has read its snapshot, and closed it.


def test_its_cgroup_limits_memory_processors_and_processes(server, sandbox):
    _, cgroup = server.machine(sandbox)

    def limit(name):
        return int((cgroup.paths[name.partition(".")[0]] / name).read_text().split()[0])

    assert 512 < memory_limit_mib(server, sandbox) < 1024
    assert 0 < limit("cpu.max" if cgroup.is_v2 else "cpu.cfs_quota_us") <= 150_000
    assert limit("pids.max") < 10_000


def test_a_runtime_over_its_memory_limit_is_ended_and_says_so(server, sandbox, virtual_machine):
    greedy = virtual_machine
    _, cgroup = server.machine(greedy)
    # As if the runtime itself had taken the rest.
    (cgroup.paths["memory"] / ("memory.max" if cgroup.is_v2 else "memory.limit_in_bytes")).write_text("200M")
    with pytest.raises(Conflict, match="exceeded its memory limit on the host"):
        greedy.run(["tail", "/dev/zero"])
    assert sandbox.run("echo fine").stdout == "fine\n"


HOGS = {
    "populate": "mmap.mmap(-1, 3 * 2**30, flags=PRIVATE | mmap.MAP_POPULATE)[::4096] = bytes(3 * 2**18)",
    "in parts": "held = [mmap.mmap(-1, 2**27, flags=PRIVATE | mmap.MAP_POPULATE) for _ in range(9)]; "
    "[each.write(bytes(2**20)) for each in held for _ in range(2**7)]",
    "lock": "whole = mmap.mmap(-1, 2**30, flags=PRIVATE); assert ctypes.CDLL(None).mlockall(1) == 0",
    "one read": "held = os.read(os.open('/dev/zero', os.O_RDONLY), 2**30)",
}


def test_a_hog_that_takes_all_at_once_costs_only_its_own_command(server, create):
    sandbox = create(memory_mib=256)
    bystander = sandbox.start("sleep 3600")
    prelude = "import ctypes, mmap, os, time; PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS"
    for name, hog in HOGS.items():
        assert sandbox.run(["python3", "-c", f"{prelude}; {hog}; time.sleep(20)"]).exit_code, name
        assert [process.id for process in sandbox.processes()] == [bystander.id], name
    eventually(lambda: memory_limit_mib(server, sandbox) < 768, "the limit to be as it was")


def test_a_guest_that_keeps_more_than_its_memory_is_ended_and_keeps_its_files(server, runtime, create):
    if runtime != "gvisor":
        pytest.skip("a virtual machine cannot take more than it has")
    greedy = create(memory_mib=128)
    # With the agent stopped, nothing kills the hog.
    hog = "import time; held = bytearray(b'x') * 420 * 2**20; time.sleep(3600)"
    with pytest.raises(Conflict, match="exceeded its memory limit on the host"):
        greedy.run(["sh", "-c", f'echo kept >/note; kill -STOP {AGENT_PID}; exec python3 -c "$0"', hog])
    eventually(lambda: greedy.info().state == "failed", "the new state")
    assert (greedy.start_from_disk(), greedy.files.read_text("/note")) == ("own", "kept\n")


def test_a_fork_bomb_costs_only_its_own_command(server, sandbox, create):
    bombed = create(memory_mib=128, disk_mib=1024)
    bomb = bombed.stream(["bash", "-c", "bomb() { echo $BASHPID; bomb & bomb & sleep 3600; }; bomb"])
    # Nothing is run beside the bomb: it may take that sandbox's memory, and so its speed.
    for _ in range(10):
        time.sleep(0.5)
        assert sandbox.run("echo fine").stdout == "fine\n"
    # How far it has spread by now depends on the load.
    for output in bomb:
        if output.stream == "stdout" and any(int(pid) > 100 for pid in output.data.split()):
            break
    assert sandbox.run("echo fine").stdout == "fine\n"
    bomb.kill()
    eventually(lambda: bombed.run(["pgrep", "bash"]).exit_code == 1, "the bomb to be gone")
    assert int(bombed.run("echo $$").stdout) > 100, "it never spread"


def test_a_full_disk_costs_only_its_own_sandbox(sandbox, create):
    full = create(memory_mib=128, disk_mib=1024)
    result = full.run(
        "fallocate -l 600M /most; cat /dev/zero >/rest; du -cb /most /rest | tail -n 1 | cut -f 1"
    )
    assert "No space left on device" in result.stderr
    assert int(result.stdout) <= 1024 * 2**20
    assert sandbox.run("echo fine >/note; cat /note").stdout == "fine\n"
    assert full.run("rm /rest; echo again >/note; cat /note").stdout == "again\n"


def test_a_hostile_agent_costs_only_its_own_sandbox(server, sandbox, create):
    taken = create()
    taken.run(["sh", "-c", f'python3 -c "$0" {AGENT_PID} >/dev/null 2>&1 &', STAND_IN])
    path = f"/v1/sandboxes/{taken.id}/commands"

    def ask(mode):
        return server.http.post(path, json={"command": [mode], "stream": False})

    eventually(lambda: "exceeds the limit" in ask("oversized").text, "the stand-in")
    before = host.resident_mib(server.pid("api"))
    for mode, words in (
        ("oversized", "exceeds the limit"),
        ("truncated", "hung up"),
        ("garbage", "wrong shape"),
    ):
        assert (ask(mode).status_code, words in ask(mode).json()["message"]) == (503, True)
    with pytest.raises(ServiceUnavailable, match="out of turn"):
        taken.processes()
    with server.http.stream("POST", path, json={"command": ["endless"], "stream": True}) as endless:
        parts = endless.iter_raw(1_000_000)
        for _ in range(10):
            next(parts)
            assert sandbox.run("echo fine").stdout == "fine\n"
        assert host.resident_mib(server.pid("api")) < before + 20
    taken.delete()
