import asyncio

import pytest

from space.integrations.environments.shared_calls import shared


@pytest.mark.parametrize(("cancelled", "outcomes"), [(0, [1, 1]), (1, [None, 1]), (2, [None, None])])
def test_work_runs_once_and_ends_only_with_its_last_caller(cancelled, outcomes):
    async def main():
        starts, ends, has_started, may_end = [], [], asyncio.Event(), asyncio.Event()

        async def work():
            starts.append(True)
            has_started.set()
            try:
                await may_end.wait()
            finally:
                ends.append(True)
            return len(starts)

        async with asyncio.TaskGroup() as tasks:
            callers = [tasks.create_task(shared("work", work)) for _ in range(2)]
            await has_started.wait()
            for caller in callers[:cancelled]:
                caller.cancel()
                await asyncio.wait([caller])
            assert bool(ends) == (cancelled == 2)
            may_end.set()
        assert [None if each.cancelled() else each.result() for each in callers] == outcomes
        assert await shared("work", work) == 2

    asyncio.run(main())
