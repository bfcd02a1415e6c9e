"""Takes samples."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from space.bench.report import Series

T = TypeVar("T")

# Lets the last sample's clean-up finish, so that it is not charged to the next.
SETTLE_S = 0.1
# The same for small calls, which leave little to clean up and are timed hundreds of times.
SHORT_SETTLE_S = 0.025


@contextmanager
def timed(series: Series, settle_s: float = SETTLE_S) -> Iterator[None]:
    time.sleep(settle_s)
    started = time.perf_counter()
    yield
    series.samples.append(ms_since(started))


def ms_since(started: float) -> float:
    return (time.perf_counter() - started) * 1000


def in_turns(contenders: Sequence[T], rounds: int) -> Iterator[T]:
    """Yields each once per round. The order changes, so that none always pays for another's clean-up."""
    order = random.Random(0)
    for _ in range(rounds):
        yield from order.sample(contenders, len(contenders))
