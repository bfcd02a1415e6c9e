"""Hundreds of idle sandboxes: how many the host admits, what each costs, and how that grows."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from space.bench import usage
from space.bench.plan import Plan
from space.bench.report import Row, Series
from space.bench.testbed import Testbed
from space.bench.timing import ms_since, timed
from space.client import Sandbox
from space.linux import hardware
from space.model.errors import CapacityUnavailable
from space.model.limits import MIB
from space.model.memory import Watermarks
from space.rpc.agent import pool
from space.worker.node import reservations
from space.worker.node.memory_meter import MemoryMeter, default_capacity_mib

_STEPS = (10, 100)
_LOOPS = 4
_QUEUE_TIMEOUT_S = 10
# For the creates under way, and the commands that follow.
_SPARE_MIB = 512
_MAX_GROWTH = 1.2
_MIN_OVERCOMMIT = 4


async def measure(testbed: Testbed, plan: Plan) -> list[Row]:
    fleet = _Fleet(testbed, plan.samples)
    steps: list[list[Row]] = []
    for count in [*(step for step in _STEPS if step < plan.sandboxes), plan.sandboxes]:
        if rows := await fleet.grow_to(count):
            steps.append(rows)
        if len(fleet.sandboxes) < count:
            break
    return [*with_growth(steps), *await fleet.finish(plan.sandboxes)]


def with_growth(steps: list[list[Row]]) -> list[Row]:
    """Groups the rows by measure, and gives each the same measure of the step before as its baseline."""
    rows = []
    for first, *later in zip(*steps, strict=True):
        rows.append(replace(first, baseline_name=None, max_ratio=None))
        for before, row in zip((first, *later), later, strict=False):
            rows.append(replace(row, baseline=before.space, baseline_name=before.baseline_name))
    return rows


@dataclass
class _Fleet:
    _testbed: Testbed
    _samples: int

    def __post_init__(self) -> None:
        self.sandboxes: list[Sandbox] = []
        self._answered = 0
        self._cgroup = reservations.reserve(self._testbed.installation).cgroup
        capacity_mib = default_capacity_mib(self._cgroup)
        self._meter = MemoryMeter(self._cgroup, capacity_mib)
        self._min_room_mib = Watermarks.of(capacity_mib).admit_mib + _SPARE_MIB
        self._empty_mib = self._memory_mib()
        self._available_mib = hardware.memory_mib("MemAvailable")

    async def grow_to(self, target: int) -> list[Row]:
        """Returns no rows if the host had room for no more."""
        before = len(self.sandboxes)
        create_ms = _in_loops(self._create, target - before)
        if (count := len(self.sandboxes)) == before:
            return []
        load = await self._idle_load(settle_s=min(self._samples, pool.KEPT_S + 5))
        memory_mib = self._memory_mib() - self._empty_mib
        answers = Series()
        for sandbox in self.sandboxes:
            with timed(answers, 0):
                sandbox.run("echo hi").check()
        self._answered = len(answers.samples)

        def row(key: str, title: str, series: Series, max_ratio: float | None = _MAX_GROWTH) -> Row:
            """`with_growth` moves the baseline's name to the next step."""
            name = f"at {count}"
            return Row(f"{key}_at_{target}", f"{title} {name}", series, Series(), name, None, max_ratio)

        return [
            row("create", "Time for each create", Series("ms", [create_ms / (count - before)])),
            row("memory_growth", "Memory for each", Series("MiB", [memory_mib / count])),
            row("idle", "Idle CPU", Series("% core", [load]), None),
            row("first_answer", "First answer after idling", answers, None),
        ]

    async def finish(self, target: int) -> list[Row]:
        """Measures the whole, and deletes it."""
        count, host_gib = len(self.sandboxes), hardware.memory_mib("MemTotal") / 1024
        taken_mib = self._available_mib - hardware.memory_mib("MemAvailable")
        for sandbox in self.sandboxes:
            sandbox.run("setsid sleep 86400 >/dev/null 2>&1 &").check()
        load = await self._idle_load(settle_s=1.25 * self._samples)
        delete_ms = _in_loops(lambda: self.sandboxes.pop().delete(), count)
        return [
            Row(
                "sandboxes_that_answer",
                "Running and answering",
                Series("sandboxes", [self._answered]),
                Series("sandboxes", [target]),
                "those asked for",
                min_ratio=1,
            ),
            Row(
                "memory_promised",
                "Memory promised",
                Series("GiB", [count * self._testbed.spec.shape.memory_mib / 1024]),
                Series("GiB", [host_gib]),
                "the host's",
                min_ratio=_MIN_OVERCOMMIT,
            ),
            Row("host_memory_growth", "The host's memory for each", Series("MiB", [taken_mib / count])),
            Row("idle_with_a_process", "Idle CPU with a sleeping process in each", Series("% core", [load])),
            Row("delete", "Time for each delete", Series("ms", [delete_ms / count])),
        ]

    def _create(self) -> None:
        """Adds none once the host is nearly full, so that it never has to suspend one."""
        if not self.sandboxes:
            self.sandboxes.append(self._testbed.client.create())
        elif self._meter.read().room_mib > self._min_room_mib:
            try:
                self.sandboxes.append(self._testbed.client.create(queue_timeout=_QUEUE_TIMEOUT_S))
            except CapacityUnavailable:
                self._min_room_mib = hardware.memory_mib("MemTotal")

    async def _idle_load(self, settle_s: float) -> float:
        await asyncio.sleep(settle_s)
        return await usage.percent_of_a_core(self._testbed.installation, self._samples / 2)

    def _memory_mib(self) -> float:
        """The machines' cgroup also counts their page cache, and most of what the kernel keeps for them."""
        machines = {pid for group in self._cgroup.children() for pid in group.pids()}
        services = usage.pids_of(self._testbed.installation) - machines
        return self._cgroup.used_bytes() / MIB + usage.memory_mib(services)


def _in_loops(work: Callable[[], object], times: int) -> float:
    """Returns the milliseconds that all took."""
    started = time.perf_counter()
    with ThreadPoolExecutor(_LOOPS) as threads:
        list(threads.map(lambda _: work(), range(times)))
    return ms_since(started)
