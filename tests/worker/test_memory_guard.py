"""The guard's deadlines, with a clock that moves one second at each look at the cgroup."""

import asyncio
from types import SimpleNamespace

import pytest

from space.model.limits import MIB
from space.worker.machines import memory_guard

SHARE_MIB = 320


class ScriptedCgroup:
    def __init__(self, held_mib_at):
        self.now_s, self._held_mib_at, self._limit_bytes = 0, held_mib_at, 448 * MIB

    def held_bytes(self):
        self.now_s += 1
        return self._held_mib_at(self.now_s) * MIB

    def stall_limit_bytes(self):
        return self._limit_bytes

    def stall_at(self, limit_bytes):
        self._limit_bytes = limit_bytes
        return True

    def is_stalled(self):
        return False


@pytest.mark.parametrize(
    ("held_mib_at", "is_released", "ends_at_s"),
    [
        (lambda s: 330 + 3 * s if s < 90 else 40, True, 90),
        (lambda s: 400, False, 21),
        (lambda s: 400 + 10 * (s % 2), False, 180),
    ],
    ids=["slow on a busy host", "keeps it", "churns for ever"],
)
def test_a_hog_has_more_time_only_while_it_progresses(monkeypatch, held_mib_at, is_released, ends_at_s):
    cgroup = ScriptedCgroup(held_mib_at)
    monkeypatch.setattr(memory_guard, "time", SimpleNamespace(monotonic=lambda: cgroup.now_s))
    monkeypatch.setattr(memory_guard, "_POLL_INTERVAL_S", 0)
    assert asyncio.run(memory_guard._wait_for_release(cgroup, SHARE_MIB * MIB)) is is_released
    assert cgroup.now_s == ends_at_s
