import asyncio
import socket
from types import SimpleNamespace

import h2.connection
import h2.exceptions
import pytest

from space.gateway import http2
from space.gateway.requests import Approved
from space.gateway.wire import Wire

REQUEST = [(":method", "GET"), (":scheme", "https"), (":authority", "allowed.test"), (":path", "/")]


def test_a_stream_too_many_ends_an_http2_connection():
    client, approved = h2.connection.H2Connection(), asyncio.Queue()
    client.initiate_connection()

    async def approve(method, target, headers):
        approved.put_nowait(headers)
        return Approved(headers, None)

    def request(guest):
        client.send_headers(client.get_next_available_stream_id(), REQUEST, end_stream=True)
        guest.data_received(client.data_to_send())

    async def check(guest_socket, origin_socket):
        guest, origin = await Wire.over(guest_socket), await Wire.over(origin_socket)
        guard = SimpleNamespace(check=lambda *_: None, approve=approve)
        relaying = asyncio.ensure_future(http2.relay(guest, origin, guard))
        # The client reads no settings and the origin never answers, so every stream stays open.
        for _ in range(http2.MAX_STREAMS):
            request(guest)
            await approved.get()
        assert not relaying.done()
        request(guest)
        with pytest.raises(ExceptionGroup) as ended:
            await relaying
        assert ended.group_contains(h2.exceptions.TooManyStreamsError, match=str(http2.MAX_STREAMS))
        assert approved.empty()
        guest.abort()
        origin.abort()

    (guest_socket, client_socket), (origin_socket, server_socket) = socket.socketpair(), socket.socketpair()
    with client_socket, server_socket:
        asyncio.run(check(guest_socket, origin_socket))
