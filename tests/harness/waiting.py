import asyncio
import time

WAIT_TIMEOUT_S = 240
"""Only a failing test waits this long, so it can allow for a guest in an emulated host."""


def eventually(condition, what):
    """Polls `condition`, and returns its first true result."""
    began = time.monotonic()
    while not (result := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < WAIT_TIMEOUT_S, f"timed out waiting for {what}"
        time.sleep(min(0.05 + waited_s / 50, 0.2))  # Most conditions cost the server a request.
    return result


async def until(probe):
    """`eventually` for a coroutine function. The caller sets the deadline."""
    while not (found := await probe()):  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    return found
