"""Admission: whether the host has room for one more machine."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from space.linux import hardware
from space.linux.cgroups import Cgroup
from space.model.errors import CapacityUnavailable, FailedPrecondition
from space.model.memory import Watermarks
from space.model.shape import Shape
from space.settings import Settings
from space.worker.node.memory_meter import MemoryMeter, default_capacity_mib
from space.worker.storage.local_store import LocalStore

BOOT_MIB = 256
"""What a machine is expected to hold once it has booted."""

# vCPUs share the cores, but a guest with many more than there are spends its time waiting for itself.
_MAX_VCPU_PER_CORE = 4
# For a machine's first command, which no reading shows yet.
_JUST_STARTED_MIB = 32
_JUST_STARTED_S = 1
# A wake that waits is retried well within this time.
_WAKE_REMEMBERED_S = 3
# After this, busy sandboxes take turns.
_WAKE_OVERDUE_S = 20
_MAX_STALLED_PERCENT = 10


class Capacity:
    """A machine starts if all promises fit in the capacity, or else if what the machines hold leaves room."""

    def __init__(self, settings: Settings, cgroup: Cgroup, store: LocalStore) -> None:
        self.total_mib = settings.memory_capacity_mib or default_capacity_mib(cgroup)
        self.committed_mib = 0
        self.starting_mib = 0
        """What the machines that are starting, or have just started, may yet take."""
        self.has_frozen_machines = False
        self.has_changed = asyncio.Event()
        """Set when a machine starts, or a wake is refused."""
        self.meter = MemoryMeter(cgroup, self.total_mib)
        self.watermarks = Watermarks.of(min(self.total_mib, default_capacity_mib(cgroup)))
        # A Pod's request reserves in full. Without the freezer, nothing could stop a machine that grows.
        self._is_in_pod = bool(settings.kubernetes_namespace)
        can_overcommit = cgroup.can_freeze and not self._is_in_pod
        self._max_committed_mib = int(self.total_mib * (settings.memory_overcommit if can_overcommit else 1))
        self._disk_reserve_mib = settings.disk_reserve_mib
        self._store = store
        self._wake_short_mib, self._wake_refused_at, self._wake_waits_since = 0, 0.0, 0.0

    @property
    def is_overcommitted(self) -> bool:
        return self.committed_mib > self.total_mib and self._max_committed_mib > self.total_mib

    @property
    def wake_short_mib(self) -> int:
        """How much room a wake that waits is short of."""
        return self._wake_short_mib if time.monotonic() < self._wake_refused_at + _WAKE_REMEMBERED_S else 0

    async def make_disk_room(self) -> None:
        await self._store.make_room(0)

    @property
    def is_wake_overdue(self) -> bool:
        """A machine's turn begins once it has started, or one that is slow to restore would never run."""
        has_waited = time.monotonic() > self._wake_waits_since + _WAKE_OVERDUE_S
        return bool(self.wake_short_mib) and has_waited and not self.starting_mib

    def used_mib(self) -> int:
        """A machine in a Pod is outside the cgroup that is measured, so it counts in full."""
        return self.committed_mib if self._is_in_pod else self.meter.read().held_mib

    def check(self, shape: Shape, required_mib: int, expected_mib: int, *, is_wake: bool = False) -> None:
        """`required_mib` is the most that the machine may take, and `expected_mib` what it starts with."""
        if shape.vcpu > (max_vcpu := _MAX_VCPU_PER_CORE * hardware.cores()):
            raise FailedPrecondition(
                f"this host gives a sandbox at most {max_vcpu} vCPUs", field="resources.vcpu"
            )
        if required_mib > self.total_mib:
            raise FailedPrecondition(
                f"with its runtime the sandbox needs {required_mib} MiB, and this host has {self.total_mib}",
                field="resources.memory_mib",
            )
        if self._store.free_mib() < self._disk_reserve_mib:
            raise CapacityUnavailable(
                f"the host is full: its disk has less than {self._disk_reserve_mib} MiB free", resource="disk"
            )
        free_mib = min(self.total_mib - self.committed_mib, hardware.memory_mib("MemAvailable"))
        if required_mib <= free_mib:
            shortage = None
        elif self._max_committed_mib == self.total_mib:
            raise _full(
                required_mib - free_mib,
                f"the sandbox needs {required_mib} MiB of memory with its runtime, "
                f"and {max(free_mib, 0)} of {self.total_mib} MiB are free",
            )
        else:
            shortage = self._find_shortage(required_mib, min(expected_mib, required_mib), is_wake=is_wake)
        if is_wake:
            if not self.wake_short_mib:
                self._wake_waits_since = time.monotonic()
            self._wake_short_mib, self._wake_refused_at = shortage[0] if shortage else 0, time.monotonic()
            self.has_changed.set()
        if shortage:
            raise _full(*shortage)

    @contextmanager
    def starting(self, expected_mib: int) -> Iterator[None]:
        def settle() -> None:
            self.starting_mib -= _JUST_STARTED_MIB

        self.starting_mib += expected_mib
        self.has_changed.set()
        try:
            yield
        finally:
            self.starting_mib += _JUST_STARTED_MIB - expected_mib
            self._wake_waits_since = time.monotonic()
            asyncio.get_running_loop().call_later(_JUST_STARTED_S, settle)

    def _find_shortage(
        self, required_mib: int, expected_mib: int, *, is_wake: bool
    ) -> tuple[int, str] | None:
        """Returns why the machine must wait, after how much memory would have to be freed for it."""
        if self.committed_mib + required_mib > self._max_committed_mib:
            return 1, (
                f"it has promised {self.committed_mib} MiB of memory, "
                f"and memory_overcommit allows {self._max_committed_mib}"
            )
        held_mib, room_mib = self.meter.read()
        spare_mib = room_mib - self.starting_mib - self.watermarks.admit_mib
        if expected_mib > spare_mib:
            return expected_mib - spare_mib, (
                f"the sandbox needs {expected_mib} MiB of memory to start, "
                f"and {max(spare_mib, 0)} are spare; sandboxes hold {held_mib} of {self.total_mib} MiB"
            )
        if self.has_frozen_machines:
            return 0, "sandboxes that run are waiting for memory"
        if not is_wake and self.wake_short_mib:
            return 0, "a suspended sandbox is waiting for memory"
        # With much room, a stall is some program's own, at its own limit.
        is_nearly_full = spare_mib < self.watermarks.admit_mib
        if not is_wake and is_nearly_full and hardware.memory_stalled_percent() > _MAX_STALLED_PERCENT:
            return 0, "its programs are waiting for memory"
        return None


def _full(short_mib: int, why: str) -> CapacityUnavailable:
    return CapacityUnavailable(f"the host is full: {why}", resource="memory", short_mib=str(short_mib))
