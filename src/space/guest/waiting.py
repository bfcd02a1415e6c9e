"""Waiting on a bare descriptor, which asyncio has no coroutine for. The host's services use it too."""

import asyncio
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
