"""Passes the api's calls on to the worker and the gateway, if the caller's role allows them."""

from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from space.model.errors import Forbidden, SpaceError
from space.model.nodes import PeerRole
from space.rpc.channel import Frames
from space.rpc.cluster.tls import TlsConnection
from space.rpc.cluster.tunnel import carry
from space.rpc.gateway import ProcessClient, SandboxGrant
from space.rpc.worker.client import STREAMING_CALLS, WorkerClient
from space.tasks import first_of
from space.telemetry import tracing

_DATA_PLANE_CALLS = ("connect", "watch")
# A lease comes only in answer to a heartbeat, and listeners never leave their host.
_OWN_CALLS = ("extend", "listen")
_GRANT = TypeAdapter(SandboxGrant)


class Calls:
    def __init__(self, worker: WorkerClient, gateway_socket: Path) -> None:
        self._worker = worker
        self._gateway_socket = gateway_socket

    async def answer(self, link: TlsConnection) -> None:
        """One after another, until one takes the link over."""
        with suppress(ValueError, LookupError, TypeError):  # It does not speak our protocol.
            while True:
                request = await link.receive()
                method, arguments = request["method"], request["arguments"]
                try:
                    if not _may_call(link.peer.role, method):
                        raise Forbidden(f"the role {link.peer.role} may not make that call to a node")
                    # The link to a gateway lasts, and serves other requests than the one that opened it.
                    with tracing.resumed(None if method == "gateway" else request.get("trace")):
                        if not await self._pass_on(link, method, arguments):
                            return
                except SpaceError as error:
                    await link.send({"error": error.to_json()})
                    return

    async def _pass_on(self, link: TlsConnection, method: str, arguments: dict[str, Any]) -> bool:
        """Whether the link can take another call."""
        if method == "connect":
            with await self._worker.connect(**arguments) as guest:
                await link.send({"result": None})
                await carry(link, guest)
        elif method == "gateway":
            process = await ProcessClient.open(self._gateway_socket, arguments["key"], self._worker.listen)
            with closing(process), suppress(SpaceError):
                await link.send({"result": None})
                while True:
                    await link.send(await _ask_gateway(process, **await link.receive()))
        elif method in STREAMING_CALLS:
            # The worker's refusal is its last frame, so a failure here needs no other.
            with suppress(SpaceError):
                async with self._worker.forwarding(method, arguments) as worker:
                    await first_of(_copy(worker, link.send_frame), _copy(link, _quietly(worker)))
        else:
            async with self._worker.forwarding(method, arguments) as worker:
                reply = await worker.receive_frame()
            await link.send_frame(reply)
            return True
        return False


def _may_call(role: PeerRole, method: str) -> bool:
    if role is PeerRole.DATA_PLANE:
        return method in _DATA_PLANE_CALLS
    return role is PeerRole.CONTROLLER and method not in _OWN_CALLS


async def _ask_gateway(process: ProcessClient, method: str, arguments: dict[str, Any]) -> object:
    if method != "introduce":
        return await process.forward(method, arguments)
    try:
        await process.introduce(_GRANT.validate_python(arguments["grant"]))
    except SpaceError as error:
        if process.is_closed:
            raise
        return error.to_json()
    return None


async def _copy(source: Frames, send: Callable[[bytes], Awaitable[None]]) -> None:
    while True:
        await send(await source.receive_frame())


def _quietly(worker: Frames) -> Callable[[bytes], Awaitable[None]]:
    """A worker that has stopped reading has yet to be heard out."""

    async def send(frame: bytes) -> None:
        with suppress(ConnectionError):
            await worker.send_frame(frame)

    return send
