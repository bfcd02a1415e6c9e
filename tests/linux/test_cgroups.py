"""A limit at which a group waits. `bin/test --emulated-host` runs these on cgroup v2."""

import os
import subprocess
import sys

import pytest

from space.linux.cgroups import Cgroup, CgroupLimits
from space.model.limits import MIB
from tests.harness.waiting import eventually

# Shared memory, like a guest's under gVisor, which the kernel fills within one system call.
HOG = """
import mmap
held = mmap.mmap(-1, 192 * 2**20, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
held[::4096] = bytes(len(held) // 4096)
print("full", flush=True)
input()
held.close()
print("empty", flush=True)
input()
"""


@pytest.fixture
def cgroup(requires_root):
    group = Cgroup.parent_for_us().child(f"space-test-stall-{os.getpid()}")
    group.create()
    yield group
    group.destroy()


def test_a_limit_on_a_parent_stalls_a_group_that_would_be_killed_at_its_own(cgroup):
    assert cgroup.stall_all_at(32 * MIB)
    (child := cgroup.child("machine")).create()
    child.limit(CgroupLimits(512 * MIB, 1, 100))
    child.kill_at_limit()
    argv = child.joined_by([sys.executable, "-S", "-c", HOG])
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as hog:
        try:
            eventually(cgroup.is_stalled, "the hog to reach the parent's limit")
            assert cgroup.stall_all_at(None)
            assert hog.stdout.readline() == b"full\n"
            assert cgroup.unreclaimable_bytes() >= 192 * MIB
            assert not child.ran_out_of_memory()
        finally:
            hog.kill()


def test_a_limit_that_stalls_kills_nobody_as_it_is_reached_raised_or_lowered(cgroup):
    assert cgroup.stall_at(32 * MIB)
    argv = cgroup.joined_by([sys.executable, "-S", "-c", HOG])
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as hog:
        try:
            eventually(cgroup.is_stalled, "the hog to reach the limit")
            assert cgroup.held_bytes() < 48 * MIB
            assert cgroup.stall_at(256 * MIB)
            assert hog.stdout.readline() == b"full\n"

            assert not cgroup.stall_at(32 * MIB)
            assert (cgroup.stall_limit_bytes(), cgroup.is_stalled()) == (256 * MIB, False)
            hog.stdin.write(b"\n")
            assert hog.stdout.readline() == b"empty\n"

            assert cgroup.stall_at(32 * MIB)
            assert min(limit for _, limit in cgroup.memory_limits()) <= 160 * MIB
            assert not cgroup.ran_out_of_memory()
        finally:
            hog.kill()
