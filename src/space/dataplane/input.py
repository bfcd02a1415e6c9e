"""Forwards a client's input to its process."""

import asyncio
import secrets
from contextlib import AsyncExitStack

from space.dataplane.attachment import AttachTarget
from space.guest.protocol import MAX_CHUNK_BYTES
from space.model.errors import ServiceUnavailable
from space.rpc.agent.client import AgentClient, InputWriter

_ATTEMPTS = 20
_RETRY_AFTER_S = 0.25


class InputForwarder:
    """Delivers each byte once, even if the sandbox is forked or suspended meanwhile."""

    def __init__(self, target: AttachTarget) -> None:
        self._target = target
        self._name = secrets.token_hex(8)
        self._stack = AsyncExitStack()
        self._writer: InputWriter | None = None
        self._offset = 0

    async def write(self, data: bytes) -> None:
        """Returns once the process has taken the data. Empty data closes its input."""
        self._target.guests.record_access(self._target.sandbox.id)
        for start in range(0, max(len(data), 1), MAX_CHUNK_BYTES):
            await self._write(data[start : start + MAX_CHUNK_BYTES])

    async def agent(self) -> AgentClient:
        guests = self._target.guests
        return await guests.running_agent(await guests.reload(self._target.sandbox))

    async def aclose(self) -> None:
        self._writer = None
        await self._stack.aclose()

    async def _write(self, chunk: bytes) -> None:
        rest = chunk
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                if not self._writer:
                    opening = (await self.agent()).open_input(self._target.session.process_id, self._name)
                    self._writer = await self._stack.enter_async_context(opening)
                    rest = rest[max(self._writer.offset - self._offset, 0) :]
                    self._offset = self._writer.offset
                if rest or not chunk:
                    await self._writer.write(rest)
                self._offset += len(rest)
                return
            except BaseException as error:
                await self.aclose()
                if not isinstance(error, ServiceUnavailable) or not attempts_left:
                    raise
            await asyncio.sleep(_RETRY_AFTER_S)
