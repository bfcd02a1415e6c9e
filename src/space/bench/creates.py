"""Creates: from the pool, by restore, and the first of a size."""

import time
from dataclasses import replace

from space.bench.plan import Plan
from space.bench.report import RUNC, Row
from space.bench.testbed import Testbed
from space.bench.timing import ms_since, timed
from space.model.errors import HostError


async def from_pool(testbed: Testbed, plan: Plan) -> list[Row]:
    create = Row("create_from_pool", "Create from the pool", baseline_name=RUNC, max_ratio=0.25)
    output = Row(
        "create_to_first_output",
        "Create to first output",
        baseline=create.baseline,
        baseline_name=RUNC,
        max_ratio=1,
    )
    for _ in range(plan.samples):
        await testbed.keep_pool(1)
        # Always first, or it would share the cores with the pool's refill.
        with timed(create.baseline):
            testbed.runc.run()
        with timed(output.space):
            started = time.perf_counter()
            sandbox = testbed.client.create()
            create.space.samples.append(ms_since(started))
            process = sandbox.stream(["echo", "x"])
            first = next(iter(process), None)
        process.wait().check()
        if not first:
            raise HostError("echo printed nothing")
        sandbox.delete()
    p90 = replace(create, key=f"{create.key}_p90", title=f"{create.title} at p90", percent=90, max_ratio=0.5)
    return [create, p90, output]


async def without_pool(testbed: Testbed, plan: Plan) -> list[Row]:
    """In a cold boot, Space's side also warms the template up, saves the snapshot and restores it."""
    boot = Row("cold_boot", "Cold boot", baseline_name="bare boot")
    restore = Row("create_by_restore", "Create by restore", baseline_name="bare restore", max_ratio=1.25)
    for number in range(1, plan.slow_samples + 1):
        with timed(boot.space):
            sandbox = testbed.client.create(memory_mib=testbed.spec.shape.memory_mib + 2 * number)
        sandbox.delete()
        async with testbed.bare.prepared(boot=True) as (_, start):
            with timed(boot.baseline):
                await start()
    for _sample in range(plan.samples):
        with timed(restore.space):
            sandbox = testbed.client.create()
        sandbox.delete()
        async with testbed.bare.prepared() as (_, start):
            with timed(restore.baseline):
                await start()
    return [boot, restore]
