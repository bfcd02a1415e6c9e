"""A session over a WebSocket: JSON frames both ways, or for a port its bytes."""

import asyncio
from binascii import a2b_base64
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Annotated, NoReturn

from pydantic import Field, TypeAdapter, ValidationError
from starlette.websockets import WebSocket, WebSocketDisconnect

from space.control.services.sessions import Revoked
from space.dataplane import frames, tunnels
from space.dataplane.attachment import AttachTarget
from space.dataplane.frames import Batch, frame
from space.dataplane.input import InputForwarder
from space.dataplane.schemas import (
    AcceptedFrame,
    AttachFrame,
    ClientFrame,
    CloseReason,
    ControlFrame,
    ErrorCode,
    InputFrame,
    ResizeFrame,
    SignalFrame,
)
from space.model.documents import TOO_MANY_VALUES, has_too_many_values
from space.model.errors import Conflict, InvalidRequest, RateLimited, SpaceError
from space.tasks import first_of

_ATTACH_WITHIN_S = 10
_MAX_ATTACH_CHARS = 4096
# Past this many, the client's later frames wait too.
_MAX_WAITING_INPUTS = 8

_FRAME: TypeAdapter[ClientFrame] = TypeAdapter(Annotated[ClientFrame, Field(discriminator="type")])
# The frame codes of errors that occur during the attach.
_ATTACH_CODES: dict[type[SpaceError], ErrorCode] = {
    InvalidRequest: "process_not_started",
    RateLimited: "process_not_started",
    Conflict: "session_not_ready",
}


class _ProtocolError(InvalidRequest):
    def __init__(self, message: str, frame_code: ErrorCode) -> None:
        super().__init__(message)
        self.frame_code = frame_code


