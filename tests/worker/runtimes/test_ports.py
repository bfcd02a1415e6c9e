import hashlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
from websockets.sync.client import connect

from tests.harness import sites
from tests.harness.terminal import until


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


SERVE_EVERYWHERE = """
import socket
for port, host in enumerate(["::1", "192.0.0.2", socket.gethostname(), "::ffff:127.0.0.3"], 7100):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family) as listener:
        listener.bind((host, port))
        listener.listen()
        print(port, flush=True)
        with listener.accept()[0] as connection:
            connection.sendall(b"%d" % port)
"""


def test_a_server_is_reached_whichever_address_it_listens_on(sandbox):
    serving = sandbox.stream(["python3", "-c", SERVE_EVERYWHERE])
    for port in range(7100, 7104):
        until(serving, b"%d" % port)
        with (
            sandbox.ports.forward(port) as forward,
            socket.create_connection((forward.host, forward.port)) as connection,
        ):
            assert connection.makefile("rb").read() == b"%d" % port
