"""What the control plane's background loops share."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from space.model.errors import ServiceUnavailable

_BATCH_EVERY_S = 0.1
_RETRY_AFTER_S = 1

logger = logging.getLogger(__name__)


@contextmanager
def logging_failure(message: str) -> Iterator[None]:
    """Lets a loop go on to its next round. An outage is logged where it is met, and so not here."""
    try:
        yield
    except ServiceUnavailable:
        pass
    except Exception:
        logger.exception(message)


async def wait_set(event: asyncio.Event, timeout_s: float) -> None:
    """Waits until the event is set, or the timeout."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()


async def write_behind(has_work: asyncio.Event, flush: Callable[[], Awaitable[None]], failure: str) -> None:
    """Flushes shortly after the event is set, so that one commit serves many requests."""
    while True:
        await has_work.wait()
        await asyncio.sleep(_BATCH_EVERY_S)
        has_work.clear()
        with logging_failure(failure):
            await flush()
            continue
        await asyncio.sleep(_RETRY_AFTER_S)
        has_work.set()
