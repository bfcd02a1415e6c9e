"""Stops a pool's machine until it is claimed, since even an idle guest keeps its timers going."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress

from space.model.errors import FailedPrecondition, HostError
from space.worker.machines.machine import Machine
from space.worker.runtimes.interface import Runtime

_WITHIN_S = 30

Rouse = Callable[[], Awaitable[None]]


async def rest(machine: Machine, runtime: Runtime) -> Rouse:
    # A signal is quicker than gVisor's own pause. What cgroup v1 has frozen could not be killed.
    if restless := runtime.restless_process(machine.slot):
        restless.send(signal.SIGSTOP)
    else:
        with suppress(FailedPrecondition):  # Not every runtime can.
            async with asyncio.timeout(_WITHIN_S):
                await machine.unless_ended(runtime.pause(machine.slot))

    async def rouse() -> None:
        if not restless:
            async with asyncio.timeout(_WITHIN_S):
                await machine.unless_ended(runtime.resume(machine.slot))
        elif not restless.send(signal.SIGCONT):
            raise HostError("its process cannot be reached")

    return rouse
