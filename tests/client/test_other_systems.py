"""What the SDK does must not depend on the system that it runs on. See also `tests/distributions`."""

import asyncio
import json
import signal
import ssl
import subprocess
import threading
from enum import IntEnum
from pathlib import PureWindowsPath
from types import SimpleNamespace

import certifi
import pytest
from websockets.sync.server import serve

from space import Client, InvalidRequest, Sandbox, ServiceUnavailable
from space.client import signals
from space.client.address import ServerAddress
from space.client.blocking_transport import BlockingTransport
from space.client.httpx_transports import AsyncTransport
from space.client.options import to_argv
from space.client.sockets import BlockingSocket
from space.client.sync.sandbox import require_no_private_files
from tests.harness.scripted import answer_with, reply


def test_a_windows_path_object_has_slashes_in_the_sandbox_and_a_string_stays(monkeypatch):
    sent = []
    answer_with(monkeypatch, lambda request: sent.append(json.loads(request.body)) or reply({}))
    Sandbox("sb_1", Client("http://127.0.0.1", "key")).files.move(PureWindowsPath("/tmp/a"), "b\\c")
    assert sent == [{"old_path": "/tmp/a", "new_path": "b\\c"}]
    assert to_argv([PureWindowsPath("bin/x"), "a\\b"]) == ["bin/x", "a\\b"]


def test_a_signal_constant_is_sent_as_linuxs_number(monkeypatch):
    assert {name: signal.Signals[f"SIG{name}"] for name in signals.ON_LINUX} == signals.ON_LINUX
    assert signals.guest_number(signal.SIGRTMAX) == 64
    on_macos = IntEnum("Signals", {"SIGCONT": 19, "SIGINFO": 29})
    monkeypatch.setattr(signals, "signal", SimpleNamespace(Signals=on_macos))
    monkeypatch.setattr(signals, "sys", SimpleNamespace(platform="darwin"))
    assert [signals.guest_number(each) for each in (on_macos.SIGCONT, 19)] == [18, 19]
    with pytest.raises(InvalidRequest, match="no SIGINFO"):
        signals.guest_number(on_macos.SIGINFO)


def test_private_files_are_found_under_another_path_to_their_directory(tmp_path, monkeypatch):
    """The link stands for another use of upper and lower case, which resolving a path would leave."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home/.config"))
    (tmp_path / "home/project").mkdir(parents=True)
    (tmp_path / "other").symlink_to("home")
    require_no_private_files(tmp_path / "other/project")
    with pytest.raises(InvalidRequest, match="overlaps"):
        require_no_private_files(tmp_path / "other")


@pytest.fixture
def greeter(tmp_path):
    """The address and the certificate of a WebSocket server that says hello over TLS."""
    pem = tmp_path / "server.pem"
    options = "-x509 -nodes -newkey ed25519 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", "req", *options.split(), "-keyout", pem, "-out", pem], check=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
    with serve(lambda peer: peer.send("hello"), "127.0.0.1", 0, ssl=tls, open_timeout=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.socket.getsockname()[1]}", pem


def test_a_websocket_reads_no_session_ticket_while_it_writes_its_request(greeter):
    host, pem = greeter
    reading, overlapped = threading.Event(), []

    class SlowWriter(ssl.SSLSocket):
        def recv(self, size):
            reading.set()
            return super().recv(size)

        def sendall(self, data):
            overlapped.append(reading.wait(0.3))
            super().sendall(data)

    (tls := ssl.create_default_context(cafile=pem)).sslsocket_class = SlowWriter
    socket = BlockingSocket(f"wss://{host}", "token", may_use_proxy=False, tls=tls)
    assert asyncio.run(socket.receive()) == "hello"
    asyncio.run(socket.close())
    assert not overlapped[0]


@pytest.mark.parametrize("kind", [BlockingTransport, AsyncTransport])
def test_websockets_trust_the_authorities_that_requests_do(kind, greeter, monkeypatch):
    host, pem = greeter
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)

    async def receive(host):
        transport = kind(ServerAddress(f"https://{host}", f"https://{host}", "key"))
        try:
            socket = await transport.connect(f"wss://{host}", "token")
            message = await socket.receive()
            await socket.close()
            return message
        finally:
            await transport.close()

    with pytest.raises(ServiceUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
        asyncio.run(receive(host))
    monkeypatch.setattr(certifi, "where", lambda: str(pem))
    assert asyncio.run(receive(host)) == "hello"
