"""Relays HTTP/2, stream for stream. Data is acknowledged only once it is passed on, so little is held."""

import asyncio
import re
from contextlib import suppress
from typing import Any

import h2.config
import h2.connection
import h2.exceptions
import hpack
from h2 import events
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hyperframe.frame import GoAwayFrame

from space.gateway import masking, requests
from space.gateway.byte_stream import ByteStream
from space.gateway.masking import Mask
from space.gateway.requests import MAX_HEAD_BYTES, Headers, RequestFilter
from space.gateway.sandbox import Denied

MAX_STREAMS = 100

_STREAM_WINDOW_BYTES = 256 * 1024
_CONNECTION_WINDOW_BYTES = 1024 * 1024
_CHUNK_BYTES = 16 * 1024
# An origin that rewrites requests as HTTP/1.1 would take a line break for the start of another.
_TOKEN = re.compile(rb":?[a-z0-9!#$%&'*+.^_`|~-]+")
_LINE_BREAK = re.compile(rb"[\0\r\n]")
_REQUEST_LINE = re.compile(rb"[A-Za-z-]+ [!-~]+")


class _Encoder(hpack.Encoder):
    def encode(self, headers: Any, huffman: bool = False) -> bytes:
        """hpack's Huffman coding takes quadratic time, and the guest picks the input."""
        return super().encode(headers, huffman=False)


class _State(h2.connection.H2Connection):
    def _receive_goaway_frame(self, frame: GoAwayFrame) -> Any:
        """h2 would close at once, but a peer that shuts down gracefully still finishes its streams.

        This overrides a private method because h2 has no option for that: `receive_data` has closed the
        connection and dropped its unsent frames before it returns the event.
        """
        event = events.ConnectionTerminated()
        event.error_code, event.last_stream_id = frame.error_code, frame.last_stream_id
        return [], [event]


class _Stream:
    """The guest's or the origin's side of one request."""

    def __init__(self, peer: "_Peer", stream_id: int) -> None:
        self.id = stream_id
        self.heads: asyncio.Queue[Headers] = asyncio.Queue(8)
        self.trailers: Headers = []
        self.has_ended = False
        self.has_answered = False
        self.unread = bytearray()
        self.unacknowledged_bytes = 0
        self.changed = asyncio.Event()
        self.task: asyncio.Task[None] | None = None
        self.reset_with: int | None = None
        self._peer = peer

    async def read(self) -> bytes:
        """Returns the data that has arrived, or b"" at the end of the stream."""
        self.acknowledge()  # For what was read last, which has been passed on by now.
        while not self.unread and not self.has_ended:
            self.changed.clear()
            await self.changed.wait()
        data, self.unread = bytes(self.unread), bytearray()
        self.unacknowledged_bytes = len(data)
        return data

    def acknowledge(self) -> None:
        if self.unacknowledged_bytes:
            self._peer.state.acknowledge_received_data(self.unacknowledged_bytes, self.id)
            self.unacknowledged_bytes = 0
            self._peer.flush()

    async def send_head(self, headers: Headers, *, end: bool = False) -> None:
        self._peer.state.send_headers(self.id, headers, end_stream=end)
        await self._peer.drain()

    async def send(self, data: bytes) -> None:
        state, rest = self._peer.state, memoryview(data)
        while rest:
            if (size := min(state.local_flow_control_window(self.id), state.max_outbound_frame_size)) > 0:
                state.send_data(self.id, bytes(rest[:size]))
                rest = rest[size:]
            else:
                self._peer.flush()
                await self._peer.changed.wait()
        await self._peer.drain()

    async def end(self, trailers: Headers) -> None:
        if trailers:
            self._peer.state.send_headers(self.id, trailers, end_stream=True)
        else:
            self._peer.state.end_stream(self.id)
        await self._peer.drain()

    def close(self, code: int) -> None:
        """Resets the stream, unless it has ended in both directions."""
        del self._peer.streams[self.id]
        self.unacknowledged_bytes += len(self.unread)
        with suppress(h2.exceptions.H2Error):
            self.acknowledge()
            self._peer.state.reset_stream(self.id, code)
            self._peer.flush()
        self._peer.notify()


