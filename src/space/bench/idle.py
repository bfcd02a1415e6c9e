"""What a server with nothing to do costs."""

import asyncio

from space.bench import usage
from space.bench.plan import Plan
from space.bench.report import Row, Series
from space.bench.testbed import Testbed
from space.settings import Settings


async def measure(testbed: Testbed, plan: Plan) -> list[Row]:
    seconds = plan.samples
    await testbed.keep_pool(Settings.model_fields["pool_size"].default)
    pids = usage.pids_of(testbed.installation)
    before = usage.processor_ns(pids)
    await asyncio.sleep(seconds)
    used_ns = sum(now - before.get(thread, 0) for thread, now in usage.processor_ns(pids).items())
    load = Series("% core", [used_ns / 1e7 / seconds])
    return [Row("idle_with_a_full_pool", "Idle with a full pool", load, under=1)]
