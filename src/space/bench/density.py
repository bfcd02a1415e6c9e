"""Many sandboxes at once, beside as many bare machines."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import TypeVar

from space.bench import usage
from space.bench.baselines import run_in
from space.bench.plan import Plan
from space.bench.report import Row, Series
from space.bench.testbed import Testbed
from space.client import Sandbox
from space.linux import hardware
from space.worker.machines.machine import Machine
from space.worker.sandboxes.idle_throttle import MAX_SLACK_NS, set_slack

T = TypeVar("T")

_LOOPS = 4
_ROUNDS = 3


async def measure(testbed: Testbed, plan: Plan) -> list[Row]:
    density = _Density(testbed)
    return [await density.churn(plan.samples), *await density.measure_burst(plan.crowd)]


class _Density:
    """The pool must be empty. Both sides include making networks and files, which takes the same cores."""

    def __init__(self, testbed: Testbed) -> None:
        self._client = testbed.client
        self._bare = testbed.bare
        self._installation = testbed.installation

    async def measure_burst(self, size: int) -> list[Row]:
        """Times a burst of half the sandboxes, creates the rest, and measures the memory of all."""
        half = size // 2
        burst = Row(
            f"{half}_creates_at_once",
            f"{half} creates at once",
            Series("1/s"),
            Series("1/s"),
            "bare",
            min_ratio=0.8,
        )
        memory = Row(
            f"memory_each_of_{2 * half}",
            f"Memory for each of {2 * half} sandboxes",
            Series("MiB"),
            Series("MiB"),
            "bare",
            max_ratio=1.2,
        )
        sandboxes: list[Sandbox] = []
        machines: list[Machine] = []

        async def create() -> None:
            sandboxes.append(await _in_a_thread(self._client.create))

        burst.space.samples.append(await _rate(create, half, half))
        await _rate(create, half, _LOOPS)
        await asyncio.sleep(1)
        pids = usage.pids_of(self._installation)
        memory.space.samples.append(usage.memory_mib(pids) / len(sandboxes))
        await _rate(lambda: _in_a_thread(sandboxes.pop().delete), len(sandboxes), _LOOPS)

        # As in the worker: more at once only slow each other.
        limit = asyncio.Semaphore(2 * hardware.cores())
        async with AsyncExitStack() as stack:

            async def restore() -> None:
                async with limit:
                    machine, start = await stack.enter_async_context(self._bare.prepared())
                    await start()
                machines.append(machine)
                # As the worker does, or the idle machines would slow the baseline.
                if process := self._bare.runtime.restless_process(machine.slot):
                    set_slack(process, MAX_SLACK_NS)

            burst.baseline.samples.append(await _rate(restore, half, half))
            await _rate(restore, half, _LOOPS)
            await asyncio.sleep(1)
            pids = {pid for machine in machines for pid in machine.slot.cgroup.pids()}
            memory.baseline.samples.append(usage.memory_mib(pids) / len(machines))
        return [burst, memory]

    async def churn(self, cycles: int) -> Row:
        row = Row(
            "create_run_delete", "Create, run, delete", Series("1/s"), Series("1/s"), "bare", min_ratio=0.8
        )

        def cycle() -> None:
            with self._client.create() as sandbox:
                sandbox.run(["true"])

        async def bare_cycle() -> None:
            async with self._bare.prepared() as (machine, start):
                await start()
                await run_in(machine.agent, ["true"])

        for _ in range(_ROUNDS):
            row.space.samples.append(await _rate(lambda: _in_a_thread(cycle), cycles, _LOOPS))
            row.baseline.samples.append(await _rate(bare_cycle, cycles, _LOOPS))
        return row


async def _in_a_thread(call: Callable[[], T]) -> T:
    """Runs `call` in a new thread, since the loop's few threads would limit the rate."""
    with ThreadPoolExecutor(1) as thread:
        return await asyncio.wrap_future(thread.submit(call))


async def _rate(work: Callable[[], Awaitable[object]], times: int, at_once: int) -> float:
    remaining = iter(range(times))

    async def loop() -> None:
        for _ in remaining:
            await work()

    started = time.perf_counter()
    await asyncio.gather(*(loop() for _ in range(at_once)))
    return times / (time.perf_counter() - started)
