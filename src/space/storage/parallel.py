"""Threads for chunks. Hashing, compression and transfers all release the interpreter's lock."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 12


def parallel_map(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map` in threads, with only a few items in flight. The first failure stops the rest."""
    with ThreadPoolExecutor(_THREADS) as pool:
        running: deque[Future[R]] = deque()
        try:
            for item in items:
                running.append(pool.submit(work, item))
                if len(running) > 2 * _THREADS:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def for_each(work: Callable[[T], object], items: Iterable[T]) -> None:
    deque(parallel_map(work, items), maxlen=0)
