"""The stand-in for cgroups, on real processes."""

import subprocess
import sys

import pytest

from space.linux import hardware
from space.linux.cgroups import CgroupLimits
from space.linux.process_groups import ProcessGroup
from space.model.limits import MIB
from tests.harness import host
from tests.harness.waiting import eventually

HOLD = (
    "import os, time; os.write(os.memfd_create('guest'), bytes(40 << 20)); print(flush=True); time.sleep(999)"
)


@pytest.fixture
def group(tmp_path):
    (top := ProcessGroup.under(tmp_path)).create()
    (made := top.child("machine")).create()
    yield made
    top.destroy()
    assert not top.exists()


def start(group, *argv):
    process = subprocess.Popen(group.joined_by(argv), stdout=subprocess.PIPE, start_new_session=True)
    with process.stdout:
        return process, process.stdout.readline()


def test_it_ends_descendants_in_other_sessions_after_its_leader_has_gone(group):
    leader, line = start(group, "sh", "-c", "(setsid sh -c 'echo $$; exec sleep 999' & wait) & wait")
    members = group.pids()
    assert {leader.pid, int(line)} < members
    assert [each.pid for each in group.parent.leaders()] == [leader.pid]
    leader.kill()
    leader.wait()
    assert group.pids() == members - {leader.pid}
    group.destroy()
    eventually(lambda: not any(map(host.is_alive, members)), "the members to end")


def test_a_later_process_with_the_leaders_pid_is_no_member(group):
    leader, _ = start(group, "sh", "-c", "echo; exec sleep 999")
    record = group.paths["pids"] / "leader"
    fields = record.read_text().split()
    record.write_text(" ".join([*fields[:21], "1", *fields[22:]]))
    try:
        group.destroy()
        assert leader.poll() is None
    finally:
        leader.kill()
        leader.wait()


def test_it_measures_memory_files_and_allows_an_overrun_only_while_the_host_has_room(group, monkeypatch):
    host_mib = {"MemTotal": 8192, "MemAvailable": 4096}
    monkeypatch.setattr(hardware, "memory_mib", host_mib.get)
    leader, _ = start(group, sys.executable, "-c", HOLD)
    group.limit(CgroupLimits(MIB, 1, 1))
    assert 40 * MIB < group.held_bytes() < 80 * MIB
    assert (top := group.parent).unreclaimable_bytes() > 40 * MIB
    with monkeypatch.context() as patch:
        patch.setattr(ProcessGroup, "pids", lambda self: set())
        assert top.unreclaimable_bytes() > 40 * MIB  # Without another search.
    assert not group.ran_out_of_memory()
    host_mib["MemAvailable"] = 300
    assert group.ran_out_of_memory()
    group.limit(CgroupLimits(100 * MIB, 1, 1))
    assert not group.ran_out_of_memory()
    group.destroy()
    leader.wait()
