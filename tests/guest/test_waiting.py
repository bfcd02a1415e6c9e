import asyncio
import os

from space.guest.waiting import ThrottledSelector, wait_readable


def test_a_busy_loop_still_hears_of_input():
    async def spin_beside(fd):
        waiting = asyncio.ensure_future(wait_readable(fd))
        for _ in range(20):
            await asyncio.sleep(0)
        return waiting.done()

    reading, writing = os.pipe()
    os.close(writing)
    with (
        os.fdopen(reading),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(ThrottledSelector())) as runner,
    ):
        assert runner.run(spin_beside(reading))
