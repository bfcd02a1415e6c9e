"""The pressure guard, with stand-ins for the cgroups and the clock."""

import asyncio
from types import SimpleNamespace

import pytest

from space.model.limits import MIB
from space.model.memory import Watermarks
from space.worker.machines.machine import RunState
from space.worker.node import backstop
from space.worker.node.memory_meter import Reading
from space.worker.sandboxes import pressure_guard
from space.worker.sandboxes.pressure_guard import PressureGuard

CAPACITY_MIB = 620
"""Machines are frozen from 364 MiB, get no more turns from 492, and are all thawed at 300."""


class Sandbox:
    def __init__(self, held_mib):
        self.id, self.held_mib, self.notices = "sandbox", held_mib, 0
        self.waits_for_memory = self.is_capturing = False
        self.record = SimpleNamespace(ended=None, run_state=RunState.RUNNING)
        cgroup = SimpleNamespace(unreclaimable_bytes=lambda: self.held_mib * MIB)
        self.machine = SimpleNamespace(slot=SimpleNamespace(cgroup=cgroup))

    def freeze_for_memory(self):
        self.waits_for_memory = self.record.run_state is RunState.RUNNING
        return self.waits_for_memory

    def thaw_for_memory(self):
        self.waits_for_memory = False

    def notify_frozen(self):
        self.notices += 1


class Host:
    """It is the guard's capacity, the cgroup of all machines, and the owner of its tasks."""

    def __init__(self, monkeypatch):
        self.watermarks, self.meter, self.is_overcommitted = Watermarks.of(CAPACITY_MIB), self, True
        self.sandboxes, self.limit_mib, self.now_s = [], None, 1000
        for module in (pressure_guard, backstop):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now_s))

    def start_guard(self, *held_mib):
        self.sandboxes += map(Sandbox, held_mib)
        self._guard = PressureGuard(self, self, self.sandboxes, None, self)
        return self.sandboxes

    def check(self, after_s=0.02):
        """Returns which sandboxes are frozen then."""
        self.now_s += after_s
        self._guard.check()
        return [sandbox.waits_for_memory for sandbox in self.sandboxes]

    def read(self):
        held_mib = sum(sandbox.held_mib for sandbox in self.sandboxes)
        return Reading(held_mib, CAPACITY_MIB - held_mib)

    def stall_limit_bytes(self):
        return self.limit_mib * MIB if self.limit_mib else 2**63

    def stall_all_at(self, limit_bytes):
        self.limit_mib = limit_bytes and limit_bytes // MIB
        return True

    def is_stalled(self):
        return False

    def start(self, work, name):
        if name == "emptying the pools":
            work.close()
        else:
            asyncio.run(work)


@pytest.fixture
def host(monkeypatch):
    return Host(monkeypatch)


def test_only_what_grows_is_frozen_and_it_takes_turns_down_to_the_floor(host):
    idle, grower = host.start_guard(250, 60)
    assert (host.check(), host.limit_mib) == ([False, False], CAPACITY_MIB)
    grower.held_mib = 130
    assert host.check() == [False, False]  # It is frozen, and at once has its turn.
    grower.held_mib = 180
    assert host.check() == [False, True]
    assert host.check(after_s=1) == [False, False]
    grower.held_mib = 250
    assert [host.check(after_s=10) for _ in range(3)] == [[False, True]] * 3
    assert (idle.notices, grower.notices, host.has_frozen_machines) == (0, 4, True)

    idle.held_mib = 0
    assert host.check() == [False, False]
    host.check(after_s=10)
    assert not host.has_frozen_machines


def test_at_the_backstop_all_are_frozen_and_it_gives_way_for_a_save(host):
    host.limit_mib = CAPACITY_MIB  # From a worker that died.
    saved, _ = host.start_guard(320, 300)
    assert (host.check(), host.limit_mib) == ([True, True], CAPACITY_MIB)

    saved.record.run_state, saved.waits_for_memory = RunState.CHANGING, False
    for _ in range(100):
        assert host.check(after_s=0.1) == [False, True]
        saved.held_mib = host.limit_mib - 300
    assert host.limit_mib == CAPACITY_MIB + 20

    saved.record.run_state, saved.is_capturing = RunState.PAUSED, True
    host.check()
    host.check()
    assert host.limit_mib == CAPACITY_MIB + 128

    host.sandboxes.remove(saved)
    assert (host.check(), host.limit_mib) == ([False], CAPACITY_MIB)


def test_a_host_whose_promises_fit_has_no_limit_and_nothing_frozen(host):
    host.limit_mib, host.is_overcommitted = CAPACITY_MIB, False
    [sandbox] = host.start_guard(600)
    sandbox.waits_for_memory = True
    assert (host.check(), host.limit_mib) == ([False], None)
