"""Waiting on a bare descriptor, which asyncio has no coroutine for. The host's services use it too."""

import asyncio
import selectors
from collections.abc import Callable


async def wait_readable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    await _wait(fd, loop.add_reader, loop.remove_reader)


async def wait_writable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    await _wait(fd, loop.add_writer, loop.remove_writer)


async def _wait(
    fd: int, watch: Callable[[int, Callable[[], None]], object], unwatch: Callable[[int], object]
) -> None:
    ready = asyncio.Event()
    watch(fd, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(fd)


class ThrottledSelector(selectors.DefaultSelector):
    """Polls at only every fourth turn of a busy loop, since system calls are slow on gVisor."""

    _busy_turns = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self._busy_turns = (self._busy_turns + 1) % 4 if timeout == 0 else 0
        return [] if self._busy_turns else super().select(timeout)
