"""Relays HTTP/1.1. Each message is parsed and rewritten, so the origin reads what the filter read."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import h11

from space.gateway import masking, requests
from space.gateway.byte_stream import ByteStream
from space.gateway.masking import Mask
from space.gateway.requests import MAX_HEAD_BYTES, Headers, RequestFilter
from space.gateway.sandbox import Denied
from space.model.proxies import describe_proxy_error

_HEAD_TIMEOUT_S = 120
_LINGER_S = 2
_CHUNKS_PER_TURN = 256
_HOP_BY_HOP = frozenset(
    (b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"te", b"upgrade")
)
_WEBSOCKET = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


class _Peer:
    def __init__(self, transport: ByteStream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.transport = transport
        self.state = h11.Connection(role, MAX_HEAD_BYTES)
        self.is_reused = False
        self._has_backlog = False

    async def receive(self) -> h11.Event | type[h11.PAUSED]:
        while (event := self.state.next_event()) is h11.NEED_DATA:
            self.state.receive_data(await self.transport.read())
        return event  # type: ignore[return-value]

    async def read_body(self) -> bytes:
        """Returns the body data that has arrived, or b"" at its end. Trailers are dropped, as HTTP allows."""
        pieces: list[bytes] = []
        if self._has_backlog:
            await asyncio.sleep(0)  # Tiny chunks cost much for their size, and others must get a turn.
        while self.state.their_state is h11.SEND_BODY:
            if isinstance(event := self.state.next_event(), h11.Data):
                pieces.append(event.data)
                if len(pieces) == _CHUNKS_PER_TURN:
                    break
            elif event is h11.NEED_DATA:
                if pieces:
                    break
                self.state.receive_data(await self.transport.read())
        self._has_backlog = len(pieces) == _CHUNKS_PER_TURN
        return b"".join(pieces)

    async def send(self, *events: h11.Event) -> None:
        await self.transport.write(b"".join(self.state.send(event) or b"" for event in events))


async def relay(
    transport: ByteStream,
    request_filter: RequestFilter,
    connect: Callable[[str | None], Awaitable[ByteStream]],
    dialled: ByteStream | None = None,
) -> None:
    """`connect` dials the connection's host, whenever there is no usable connection to it."""
    guest = _Peer(transport, h11.SERVER)
    origin = _Peer(dialled, h11.CLIENT) if dialled else None
    try:
        while request := await _next_request(guest, request_filter):
            if request_filter.denials is not None:
                await _list_denials(guest, request_filter.denials)
                break
            if not origin or origin.transport.is_stale:
                if origin:
                    origin.transport.abort()
                origin = _Peer(await connect(request_filter.name), h11.CLIENT)
            await _exchange(guest, origin, request_filter, request)
            if guest.state.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                break
            guest.state.start_next_cycle()
            if (
                origin.state.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}
                and not origin.state.trailing_data[0]
            ):
                origin.state.start_next_cycle()
                origin.is_reused = True
            else:
                origin.transport.abort()
                origin = None
    except Denied as denial:
        await request_filter.record(denial)
        await _refuse(guest, denial)
    await transport.finish()


async def refuse_connection(transport: ByteStream, denial: Denied) -> None:
    guest = _Peer(transport, h11.SERVER)
    async with asyncio.timeout(_HEAD_TIMEOUT_S):
        await guest.receive()
    await _refuse(guest, denial)
    await transport.finish()


async def _next_request(guest: _Peer, request_filter: RequestFilter) -> h11.Request | None:
    try:
        async with asyncio.timeout(_HEAD_TIMEOUT_S):
            request = await guest.receive()
    except h11.RemoteProtocolError as error:
        raise request_filter.malformed(
            f"the request is not well-formed HTTP/1.1 ({error.error_status_hint})"
        ) from None
    except TimeoutError:
        return None
    if not isinstance(request, h11.Request):
        return None
    names = [name for name, _ in request.headers]
    if b"transfer-encoding" in names and (b"content-length" in names or request.http_version != b"1.1"):
        raise request_filter.malformed("the request's length is ambiguous")
    if (
        sum(len(name) + len(value) + 4 for name, value in request.headers) + len(request.target)
        > MAX_HEAD_BYTES
    ):
        raise request_filter.malformed(f"the request's head exceeds {MAX_HEAD_BYTES} bytes")
    request_filter.check(
        request.method, [value for name, value in request.headers if name == b"host"], request.target
    )
    return request


