"""The keys of the organization that the call in progress is for. `SandboxRegistry.locked` sets them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from space.model.errors import HostError
from space.model.object_keys import ObjectKeys

_CURRENT: ContextVar[ObjectKeys | None] = ContextVar("object_keys", default=None)


@contextmanager
def using(keys: ObjectKeys | None) -> Iterator[None]:
    """Sets the keys for the block, and for any task that is started in it."""
    token = _CURRENT.set(keys)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def current() -> ObjectKeys | None:
    return _CURRENT.get()


def required() -> ObjectKeys:
    if not (keys := current()):
        raise HostError(
            "the call came without its organization's keys", hint="Run one release on every host."
        )
    return keys
