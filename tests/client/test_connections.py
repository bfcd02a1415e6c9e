"""The blocking SDK's HTTP, against a server on loopback that sends scripted bytes."""

import base64
import os
import random
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPResponse
from types import SimpleNamespace

import h11
import pytest

from space import Client
from space.client import connections
from space.client.connections import ConnectionPool
from space.client.transport import ConnectionFailed, NeverSent, Request, finish
from space.model.limits import MIB
from tests.harness.waiting import WAIT_TIMEOUT_S

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


class Peer:
    """The server's end of a connection. h11 reads the requests, so they must be valid HTTP."""

    def __init__(self, connection):
        self.socket = connection
        connection.settimeout(WAIT_TIMEOUT_S)

    def read(self, until=h11.EndOfMessage):
        http, events = h11.Connection(h11.SERVER), [None]
        while not isinstance(events[-1], until):
            while (event := http.next_event()) is h11.NEED_DATA:
                http.receive_data(self.socket.recv(MIB))
            events.append(event)
        return events[1], b"".join(event.data for event in events if isinstance(event, h11.Data))


class Lab:
    """The client runs in another thread, and the test is the server."""

    def __init__(self, listener, threads):
        self.pool = ConnectionPool(None)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.threads = threads
        self.peers = []
        self._listener = listener

    def send(self, body=None, path="/"):
        return self.threads.submit(self.pool.send, Request("PUT", self.url + path, {}, body))

    def accept(self):
        self.peers.append(peer := Peer(self._listener.accept()[0]))
        return peer

    def exchange(self, answer, peer=None):
        """Sends a request, which must come over the connection of `peer`, or else over a new one."""
        sent = self.send()
        (peer := peer or self.accept()).read()
        peer.socket.sendall(answer)
        return peer, sent


@pytest.fixture
def lab():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        listener.settimeout(WAIT_TIMEOUT_S)
        yield (lab := Lab(listener, threads))
        lab.pool.close()
        for peer in lab.peers:
            peer.socket.close()


def body_of(sent):
    reply = sent.result(WAIT_TIMEOUT_S)
    try:
        return b"".join(iter(lambda: finish(reply.read()), b""))
    finally:
        finish(reply.close())


@pytest.mark.parametrize(
    "answer",
    [
        HELLO,
        CHUNKED + b"2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n",
        b"HTTP/1.1 100 Continue\r\nLink: </>\r\n\r\n" + HELLO,
    ],
)
@pytest.mark.parametrize("read_bytes", [1, 7, 4096])
def test_a_whole_reply_leaves_its_connection_for_the_next(lab, monkeypatch, answer, read_bytes):
    monkeypatch.setattr(connections, "_READ_BYTES", read_bytes)
    peer = None
    for _ in range(3):
        peer, sent = lab.exchange(answer, peer)
        assert (body_of(sent), sent.result().status) == (b"hello", 200)
        assert "link" not in sent.result().headers


def test_a_connection_is_not_used_again_if_it_is_closed_old_or_half_read(lab, monkeypatch):
    def is_hung_up(peer):
        return peer.socket.recv(1) == b""

    peer, sent = lab.exchange(HELLO)
    assert body_of(sent) == b"hello"
    peer.socket.shutdown(socket.SHUT_WR)
    [[idle]] = lab.pool._idle.values()
    assert idle._socket.recv(1) == b""  # The hang-up has arrived.

    peer, sent = lab.exchange(HELLO.replace(OK, OK + b"Connection: close\r\n"))
    assert body_of(sent) == b"hello"
    assert is_hung_up(peer)

    peer, sent = lab.exchange(HELLO[:-1])
    finish(sent.result().close())
    assert is_hung_up(peer)

    monkeypatch.setattr(connections, "MAX_IDLE_S", -1)
    peer, sent = lab.exchange(HELLO)
    assert body_of(sent) == b"hello"
    assert is_hung_up(peer)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (b"", "hung up"),
        (OK, "hung up"),
        (HELLO[:-1], "hung up"),
        (CHUNKED + b"5\r\nhello\r\n", "hung up"),
        (b"SSH-2.0-OpenSSH\r\n", "not HTTP"),
        (OK + b"X: " + b"x" * 65_536, "more than 65536 bytes"),
    ],
    ids=["nothing", "head", "length", "chunks", "other protocol", "endless head"],
)
def test_a_reply_that_is_not_whole_is_an_error(lab, answer, words):
    peer, sent = lab.exchange(answer)
    with suppress(OSError):  # The client may have hung up first.
        peer.socket.shutdown(socket.SHUT_WR)
    with pytest.raises(ConnectionFailed, match=words) as failed:
        body_of(sent)
    assert not isinstance(failed.value, NeverSent)


def test_a_body_without_a_length_ends_with_its_connection(lab):
    peer, sent = lab.exchange(b"HTTP/1.0 200 OK\r\n\r\nhello")
    peer.socket.close()
    assert body_of(sent) == b"hello"


def test_a_silent_server_is_given_up_on(lab, monkeypatch):
    monkeypatch.setattr(connections, "SILENCE_TIMEOUT_S", 0.01)
    with pytest.raises(ConnectionFailed, match="timed out"):
        body_of(lab.send())


def test_any_body_arrives_as_it_was_given(lab):
    generator, peer = random.Random(1), None
    parts = [generator.randbytes(size) for size in (0, 1, 65_536, 65_537, 0, MIB)]
    for body in (None, *parts, [], parts, [bytearray(b"a"), memoryview(b"abcd").cast("I")]):
        sent = lab.send(body, "/a b/é?path=%2F")
        request, received = (peer := peer or lab.accept()).read()
        peer.socket.sendall(HELLO)
        assert body_of(sent) == b"hello"
        assert request.target == b"/a%20b/%C3%A9?path=%2F"
        assert received == (body if isinstance(body, bytes) else b"".join(body or ()))