class _Peer:
    def __init__(self, transport: ByteStream, *, is_origin: bool) -> None:
        self.transport = transport
        self.streams: dict[int, _Stream] = {}
        self.changed = asyncio.Event()
        self._is_flushing = False
        # What goes out was checked on its way in.
        config = h2.config.H2Configuration(client_side=is_origin, validate_outbound_headers=False)
        self.state = _State(config)
        self.state.encoder = _Encoder()
        self.state.initiate_connection()
        self.state.update_settings(
            {
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: _STREAM_WINDOW_BYTES,
                SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
                SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEAD_BYTES,
            }
        )
        self.state.increment_flow_control_window(_CONNECTION_WINDOW_BYTES)
        self.flush()

    def open(self, stream_id: int) -> _Stream:
        return self.streams.setdefault(stream_id, _Stream(self, stream_id))

    def flush(self) -> None:
        """Writes at the end of this loop iteration, so that a small response is one write and not three."""
        if not self._is_flushing:
            self._is_flushing = True
            asyncio.get_running_loop().call_soon(self.flush_now)

    def flush_now(self) -> None:
        self._is_flushing = False
        with suppress(ConnectionError):
            if data := self.state.data_to_send():
                self.transport.send(data)

    async def drain(self) -> None:
        self.flush()
        await self.transport.wait_writable()

    def notify(self) -> None:
        self.changed.set()
        self.changed.clear()

    def deliver(self, event: events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, events.DataReceived):
            kept = event.data if stream else b""
            self.state.acknowledge_received_data(event.flow_controlled_length - len(kept), event.stream_id)
        if not stream:
            return
        match event:
            case events.DataReceived():
                stream.unread += event.data
            case events.ResponseReceived() | events.InformationalResponseReceived():
                if stream.heads.full():
                    raise h2.exceptions.ProtocolError("too many interim responses")
                stream.heads.put_nowait(_pairs(event.headers))
            case events.TrailersReceived():
                stream.trailers = _pairs(event.headers)
            case events.StreamEnded():
                stream.has_ended = True
            case events.StreamReset():
                stream.reset_with = int(event.error_code)
                # An origin that has answered in full may stop the rest of the request this way.
                if stream.task and not (stream.has_ended and self.state.config.client_side):
                    stream.task.cancel()
        stream.changed.set()


async def relay(guest: ByteStream, origin: ByteStream, request_filter: RequestFilter) -> None:
    await _Relay(guest, origin, request_filter).run()


