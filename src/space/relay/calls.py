"""Forwards the api's calls to the worker and the gateway, if a call's `callers` have the api's role."""

from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from space.model.errors import SpaceError
from space.rpc.call import Request
from space.rpc.channel import Frames
from space.rpc.cluster import tunnel
from space.rpc.cluster.tls import TlsConnection
from space.rpc.gateway import GatewayCall, Introduce, LocalGatewayClient
from space.rpc.worker.calls import ConnectAgent, OpenGateway, WorkerCall
from space.rpc.worker.client import STREAMING_CALLS, WorkerClient
from space.tasks import first_of
from space.telemetry import tracing


class CallForwarder:
    def __init__(self, worker: WorkerClient, gateway_socket: Path) -> None:
        self._worker = worker
        self._gateway_socket = gateway_socket

    async def serve(self, api: TlsConnection) -> None:
        """Forwards one call after another, until one fails or takes the connection over."""
        try:
            while True:
                request = await Request.receive(api)
                call: WorkerCall[Any] = WorkerCall.decode_from(api.peer.role, request)
                # A gateway's connection lasts, and serves other requests than the one that opened it.
                with tracing.resumed(None if isinstance(call, OpenGateway) else request.trace):
                    if not await self._forward(api, call):
                        return
        except SpaceError as error:
            await api.send({"error": error.to_json()})

    async def _forward(self, api: TlsConnection, call: WorkerCall[Any]) -> bool:
        """Returns whether the connection can take another call."""
        if isinstance(call, ConnectAgent):
            with await self._worker.connect(call.sandbox_id) as guest:
                await api.send({"result": None})
                await tunnel.serve(api, guest)
        elif isinstance(call, OpenGateway):
            gateway = await LocalGatewayClient.open(self._gateway_socket, call.key, self._worker.listen)
            with closing(gateway), suppress(SpaceError):
                await api.send({"result": None})
                while True:
                    await api.send(await _call_gateway(gateway, await Request.receive(api)))
        elif isinstance(call, STREAMING_CALLS):
            # The worker's error is its last frame, so a failure here needs no other.
            with suppress(SpaceError):
                async with self._worker.open(call) as worker:
                    await first_of(_copy_replies(worker, api), _copy_upload(api, worker))
        else:
            async with self._worker.open(call) as worker:
                reply = await worker.receive_frame()
            await api.send_frame(reply)
            return True
        return False


async def _call_gateway(gateway: LocalGatewayClient, request: Request) -> object:
    call: GatewayCall[Any] = GatewayCall.decode(request)
    if not isinstance(call, Introduce):
        return call.encode_reply(await gateway.call(call))
    try:
        await gateway.introduce(call.grant)
    except SpaceError as error:
        if gateway.is_closed:
            raise
        return error.to_json()
    return None


async def _copy_replies(worker: Frames, api: Frames) -> None:
    while True:
        await api.send_frame(await worker.receive_frame())


async def _copy_upload(api: Frames, worker: Frames) -> None:
    while True:
        frame = await api.receive_frame()
        with suppress(ConnectionError):  # A worker that has stopped reading may still have a reply to copy.
            await worker.send_frame(frame)
