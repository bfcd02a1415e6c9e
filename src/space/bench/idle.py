"""What a server with nothing to do costs."""

from space.bench import usage
from space.bench.plan import Plan
from space.bench.report import Row, Series
from space.bench.testbed import Testbed
from space.settings import Settings


async def measure(testbed: Testbed, plan: Plan) -> list[Row]:
    await testbed.keep_pool(Settings.model_fields["pool_size"].default)
    load = Series("% core", [await usage.percent_of_a_core(testbed.installation, plan.samples)])
    return [Row("idle_with_a_full_pool", "Idle with a full pool", load, under=1)]