class _Relay:
    def __init__(self, guest: ByteStream, origin: ByteStream, request_filter: RequestFilter) -> None:
        self._guest = _Peer(guest, is_origin=False)
        self._origin = _Peer(origin, is_origin=True)
        self._filter = request_filter
        self._is_going_away = False
        self._exchanges: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            from_origin = self._tasks.create_task(self._serve_origin())
            try:
                await self._receive(self._guest)
            except h2.exceptions.H2Error:
                self._guest.flush_now()  # The GOAWAY that says why.
                raise
            for task in (from_origin, *self._exchanges):
                task.cancel()

    async def _serve_origin(self) -> None:
        """Reads from the origin. Once it has gone, the responses that it completed are still delivered."""
        with suppress(OSError, h2.exceptions.H2Error):
            await self._receive(self._origin)
        self._origin.transport.abort()
        for stream in self._origin.streams.values():
            if stream.task and not stream.has_ended:
                stream.task.cancel()
        self._origin.notify()
        while self._exchanges:
            await asyncio.wait(self._exchanges)
        self._guest.state.close_connection()
        self._guest.flush_now()
        await self._guest.transport.finish()

    async def _receive(self, peer: _Peer) -> None:
        while data := await peer.transport.read():
            for start in range(0, len(data), _CHUNK_BYTES):  # Small frames cost much for their size.
                for event in peer.state.receive_data(data[start : start + _CHUNK_BYTES]):
                    if isinstance(event, events.ConnectionTerminated):
                        if event.error_code:
                            return
                        if peer is self._origin:
                            self._go_away(event.last_stream_id or 0)
                    if isinstance(event, events.RequestReceived):
                        self._begin(event)
                    peer.deliver(event)
                peer.notify()
                await asyncio.sleep(0)
            # Before reading on, so that a peer that sends pings and reads nothing holds up only itself.
            if reply := peer.state.data_to_send():
                await peer.transport.write(reply)
            if peer is self._guest:
                await peer.transport.wait_writable()

    def _go_away(self, last_stream_id: int) -> None:
        """Makes the guest send new requests, and those that the origin won't serve, on a new connection."""
        for stream in self._origin.streams.values():
            if stream.task and stream.id > last_stream_id:
                stream.reset_with = ErrorCodes.REFUSED_STREAM
                stream.task.cancel()
        if not self._is_going_away:
            self._is_going_away = True
            self._guest.flush_now()
            self._guest.transport.send(
                GoAwayFrame(last_stream_id=self._guest.state.highest_inbound_stream_id).serialize()
            )

    def _begin(self, event: events.RequestReceived) -> None:
        if len(self._exchanges) >= 2 * MAX_STREAMS:
            self._guest.state.close_connection(ErrorCodes.ENHANCE_YOUR_CALM)
            raise h2.exceptions.TooManyStreamsError("streams are reset faster than they end")
        stream = self._guest.open(event.stream_id)
        origin_streams: list[_Stream] = []
        stream.task = self._tasks.create_task(self._exchange(stream, _pairs(event.headers), origin_streams))
        self._exchanges.add(stream.task)

        def ended(task: "asyncio.Task[None]") -> None:
            self._exchanges.discard(task)
            code = origin_streams[0].reset_with if origin_streams else ErrorCodes.REFUSED_STREAM
            is_complete = not task.cancelled() and stream.has_answered
            stream.close(ErrorCodes.NO_ERROR if is_complete else code or ErrorCodes.INTERNAL_ERROR)
            for upstream in origin_streams:
                upstream.close(ErrorCodes.CANCEL)

        stream.task.add_done_callback(ended)

    async def _exchange(self, guest: _Stream, headers: Headers, origin_streams: list[_Stream]) -> None:
        with suppress(OSError, h2.exceptions.H2Error, masking.Unmaskable):
            try:
                await self._forward(guest, headers, origin_streams)
            except Denied as denial:
                await self._filter.record(denial)
                error_headers, body = requests.error_response(denial)
                await guest.send_head([(b":status", b"%d" % denial.status), *error_headers])
                await guest.send(b"" if (b":method", b"HEAD") in headers else body)
                await guest.end([])
            guest.has_answered = True

    async def _forward(self, guest: _Stream, headers: Headers, origin_streams: list[_Stream]) -> None:
        request_filter, state, header_values = self._filter, self._origin.state, dict(headers)
        method, target = header_values.get(b":method", b""), header_values.get(b":path", b"")
        request_filter.check(
            method, [value for name, value in headers if name in (b":authority", b"host")], target
        )
        if (
            not _are_well_formed(headers)
            or not _REQUEST_LINE.fullmatch(b"%b %b" % (method, target))
            or header_values.get(b":scheme") != b"https"
        ):
            raise request_filter.malformed("the request is not well-formed HTTP/2")
        if guest.has_ended and not guest.unread and header_values.get(b"content-length", b"0") != b"0":
            raise request_filter.malformed("the request's length is ambiguous")
        approved = await request_filter.approve(method, target, headers)
        while (
            self._origin.streams
            and state.open_outbound_streams >= state.remote_settings.max_concurrent_streams
        ):
            await self._origin.changed.wait()
        if self._is_going_away:
            raise ConnectionRefusedError

        origin_streams.append(origin := self._origin.open(state.get_next_available_stream_id()))
        origin.task = guest.task
        is_complete = guest.has_ended and not guest.unread
        sent = [
            (name, approved.request_target if name == b":path" else value) for name, value in approved.headers
        ]
        await origin.send_head(sent, end=is_complete)
        upload = None if is_complete else self._tasks.create_task(_upload(guest, origin))
        try:
            await self._respond(guest, origin, approved.mask)
        finally:
            if upload:
                upload.cancel()

    async def _respond(self, guest: _Stream, origin: _Stream, mask: Mask | None) -> None:
        while True:
            headers, inflate = await origin.heads.get(), False
            if mask:
                headers, inflate = self._filter.mask_headers(headers, mask)
            if not dict(headers)[b":status"].startswith(b"1"):
                break
            await guest.send_head(headers)
        # gRPC tells a failure from a success by whether the head also ends the stream.
        is_complete = origin.has_ended and not origin.unread and not origin.trailers
        await guest.send_head(headers, end=is_complete)
        if is_complete:
            return
        if mask:
            is_grpc = dict(headers).get(b"content-type", b"").startswith(b"application/grpc")
            framing = masking.grpc_message if is_grpc else None
            async for data in masking.masked(origin.read, mask, inflate=inflate, framing=framing):
                await guest.send(data)
        else:
            while data := await origin.read():
                await guest.send(data)
        await guest.end(self._filter.mask_headers(origin.trailers, mask)[0] if mask else origin.trailers)


async def _upload(guest: _Stream, origin: _Stream) -> None:
    """A request's trailers are dropped: they would reach the origin past the filter."""
    with suppress(OSError, h2.exceptions.H2Error):
        while data := await guest.read():
            await origin.send(data)
        await origin.end([])


def _pairs(headers: object) -> Headers:
    assert isinstance(headers, list)
    return [(bytes(name), bytes(value)) for name, value in headers]


def _are_well_formed(headers: Headers) -> bool:
    return all(_TOKEN.fullmatch(name) and not _LINE_BREAK.search(value) for name, value in headers)
