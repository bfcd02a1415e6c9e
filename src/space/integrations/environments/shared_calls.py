"""Lets concurrent callers share one piece of work."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_Key = tuple[asyncio.AbstractEventLoop, str]
_tasks: dict[_Key, asyncio.Task[Any]] = {}
_waiters: Counter[asyncio.Task[Any]] = Counter()


async def shared(name: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Joins the call of that name, or starts it. It is cancelled only once all of its callers are."""
    key = asyncio.get_running_loop(), name
    task: asyncio.Task[T] = _tasks.get(key) or _tasks.setdefault(key, asyncio.ensure_future(work()))
    _waiters[task] += 1
    try:
        return await asyncio.shield(task)
    finally:
        _waiters[task] -= 1
        if not _waiters[task]:
            del _waiters[task], _tasks[key]
            if task.cancel():
                await asyncio.wait([task])
