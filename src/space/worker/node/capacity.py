"""Admission: whether the host has room for one more machine."""

from space.linux import hardware
from space.linux.cgroups import Cgroup
from space.model.errors import CapacityUnavailable, FailedPrecondition
from space.model.limits import MIB
from space.model.shape import Shape
from space.settings import Settings
from space.worker.storage.local_store import LocalStore

# vCPUs share the cores, but a guest with many more than there are spends its time waiting for itself.
_MAX_VCPU_PER_CORE = 4
_MIN_HOST_RESERVE_MIB = 512


class Capacity:
    """Memory is never overcommitted: a guest may touch all that it was promised."""

    def __init__(self, settings: Settings, cgroup: Cgroup, store: LocalStore) -> None:
        self.total_mib = settings.memory_capacity_mib or default_memory_mib(cgroup)
        self.committed_mib = 0
        self._disk_reserve_mib = settings.disk_reserve_mib
        self._store = store

    def check(self, shape: Shape, required_mib: int) -> None:
        if shape.vcpu > (max_vcpu := _MAX_VCPU_PER_CORE * hardware.cores()):
            raise FailedPrecondition(
                f"this host gives a sandbox at most {max_vcpu} vCPUs", field="resources.vcpu"
            )
        if required_mib > self.total_mib:
            raise FailedPrecondition(
                f"with its runtime the sandbox needs {required_mib} MiB, and this host has {self.total_mib}",
                field="resources.memory_mib",
            )
        free_mib = min(self.total_mib - self.committed_mib, hardware.memory_mib("MemAvailable"))
        if required_mib > free_mib:
            raise CapacityUnavailable(
                f"the host is full: the sandbox needs {required_mib} MiB of memory with its runtime, "
                f"and {max(free_mib, 0)} of {self.total_mib} MiB are free",
                resource="memory",
                short_mib=str(required_mib - free_mib),
            )
        if self._store.free_mib() < self._disk_reserve_mib:
            raise CapacityUnavailable(
                f"the host is full: its disk has less than {self._disk_reserve_mib} MiB free", resource="disk"
            )


def default_memory_mib(cgroup: Cgroup) -> int:
    total = hardware.memory_mib("MemTotal")
    if ceiling := cgroup.memory_ceiling_bytes():
        total = min(total, ceiling // MIB)
    return total - max(total // 10, _MIN_HOST_RESERVE_MIB)
