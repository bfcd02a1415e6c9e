"""Freezes a pool's machine until it is claimed, since even an idle guest keeps its timers going."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress

from space.model.errors import FailedPrecondition, HostError
from space.worker.machines.machine import Machine
from space.worker.runtimes.interface import Runtime

_TIMEOUT_S = 30

Thaw = Callable[[], Awaitable[None]]


async def freeze(machine: Machine, runtime: Runtime) -> Thaw:
    """Returns the function that thaws the machine."""
    # A signal is quicker than gVisor's own pause. What cgroup v1 has frozen could not be killed.
    if polling := runtime.restless_process(machine.slot):
        polling.send(signal.SIGSTOP)
    else:
        with suppress(FailedPrecondition):  # Not every runtime can.
            async with asyncio.timeout(_TIMEOUT_S):
                await machine.unless_ended(runtime.pause(machine.slot))

    async def thaw() -> None:
        if not polling:
            async with asyncio.timeout(_TIMEOUT_S):
                await machine.unless_ended(runtime.resume(machine.slot))
        elif not polling.send(signal.SIGCONT):
            raise HostError("its process cannot be reached")

    return thaw