class SocketSession:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._has_attached = False

    async def serve(
        self,
        token: str | None,
        authenticate: Callable[[str], Awaitable[AttachTarget]],
        after_id: int,
        has_output: bool,
    ) -> None:
        """With no token, the first frame must bring one."""
        with suppress(WebSocketDisconnect):
            try:
                target = await authenticate(token or await self._first_token())
                await first_of(self._serve(target, after_id, has_output), target.wait_revoked())
            except Revoked:
                await self._send([frames.closed("revoked")])
            except SpaceError as error:
                code = None if self._has_attached else _ATTACH_CODES.get(type(error))
                if error.details.get("field") == "session_id":
                    code = "session_not_found"
                await self._send([_failure(error, code), frames.closed("error")])
            await self._raw_send({"type": "websocket.close", "code": 1000})

    async def _first_token(self) -> str:
        with suppress(TimeoutError):
            async with asyncio.timeout(_ATTACH_WITHIN_S):
                message = await self._receive()
                if len(message) <= _MAX_ATTACH_CHARS and isinstance(first := _parse(message), AttachFrame):
                    return first.token
        raise _ProtocolError("the first frame must be attach, with the session's token", "attach_required")

    async def _serve(self, target: AttachTarget, after_id: int, has_output: bool) -> None:
        if target.session.tunnel:
            await self._forward_port(target, target.session.tunnel.port)
            return
        waiting: asyncio.Queue[InputFrame | ControlFrame] = asyncio.Queue(_MAX_WAITING_INPUTS)
        async with (
            aclosing(InputForwarder(target)) as forwarder,
            aclosing(frames.session_frames(target, after_id)) as batches,
        ):
            await self._send(await anext(batches))
            self._has_attached = True
            if not has_output:
                await batches.aclose()

            async def send_output() -> None:
                async for batch in batches:
                    await self._send(batch)
                if not has_output:
                    await asyncio.Event().wait()

            await first_of(
                send_output(),
                self._read_frames(target, forwarder, waiting),
                self._forward_input(forwarder, waiting),
            )

    async def _read_frames(
        self,
        target: AttachTarget,
        forwarder: InputForwarder,
        waiting: asyncio.Queue[InputFrame | ControlFrame],
    ) -> NoReturn:
        """Handles the client's frames. Input is queued, so that a signal can overtake it."""
        process_id = target.session.process_id
        while True:
            received = None
            try:
                match received := _parse(await self._receive()):
                    case InputFrame() | ControlFrame(type="close_stdin" | "close"):
                        await waiting.put(received)
                    case SignalFrame():
                        await (await forwarder.agent()).signal(process_id, received.signal)
                    case ResizeFrame():
                        await (await forwarder.agent()).resize(process_id, received.cols, received.rows)
                is_done = received and received.type in ("signal", "resize", "heartbeat")
                if is_done and (seq := getattr(received, "seq", None)) is not None:
                    await self._send([frame(AcceptedFrame(type="control_accepted", seq=seq))])
            except SpaceError as error:
                has_no_terminal = isinstance(received, ResizeFrame) and isinstance(error, InvalidRequest)
                await self._send([_failure(error, "resize_not_supported" if has_no_terminal else None)])

    async def _forward_input(
        self, forwarder: InputForwarder, waiting: asyncio.Queue[InputFrame | ControlFrame]
    ) -> None:
        while (received := await waiting.get()).type != "close":
            try:
                if not isinstance(received, InputFrame):
                    await forwarder.write(b"")
                elif data := _decode_base64(received.data_base64):
                    await forwarder.write(data)
                accepted = AcceptedFrame(
                    type="input_accepted" if received.type == "input" else "control_accepted",
                    seq=received.seq,
                )
                await self._send([frame(accepted)])
            except SpaceError as error:
                await self._send([_failure(error)])
        await self._send([frames.closed("client_closed")])

    async def _forward_port(self, target: AttachTarget, port: int) -> None:
        async with tunnels.open_tunnel(target.guests, target.sandbox, port) as tunnel:
            await self._send([frames.attached(target)])
            self._has_attached = True

            async def to_guest() -> CloseReason:
                while True:
                    if isinstance(message := await self._receive(), bytes):
                        await tunnel.write(message)
                    elif (received := _parse(message)).type == "close_stdin":
                        tunnel.write_eof()
                    elif received.type == "close":
                        return "client_closed"

            async def to_client() -> CloseReason:
                while data := await tunnel.read():
                    await self._raw_send({"type": "websocket.send", "bytes": data})
                return "backend_closed"

            await self._send([frames.closed(await first_of(to_client(), to_guest()))])

    async def _receive(self) -> str | bytes:
        message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        text: str | None = message.get("text")
        return bytes(message["bytes"]) if text is None else text

    async def _send(self, batch: Batch) -> None:
        for _, data, event_id in map(frames.as_json, batch):
            identified = data if event_id is None else b'%b, "id": "%d"}' % (data[:-1], event_id)
            await self._raw_send({"type": "websocket.send", "text": identified.decode()})

    async def _raw_send(self, message: dict[str, object]) -> None:
        try:
            await self._socket.send(message)
        except RuntimeError:  # The client has closed the socket meanwhile.
            raise WebSocketDisconnect from None


def _parse(message: str | bytes) -> ClientFrame:
    if isinstance(message, bytes):
        raise _ProtocolError("send JSON in text frames", "binary_client_frames_not_supported")
    if has_too_many_values(document := message.encode()):
        raise _ProtocolError(TOO_MANY_VALUES, "attach_frame_invalid")
    try:
        return _FRAME.validate_json(document)
    except ValidationError as invalid:
        problem = invalid.errors(include_input=False)[0]
        where = ".".join(map(str, problem["loc"]))
        # Not pydantic's words for an unknown type, which quote it.
        why = f"{where}: {problem['msg']}" if where else "it is not JSON with a known type"
        raise _ProtocolError(
            why, "invalid_resize" if where.startswith("resize") else "attach_frame_invalid"
        ) from None


def _decode_base64(text: str) -> bytes:
    try:
        return a2b_base64(text, strict_mode=True)
    except ValueError:
        raise _ProtocolError("data_base64 is not base64", "attach_frame_invalid") from None


def _failure(error: SpaceError, code: ErrorCode | None = None) -> frames.Frame:
    return frames.failure(error, error.frame_code if isinstance(error, _ProtocolError) else code)
