import hashlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
from websockets.sync.client import connect

from tests.harness import sites


def test_http_websocket_and_tcp_reach_the_guests_localhost_and_wake_it(server, create):
    sandbox, data = create(idle_timeout="1h"), os.urandom(3_000_000)
    sites.serve(sandbox)
    port = sandbox.ports.open(sites.HTTP_PORT)
    sandbox.suspend()
    for content in (data, iter([data[:5], data[5:]])):
        seen = sites.visit(server, port, "/a%2Fb?c=%20", "POST", port.headers, content=content).json()
        assert (seen["path"], seen["sha256"]) == ("/a%2Fb?c=%20", hashlib.sha256(data).hexdigest())

    link = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    with connect(
        f"{port.url.replace('http', 'ws')}/socket", sock=link, additional_headers=port.headers
    ) as chat:
        chat.send("hello")
        assert [chat.recv(), chat.recv()] == ["hi", "HELLO"]

    with (
        sandbox.ports.forward(sites.ECHO_PORT) as forward,
        socket.create_connection((forward.host, forward.port)) as echo,
        ThreadPoolExecutor() as threads,
    ):
        reading = threads.submit(echo.makefile("rb").read)
        echo.sendall(data)
        echo.shutdown(socket.SHUT_WR)
        assert reading.result() == data + b"bye"
