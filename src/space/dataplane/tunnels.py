"""Connections to a guest's ports."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from space.control.records.sandboxes import SandboxRecord
from space.control.services.guests import GuestService
from space.model import limits
from space.model.errors import GuestError, RateLimited, SpaceError
from space.rpc.agent.calls import CallConnection

_STEP_BYTES = 256 * 1024


class Tunnel:
    """A connection to a guest's port. It has no deadline, and lasts as long as its client waits."""

    def __init__(self, call: CallConnection) -> None:
        self._call = call

    async def read(self) -> bytes:
        try:
            data = await self._call.reader.read(_STEP_BYTES)
        except OSError:
            raise self._broken() from None
        if not data and self._call.failure:
            raise self._call.failure
        return data

    async def write(self, data: bytes) -> None:
        try:
            if self._call.writer.is_closing():
                raise self._broken()
            self._call.writer.write(data)
            await self._call.writer.drain()
        except (OSError, RuntimeError):  # The second is for a write after the end.
            raise self._broken() from None

    async def start_tls(self) -> None:
        """Nothing is verified: whatever answers is the guest's own, and no network lies between."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        try:
            await self._call.writer.start_tls(context, server_hostname="localhost")
        except OSError:
            raise self._call.failure or GuestError(
                "what listens on the sandbox's port does not speak TLS"
            ) from None

    def write_eof(self) -> None:
        with suppress(OSError, RuntimeError):
            self._call.writer.write_eof()

    def _broken(self) -> SpaceError:
        return self._call.failure or GuestError("the connection to the sandbox's port broke")


@asynccontextmanager
async def open_tunnel(
    guests: GuestService, sandbox: SandboxRecord, port: int, *, spares_loopback: bool = False
) -> AsyncIterator[Tunnel]:
    """Opens a tunnel, which counts as activity. It wakes the sandbox if its idle policy says so."""
    if guests.count_streams(sandbox.id) >= limits.MAX_PORT_CONNECTIONS:
        raise RateLimited(f"the sandbox already has {limits.MAX_PORT_CONNECTIONS} connections")
    with guests.streaming(sandbox.id):
        async with (await guests.running_agent(sandbox)).tunnel(port, spares_loopback) as call:
            yield Tunnel(call)
