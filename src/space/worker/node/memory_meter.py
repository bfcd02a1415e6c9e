"""Measures the memory that the machines hold, and how much more the host could give them."""

from typing import NamedTuple

from space.linux import hardware
from space.linux.cgroups import Cgroup
from space.model.limits import MIB
from space.model.memory import host_reserve_mib


class Reading(NamedTuple):
    held_mib: int
    room_mib: int


class MemoryMeter:
    """A reading costs the same however many machines there are."""

    def __init__(self, cgroup: Cgroup, capacity_mib: int) -> None:
        self._cgroup = cgroup
        self._capacity_mib = capacity_mib
        self._host_mib = hardware.memory_mib("MemTotal")
        self._ceilings = _ceilings_above(cgroup)

    def read(self) -> Reading:
        held_mib = self._cgroup.unreclaimable_bytes() // MIB
        # The services are among what is measured here, so they need only half of the reserve on top.
        outside = [hardware.memory_mib("MemAvailable") - host_reserve_mib(self._host_mib) // 2]
        for group, limit_mib in self._ceilings:
            outside.append(limit_mib - group.unreclaimable_bytes() // MIB - host_reserve_mib(limit_mib) // 2)
        return Reading(held_mib, min(self._capacity_mib - held_mib, *outside))


def default_capacity_mib(cgroup: Cgroup) -> int:
    total_mib = min([hardware.memory_mib("MemTotal"), *(limit for _, limit in _ceilings_above(cgroup))])
    return total_mib - host_reserve_mib(total_mib)


def _ceilings_above(cgroup: Cgroup) -> list[tuple[Cgroup, int]]:
    host_mib = hardware.memory_mib("MemTotal")
    limits = ((group, limit // MIB) for group, limit in cgroup.parent.memory_limits())
    return [(group, limit_mib) for group, limit_mib in limits if limit_mib < host_mib]
