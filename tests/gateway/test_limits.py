import asyncio
import socket
from types import SimpleNamespace

import h2.connection
import h2.events
import h2.exceptions
import pytest
from h2.errors import ErrorCodes

from space.gateway import http2
from space.gateway.byte_stream import ByteStream
from space.gateway.requests import Approved

REQUEST = [(":method", "GET"), (":scheme", "https"), (":authority", "allowed.test"), (":path", "/")]


def send_requests(client, count, *, resetting=False):
    for _ in range(count):
        stream_id = client.get_next_available_stream_id()
        client.send_headers(stream_id, REQUEST, end_stream=True)
        if resetting:
            client.reset_stream(stream_id)
    return client.data_to_send()


def last_words(play):
    """Relays to an origin that never answers while `play` is the guest. Gives the code of the GOAWAY."""
    client, approved = h2.connection.H2Connection(), asyncio.Queue()
    client.initiate_connection()

    async def approve(method, target, headers):
        approved.put_nowait(headers)
        return Approved(target, headers, None)

    async def check(guest_socket, origin_socket):
        guest, origin = await ByteStream.over(guest_socket), await ByteStream.over(origin_socket)
        guard = SimpleNamespace(check=lambda *_: None, approve=approve)
        relaying = asyncio.ensure_future(http2.relay(guest, origin, guard))
        await play(client, guest, approved)
        with pytest.raises(ExceptionGroup) as ended:
            await relaying
        assert ended.group_contains(h2.exceptions.TooManyStreamsError)
        assert approved.empty()
        guest.abort()
        origin.abort()

    (guest_socket, client_socket), (origin_socket, server_socket) = socket.socketpair(), socket.socketpair()
    with client_socket, server_socket:
        asyncio.run(check(guest_socket, origin_socket))
        events = client.receive_data(client_socket.recv(2**16))
    return [event.error_code for event in events if isinstance(event, h2.events.ConnectionTerminated)]


def test_a_stream_too_many_ends_an_http2_connection():
    async def play(client, guest, approved):
        # The client has read no settings, so it does not keep to the limit.
        guest.data_received(send_requests(client, http2.MAX_STREAMS))
        for _ in range(http2.MAX_STREAMS):
            await approved.get()
        guest.data_received(send_requests(client, 1))

    assert last_words(play) == [ErrorCodes.PROTOCOL_ERROR]


def test_streams_that_are_reset_faster_than_they_end_are_not_relayed():
    async def play(client, guest, approved):
        guest.data_received(send_requests(client, 2 * http2.MAX_STREAMS + 1, resetting=True))

    assert last_words(play) == [ErrorCodes.ENHANCE_YOUR_CALM]
