"""What a client sends to the API."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from uvicorn.server import ServerState

from space.api import http_protocol
from space.api.e2b.envd import connect
from space.api.e2b.envd.processes import StartRequest
from space.api.e2b.envd.uploads import files_in
from space.api.pagination import Paging, id_of_name
from space.client.transport import finish
from space.model.errors import InvalidRequest, SpaceError
from tests.fuzz.targets.table import as_text, in_pieces, target

_CONFIG = uvicorn.Config(Starlette(), ws="websockets-sansio", interface="asgi3", log_config=None)
_CONFIG.load()


@target(b'--b\r\nContent-Disposition: form-data; name="file"; filename="a%22"\r\n\r\nx\r\n--b--\r\n')
def upload(data):
    async def receive():
        return {"type": "http.request", "body": data}

    async def read():
        scope = {"type": "http", "headers": [(b"content-type", b"multipart/form-data; boundary=b")]}
        return [
            (name, [part async for part in parts]) async for name, parts in files_in(Request(scope, receive))
        ]

    with suppress(InvalidRequest):
        return asyncio.run(read())


@target(b'\0\0\0\0\x28{"process": {"cmd": "a", "args": ["b"]}}' * 2)
def connect_messages(data):
    async def receive():
        return {"type": "http.request", "body": data}

    async def read():
        scope = {"type": "http", "headers": [(b"content-type", b"application/connect+json")]}
        return [message async for message in connect.messages(Request(scope, receive), StartRequest)]

    with suppress(SpaceError):
        return finish(read())


def _cursor(listing, last_id):
    return Paging(listing, 1, None).page([last_id, "next"], str).next_cursor


@target(b"123", b"610062", b"01234567-89ab-cdef-0123-456789abcdef", _cursor("a", "1").encode())
def cursor(data):
    """A cursor leads back to its row in its own listing alone, and a forged one is fit for the database."""
    text = as_text(data)
    for each in (text, _cursor("a", text)):
        with suppress(InvalidRequest):
            paging = Paging("a", 1, each)
            assert _cursor("a", paging.last_id) == each
            assert 0 <= paging.last_number < 2**63
            assert b"\0" not in paging.last_name.encode()
            assert paging.last_uuid is None or str(paging.last_uuid) == paging.last_id.lower()
    with suppress(InvalidRequest):
        Paging("b", 1, _cursor("a", text))
        raise AssertionError("another listing took the cursor")
    if name := text.replace("\0", ""):
        assert Paging("a", 1, _cursor("a", id_of_name(name))).last_name == name
    return name


class _Wire(asyncio.Transport):
    is_closed = False

    def write(self, data):
        pass

    def pause_reading(self):
        pass

    def close(self):
        self.is_closed = True

    def is_closing(self):
        return self.is_closed


class _Listener(http_protocol.BoundedProtocol):
    """Keeps the requests that the application would get, and starts none."""

    def __init__(self):
        loop = SimpleNamespace(call_later=lambda *_: None)
        super().__init__(None, config=_CONFIG, server_state=ServerState(), app_state={}, _loop=loop)
        self.heard = []
        self.connection_made(_Wire())

    def on_headers_complete(self):
        before = self.cycle
        super().on_headers_complete()
        if self.cycle is not before:
            self.heard.append((self.scope["method"], self.url, [*self.headers], self.cycle))

    def handle_websocket_upgrade(self):
        self.transport.close()

    def _start_asgi_task(self, cycle, app):
        pass


def _requests(pieces):
    listener, requests = _Listener(), []
    for piece in pieces:
        listener.data_received(piece)
    for method, url, headers, cycle in listener.heard:
        if method == "CONNECT":  # What follows is not HTTP, and uvicorn drops the rest of that read.
            break
        requests.append((method, url, headers, bytes(cycle.body), cycle.more_body))
    return requests


@target(
    b"\x06POST /a?b HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 2\r\n\r\nab"
    b"PUT /c HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nA: b\r\n\r\n",
    b"\0GET / HTTP/1.1\r\nA: " + b"a" * 200 + b"\r\n\r\n"
    b"GET / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
)
def request_heads(data):
    """However a connection is cut, the same requests come of it, and no head is far over the limit."""
    size, sent = int.from_bytes(data[:1]) + 1, data[1:]
    requests = _requests([sent] if sent else [])
    assert _requests(in_pieces(sent, size)) == requests
    with patch.multiple(http_protocol, MAX_HEAD_BYTES=128, _STEP_BYTES=16):
        bounded = _requests(in_pieces(sent, size))
    assert [each[:3] for each in bounded] == [each[:3] for each in requests[: len(bounded)]]
    for _, url, headers, *_ in bounded:
        assert len(url) + sum(len(name + value) for name, value in headers) <= 128 + 2 * max(size, 16)
    return requests