def test_a_refusal_is_read_although_the_upload_was_cut(lab):
    has_closed = threading.Event()

    def endless():
        has_closed.wait(WAIT_TIMEOUT_S)
        while True:
            yield bytes(MIB)

    sent = lab.send(endless())
    (peer := lab.accept()).read(until=h11.Request)
    peer.socket.sendall(HELLO.replace(b"200", b"413"))
    peer.socket.close()
    has_closed.set()
    assert (body_of(sent), sent.result().status) == (b"hello", 413)


def test_a_body_that_cannot_be_read_raises_its_own_error_and_is_never_completed(lab):
    def failing():
        yield b"some"
        raise PermissionError

    sent = lab.send(failing())
    with pytest.raises(h11.RemoteProtocolError, match="without sending complete message body"):
        lab.accept().read()
    assert isinstance(sent.exception(WAIT_TIMEOUT_S), PermissionError)


def test_a_read_that_was_interrupted_is_not_resumed(lab, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    peer, sent = lab.exchange(HELLO)
    reply = sent.result(WAIT_TIMEOUT_S)
    with monkeypatch.context() as patch:
        patch.setattr(HTTPResponse, "read1", interrupt)
        with pytest.raises(KeyboardInterrupt):
            finish(reply.read())
    with pytest.raises(ConnectionFailed, match="closed"):
        finish(reply.read())
    assert peer.socket.recv(1) == b""


def test_the_reply_after_an_unknown_interim_one_is_never_taken_for_the_next_requests(lab):
    peer, sent = lab.exchange(b"HTTP/1.1 103 Hints\r\n\r\n")
    assert (body_of(sent), sent.result().status) == (b"", 103)
    assert peer.socket.recv(1) == b""


@pytest.mark.parametrize("step", ["send", "close"])
def test_a_forked_child_leaves_its_parents_connections_alone(lab, monkeypatch, step):
    parents, sent = lab.exchange(HELLO)
    assert body_of(sent) == b"hello"
    [[idle]] = lab.pool._idle.values()
    with idle._socket.dup() as parents_copy:
        monkeypatch.setattr(connections, "os", SimpleNamespace(getpid=lambda: -1))
        if step == "send":
            assert body_of(lab.exchange(HELLO)[1]) == b"hello"
        else:
            lab.pool.close()
        parents_copy.sendall(b"x")
        assert parents.socket.recv(1) == b"x"


def test_tls_connections_are_verified_and_kept(lab, tmp_path):
    pem = tmp_path / "server.pem"
    options = "-x509 -nodes -newkey ed25519 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", "req", *options.split(), "-keyout", pem, "-out", pem], check=True)
    (server := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
    lab.url = lab.url.replace("http", "https")

    lab.pool = ConnectionPool(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    sent = lab.send()
    with pytest.raises(OSError):  # noqa: PT011
        server.wrap_socket(lab.accept().socket, server_side=True)
    with pytest.raises(NeverSent, match="CERTIFICATE_VERIFY_FAILED"):
        body_of(sent)

    lab.pool = ConnectionPool(ssl.create_default_context(cafile=pem))
    sent, peer = lab.send(b"secret"), lab.accept()
    peer.socket = server.wrap_socket(peer.socket, server_side=True)
    assert peer.read()[1] == b"secret"
    peer.socket.sendall(HELLO)
    assert body_of(sent) == b"hello"
    (_, sent) = lab.exchange(CHUNKED, peer)
    sent.result(WAIT_TIMEOUT_S)
    reading = lab.threads.submit(body_of, sent)
    lab.pool.close()
    assert isinstance(reading.exception(WAIT_TIMEOUT_S), ConnectionFailed)


@pytest.mark.parametrize("answer", [CHUNKED, HELLO[:-1], OK + b"\r\nno length"])
def test_closing_the_pool_ends_a_read_in_another_thread(lab, answer):
    _, sent = lab.exchange(answer)
    sent.result(WAIT_TIMEOUT_S)
    reading = lab.threads.submit(body_of, sent)
    lab.pool.close()
    assert isinstance(reading.exception(WAIT_TIMEOUT_S), ConnectionFailed)


def test_a_reply_that_is_dropped_hangs_up(lab):
    peer, sent = lab.exchange(CHUNKED)
    sent.result(WAIT_TIMEOUT_S)
    del sent
    assert peer.socket.recv(1) == b""


def test_a_line_break_in_a_header_is_refused(lab):
    with pytest.raises(NeverSent, match="header"):
        lab.pool.send(Request("GET", lab.url, {"Last-Event-ID": "1\r\nX: y"}, None))


@pytest.mark.parametrize("is_local", [False, True])
def test_a_proxy_is_used_unless_the_server_is_on_this_machine(lab, monkeypatch, is_local):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HTTP_PROXY", lab.url.replace("//", "//me:word@"))
    with Client(lab.url if is_local else "http://space.test", "key") as client:
        listed = lab.threads.submit(client.list)
        request, _ = (peer := lab.accept()).read()
        peer.socket.sendall(OK + b'Content-Length: 33\r\n\r\n{"data": [], "next_cursor": null}')
        assert listed.result(WAIT_TIMEOUT_S) == []
    login = dict(request.headers).get(b"proxy-authorization")
    assert request.target.startswith(b"/v1/" if is_local else b"http://space.test/v1/")
    assert login == (None if is_local else b"Basic " + base64.b64encode(b"me:word"))
