"""Carries a client's input to its process."""

import asyncio
import secrets
from contextlib import AsyncExitStack

from space.control.services import guest_access
from space.dataplane.attachment import AttachTarget
from space.guest.protocol import MAX_CHUNK_BYTES
from space.model.errors import ServiceUnavailable
from space.model.idle import Source
from space.rpc.agent.client import AgentClient, InputWriter

_ATTEMPTS = 20
_RETRY_AFTER_S = 0.25


class InputForwarder:
    """Each byte arrives once, even if the sandbox is forked or suspended on its way."""

    def __init__(self, target: AttachTarget) -> None:
        self._target = target
        self._name = secrets.token_hex(8)
        self._stack = AsyncExitStack()
        self._feeder: InputWriter | None = None
        self._taken = 0

    async def write(self, data: bytes) -> None:
        """Returns once the process has taken the data. Empty data closes its input."""
        self._target.plane.activity.record(self._target.sandbox.id, Source.ACCESS)
        for start in range(0, max(len(data), 1), MAX_CHUNK_BYTES):
            await self._write(data[start : start + MAX_CHUNK_BYTES])

    async def agent(self) -> AgentClient:
        plane = self._target.plane
        sandbox = await guest_access.running(plane, await plane.reread(self._target.sandbox), Source.ACCESS)
        return plane.fleet.agent(sandbox.id)

    async def aclose(self) -> None:
        self._feeder = None
        await self._stack.aclose()

    async def _write(self, chunk: bytes) -> None:
        rest = chunk
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                if not self._feeder:
                    feeding = (await self.agent()).open_input(self._target.session.process_id, self._name)
                    self._feeder = await self._stack.enter_async_context(feeding)
                    rest, self._taken = rest[max(self._feeder.offset - self._taken, 0) :], self._feeder.offset
                if rest or not chunk:
                    await self._feeder.write(rest)
                self._taken += len(rest)
                return
            except BaseException as error:
                await self.aclose()
                if not isinstance(error, ServiceUnavailable) or not attempts_left:
                    raise
            await asyncio.sleep(_RETRY_AFTER_S)
