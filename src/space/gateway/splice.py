"""Joins two sockets inside the kernel, for traffic that needs no inspection."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from space.guest.waiting import wait_readable, wait_writable

_CHUNK_BYTES = 64 * 1024
_STEPS_PER_TURN = 8


async def join(
    one: socket.socket, other: socket.socket, gate: Callable[[], Awaitable[None]] | None = None
) -> None:
    """Returns when both directions have ended. Nothing of `one` passes until `gate` has returned."""
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_pump(other, one))
        if gate:
            await gate()
        await _pump(one, other)


async def _pump(source: socket.socket, sink: socket.socket) -> None:
    while True:
        await wait_readable(source.fileno())
        # Only for this turn, so that an idle connection holds no descriptors for it.
        pipe_out, pipe_in = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            with suppress(BlockingIOError):
                for _ in range(_STEPS_PER_TURN):
                    if not (size := os.splice(source.fileno(), pipe_in, _CHUNK_BYTES)):
                        sink.shutdown(socket.SHUT_WR)
                        return
                    await _drain(pipe_out, size, sink)
        finally:
            os.close(pipe_out)
            os.close(pipe_in)


async def _drain(pipe: int, size: int, sink: socket.socket) -> None:
    while size:
        try:
            size -= os.splice(pipe, sink.fileno(), size)
        except BlockingIOError:
            await wait_writable(sink.fileno())
