"""The files that calls in progress use, which the collector must leave. A call ends with its worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_CURRENT: ContextVar[tuple[set[Path], ...]] = ContextVar("pins", default=())
_scopes: dict[object, set[Path]] = {}
_watchers: dict[object, set[Path]] = {}


def take(*paths: Path) -> None:
    """Pins until every enclosing `scope` has ended. Call it on the loop, before looking for the files."""
    for pinned in (*_CURRENT.get(), *_watchers.values()):
        pinned.update(paths)


@contextmanager
def scope() -> Iterator[None]:
    """The worker's server opens one for each call. Work outside a call needs its own."""
    with _listed(_scopes, set()) as pinned:
        token = _CURRENT.set((*_CURRENT.get(), pinned))
        try:
            yield
        finally:
            _CURRENT.reset(token)


@contextmanager
def watching() -> Iterator[set[Path]]:
    """Yields a growing set of all that is pinned at any moment of the block."""
    with _listed(_watchers, set().union(*_scopes.values())) as pinned:
        yield pinned


@contextmanager
def _listed(sets: dict[object, set[Path]], pinned: set[Path]) -> Iterator[set[Path]]:
    sets[key := object()] = pinned
    try:
        yield pinned
    finally:
        del sets[key]