async def _exchange(guest: _Peer, origin: _Peer, request_filter: RequestFilter, request: h11.Request) -> None:
    header_values = dict(request.headers)
    has_body = b"transfer-encoding" in header_values or int(header_values.get(b"content-length", 0)) > 0
    if has_body and request.method in (b"HEAD", b"TRACE"):
        raise request_filter.malformed("this method takes no body")
    approved = await request_filter.approve(
        request.method, request.target, _end_to_end(request.headers.raw_items())
    )
    # Any other upgrade, h2c above all, would carry requests past the filter.
    is_websocket = header_values.get(b"upgrade", b"").lower() == b"websocket" and not has_body
    target, headers = approved.request_target, approved.headers + _WEBSOCKET * is_websocket
    if request_filter.forwarder:
        if request.method.upper() in (b"TRACE", b"TRACK"):  # The proxy could echo its login.
            raise request_filter.malformed("this method is not sent through the proxy")
        target = b"http://" + request_filter.host.encode() + target.removeprefix(b"*")
        headers += request_filter.forwarder.headers
    head = h11.Request(method=request.method, target=target, headers=headers)
    if not has_body:
        await guest.read_body()
        await origin.send(head, h11.EndOfMessage())
        await _respond(guest, origin, request_filter, approved.mask)
        return
    await origin.send(head)
    # Side by side, since an origin may answer before it has read all.
    upload = asyncio.ensure_future(_upload(guest, origin))
    try:
        await _respond(guest, origin, request_filter, approved.mask)
    finally:
        upload.cancel()
        await asyncio.gather(upload, return_exceptions=True)


async def _upload(guest: _Peer, origin: _Peer) -> None:
    try:
        while data := await guest.read_body():
            with suppress(ConnectionError):  # Its answer may say why it stopped reading.
                await origin.send(h11.Data(data))
    except (OSError, h11.ProtocolError):
        origin.transport.abort()
        return
    await origin.send(h11.EndOfMessage())


async def _respond(guest: _Peer, origin: _Peer, request_filter: RequestFilter, mask: Mask | None) -> None:
    while True:
        try:
            head = await origin.receive()
        except (OSError, h11.RemoteProtocolError):
            head = h11.ConnectionClosed()
        if not isinstance(head, h11.Response | h11.InformationalResponse):
            if origin.is_reused and not origin.state.trailing_data[0]:
                raise ConnectionResetError  # It closed an idle connection, and clients know to try again.
            raise request_filter.bad_origin("hung up, or did not answer in HTTP")
        headers, reason, inflate = _end_to_end(head.headers.raw_items()), head.reason, False
        if mask:
            (headers, inflate), reason = request_filter.mask_headers(headers, mask), mask.apply(reason)
        if isinstance(head, h11.Response):
            break
        is_switch = head.status_code == 101
        await guest.send(
            h11.InformationalResponse(
                status_code=head.status_code, headers=headers + _WEBSOCKET * is_switch, reason=reason
            )
        )
        if is_switch:
            await _tunnel(guest, origin, mask)
            return

    if request_filter.forwarder and head.status_code == 407:
        raise request_filter.bad_origin(f"cannot be reached: {describe_proxy_error(head.status_code)}")
    if request_filter.forwarder and request_filter.forwarder.login and head.status_code >= 400:
        # It may be the proxy's own error page, and Squid's can quote the request, login and all.
        kept = [pair for pair in headers if not pair[0].lower().startswith((b"content-", b"transfer-"))]
        empty = h11.Response(status_code=head.status_code, headers=[*kept, (b"content-length", b"0")])
        await guest.send(empty, h11.EndOfMessage())
        return

    events: list[h11.Event] = [h11.Response(status_code=head.status_code, headers=headers, reason=reason)]
    if mask:
        await guest.send(*events)
        async for data in masking.masked(origin.read_body, mask, inflate=inflate):
            await guest.send(h11.Data(data))
        await guest.send(h11.EndOfMessage())
        return
    # A small response goes out in one write.
    if not origin.state.trailing_data[0]:
        await guest.send(events.pop())
    while data := await origin.read_body():
        await guest.send(*events, h11.Data(data))
        events = []
    await guest.send(*events, h11.EndOfMessage())


async def _tunnel(guest: _Peer, origin: _Peer, mask: Mask | None) -> None:
    def reader(peer: _Peer) -> Callable[[], Awaitable[bytes]]:
        early = [data for data in peer.state.trailing_data[:1] if data]

        async def read() -> bytes:
            return bytes(early.pop()) if early else await peer.transport.read()

        return read

    async def pump(read: Callable[[], Awaitable[bytes]], sink: ByteStream, mask: Mask | None) -> None:
        if mask:
            async for data in masking.masked(read, mask, framing=masking.websocket_frame):
                await sink.write(data)
        else:
            while data := await read():
                await sink.write(data)
        await sink.finish()

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(pump(reader(guest), origin.transport, None))
        tasks.create_task(pump(reader(origin), guest.transport, mask))


async def _refuse(guest: _Peer, denial: Denied) -> None:
    headers, body = requests.error_response(denial)
    await _send_response(guest, denial.status, headers, body)


async def _list_denials(guest: _Peer, denials: list[str]) -> None:
    await _send_response(
        guest, 200, [(b"content-type", b"text/plain")], "".join(f"{line}\n" for line in denials).encode()
    )


async def _send_response(guest: _Peer, status: int, headers: Headers, body: bytes) -> None:
    await guest.send(h11.Response(status_code=status, headers=[*headers, (b"connection", b"close")]))
    with suppress(h11.LocalProtocolError):  # The answer to HEAD has no body.
        await guest.send(h11.Data(body), h11.EndOfMessage())
    # Closing on a guest that is still sending would reset the connection before it had read why.
    with suppress(TimeoutError, h11.ProtocolError):
        async with asyncio.timeout(_LINGER_S):
            while await guest.read_body():
                pass


def _end_to_end(headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in _HOP_BY_HOP]
