"""Derives the blocking SDK from the asyncio one, which holds all the logic and documents each method.

Over a BlockingTransport no coroutine ever suspends, so `finish` runs it without an event loop.
"""

import inspect
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from space.client.transport import finish

A = TypeVar("A")
P = ParamSpec("P")
T = TypeVar("T")


class Blocking(Generic[A]):
    def __init__(self, twin: A) -> None:
        """`twin` is the asyncio object, on a BlockingTransport."""
        self._twin = twin


def blocking(
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Blocking[A], P], T]:
    """Returns a method that runs the twin's method to its end, with the same arguments and result."""

    def call(self: Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._twin, *args, **kwargs))

    # With functools.wraps, `Mock(spec=...)` would follow `__wrapped__` and see a coroutine function.
    call.__name__, call.__doc__ = method.__name__, method.__doc__
    vars(call)["__signature__"] = inspect.signature(method)
    return call
