"""What the control plane's background loops share."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from space.model.errors import ServiceUnavailable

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
