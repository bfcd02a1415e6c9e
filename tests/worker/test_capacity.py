"""Admission, with a directory in place of the machines' cgroup."""

import asyncio
from types import SimpleNamespace

import pytest

from space.linux import hardware
from space.linux.cgroups import Cgroup
from space.model.errors import CapacityUnavailable, FailedPrecondition
from space.model.limits import MIB
from space.model.shape import Shape
from space.settings import Settings
from space.worker.node import capacity as capacity_module
from space.worker.node.capacity import Capacity
from tests.harness.waiting import until

HOST_MIB = 23 * 1024
DEFAULT_MIB, IDLE_MIB = 864, 40


class Host:
    def __init__(self, directory, monkeypatch):
        self.others_mib, self.stalled_percent, self.now_s = 500, 0, 1000
        self._directory = directory
        self.hold(0)
        monkeypatch.setattr(hardware, "memory_mib", self._memory_mib)
        monkeypatch.setattr(hardware, "memory_stalled_percent", lambda: self.stalled_percent)
        monkeypatch.setattr(capacity_module, "time", SimpleNamespace(monotonic=lambda: self.now_s))

    def capacity(self, **settings):
        store = SimpleNamespace(free_mib=lambda: 2**20)
        return Capacity(Settings(**settings), Cgroup(True, {"memory": self._directory}), store)

    def hold(self, held_mib, cached_mib=1000):
        self.held_mib = held_mib
        (self._directory / "memory.current").write_text(str((held_mib + cached_mib) * MIB))
        (self._directory / "memory.stat").write_text(f"inactive_file {cached_mib * MIB}")

    def fill(self, capacity):
        """Admits idle sandboxes until one is refused, and returns their number and the reason."""
        for count in range(10_000):
            try:
                admit(capacity)
            except CapacityUnavailable as full:
                return count, full.message
            capacity.committed_mib += DEFAULT_MIB
            self.hold(self.held_mib + IDLE_MIB)
        raise AssertionError("none was refused")

    def _memory_mib(self, which):
        return HOST_MIB if which == "MemTotal" else HOST_MIB - self.others_mib - self.held_mib


def admit(capacity, expected_mib=IDLE_MIB, **options):
    capacity.check(Shape(1, 512, 1024), DEFAULT_MIB, expected_mib, **options)


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)


def test_by_default_400_idle_sandboxes_fit_and_leave_the_headroom(host):
    count, why = host.fill(capacity := host.capacity())
    assert count >= 400
    assert capacity.total_mib - host.held_mib >= 2560
    assert f"sandboxes hold {host.held_mib} of" in why
    with pytest.raises(FailedPrecondition, match=f"this host has {capacity.total_mib}"):
        capacity.check(Shape(1, HOST_MIB, 1024), HOST_MIB, IDLE_MIB)


@pytest.mark.parametrize(
    ("settings", "times"),
    [
        ({"memory_overcommit": 1}, 1),
        ({"kubernetes_namespace": "space"}, 1),
        ({"memory_overcommit": 2.5}, 2.5),
    ],
)
def test_promises_stay_within_their_limit(host, settings, times):
    count, _ = host.fill(capacity := host.capacity(**settings))
    assert count == capacity.total_mib * times // DEFAULT_MIB
    assert capacity.is_overcommitted == (times > 1)


def test_other_programs_and_machines_that_are_starting_take_room(host):
    async def check():
        capacity = host.capacity()
        capacity.committed_mib = 2 * capacity.total_mib
        admit(capacity)
        with capacity.starting(capacity.total_mib), pytest.raises(CapacityUnavailable):
            admit(capacity)
        admit(capacity)
        host.others_mib = HOST_MIB - 3000
        with pytest.raises(CapacityUnavailable):
            admit(capacity)

    asyncio.run(check())


def test_stalls_hold_creates_back_only_on_a_host_that_is_nearly_full(host):
    capacity, host.stalled_percent = host.capacity(), 50
    capacity.committed_mib = 2 * capacity.total_mib
    admit(capacity)
    host.hold(capacity.total_mib - 4000)
    with pytest.raises(CapacityUnavailable, match="its programs are waiting"):
        admit(capacity)
    admit(capacity, is_wake=True)


def test_a_wake_that_waits_asks_for_room_goes_before_creates_and_becomes_overdue(host):
    capacity = host.capacity()
    capacity.committed_mib = 2 * capacity.total_mib
    host.hold(capacity.total_mib - 2560 - 100)
    for waited_s in range(22):
        host.now_s += 1
        with pytest.raises(CapacityUnavailable):
            admit(capacity, 400, is_wake=True)
        assert (capacity.wake_short_mib, capacity.is_wake_overdue) == (300, waited_s > 20)
    with pytest.raises(CapacityUnavailable, match="a suspended sandbox is waiting"):
        admit(capacity)
    host.now_s += 10
    admit(capacity)


def test_a_sandbox_that_is_slow_to_restore_still_gets_a_whole_turn(host, monkeypatch):
    def wait_for_room(seconds):
        for _ in range(seconds):
            host.now_s += 1
            with pytest.raises(CapacityUnavailable):
                admit(capacity, 400, is_wake=True)
        return capacity.is_wake_overdue

    async def check():
        with capacity.starting(400):
            assert not wait_for_room(60)
        await until(has_settled)
        assert [wait_for_room(20), wait_for_room(1)] == [False, True]

    async def has_settled():
        return not capacity.starting_mib

    monkeypatch.setattr(capacity_module, "_JUST_STARTED_S", 0)
    capacity = host.capacity()
    capacity.committed_mib = 2 * capacity.total_mib
    host.hold(capacity.total_mib - 2560)
    asyncio.run(check())
