"""Kept connections, to an agent that answers each request as the test says."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from space.guest import protocol
from space.guest.fs.entries import describe
from space.guest.protocol import OK, CallError, FrameKind, encode_empty, encode_message
from space.model.errors import GuestError, NotFound
from space.rpc.agent import pool
from space.rpc.agent.calls import Interrupted
from space.rpc.agent.client import AgentClient
from space.rpc.agent.files import FilesClient

LAST, PLAIN = encode_message(OK, is_last=True), encode_message(OK)
REFUSAL, HANG_UP = encode_empty(FrameKind.REFUSAL), None
ENTRY = describe(Path("/"), with_details=False)


class ScriptedAgent:
    """Answers each request, and each end of an upload, with the next of `replies`."""

    def __init__(self, replies):
        self.replies = list(replies)
        self.requests, self.data, self.writers, self.serving = [], [], [], []

    async def connect(self):
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=theirs)
        self.writers.append(writer)
        self.serving.append(asyncio.ensure_future(self.serve(reader, writer)))
        return ours

    async def serve(self, reader, writer):
        with suppress(EOFError, ConnectionError):
            while True:
                kind, size = await protocol.read_header(reader, protocol.MAX_REQUEST_BYTES, 2**20)
                payload = await reader.readexactly(size)
                if kind is FrameKind.MESSAGE:
                    self.requests.append((self.writers.index(writer), json.loads(payload)))
                elif kind is not FrameKind.DATA or payload:
                    self.data.append(payload)
                    continue
                if (reply := self.replies.pop(0)) is HANG_UP:
                    break
                writer.write(reply)
        writer.close()

    @property
    def connections(self):
        """The number of the connection that each request came on."""
        return [number for number, _ in self.requests]

    async def wait_closed(self):
        async with asyncio.timeout(60):
            await asyncio.gather(*self.serving)


@asynccontextmanager
async def scripted(*replies, shared=None):
    agent = ScriptedAgent(replies)
    client = AgentClient(agent.connect, pool=shared or pool.ConnectionPool())
    yield agent, client
    client.abort(Interrupted("the test is over"))
    await agent.wait_closed()


@pytest.fixture(autouse=True)
def no_expiry(monkeypatch):
    monkeypatch.setattr(pool, "KEPT_S", 3600)


def kill(client):
    return client.kill("process")


def remove(client):
    return FilesClient(client).remove("path", recursive=False)


@pytest.mark.parametrize("call", [kill, remove])
@pytest.mark.parametrize(
    ("replies", "connections"),
    [
        pytest.param([LAST, LAST], [0, 0], id="kept"),
        pytest.param([PLAIN, PLAIN], [0, 1], id="an old agent"),
        pytest.param([LAST, REFUSAL, LAST], [0, 0, 1], id="refused"),
        pytest.param([LAST + PLAIN, LAST], [0, 1], id="an unasked frame"),
        pytest.param([LAST + b"\1", LAST], [0, 1], id="an unasked byte"),
    ],
)
def test_the_connections_of_two_calls(call, replies, connections):
    async def check():
        async with scripted(*replies) as (agent, client):
            await call(client)
            await call(client)
        assert agent.connections == connections

    asyncio.run(check())


@pytest.mark.parametrize("call", [kill, remove])
@pytest.mark.parametrize(
    ("replies", "error", "words", "connections"),
    [
        ([HANG_UP], GuestError, "hung up", [0, 0, 1]),
        ([REFUSAL, REFUSAL], GuestError, "broke the protocol", [0, 0, 1, 2]),
        ([encode_message(CallError("not_found", "gone").reply, is_last=True)], NotFound, "gone", [0, 0, 0]),
    ],
)
def test_a_call_that_may_have_run_is_not_repeated(call, replies, error, words, connections):
    async def check():
        async with scripted(LAST, *replies, LAST) as (agent, client):
            await call(client)
            with pytest.raises(error, match=words):
                await call(client)
            await call(client)
        assert agent.connections == connections

    asyncio.run(check())


@pytest.mark.parametrize(
    "happening",
    [
        pytest.param(lambda agent, client: agent.writers[0].write(b"\1"), id="unasked data"),
        pytest.param(lambda agent, client: agent.writers[0].write_eof(), id="a hang-up"),
        pytest.param(lambda agent, client: client.abort(Interrupted("paused")), id="a pause"),
        pytest.param(lambda agent, client: client.set_keeps_connections(False), id="a lost worker"),
    ],
)
def test_an_idle_connection_is_closed_by(happening):
    async def check():
        async with scripted(LAST, LAST) as (agent, client):
            await kill(client)
            happening(agent, client)
            await agent.wait_closed()
            await kill(client)
        assert agent.connections == [0, 1]

    asyncio.run(check())


def test_an_idle_connection_expires(monkeypatch):
    monkeypatch.setattr(pool, "KEPT_S", 0)

    async def check():
        async with scripted(LAST) as (agent, client):
            await kill(client)
            await agent.wait_closed()

    asyncio.run(check())


def test_later_calls_do_not_put_off_the_expiry(monkeypatch):
    """Or a client that polls a sleeping sandbox would never end its throttle."""

    async def check():
        loop = asyncio.get_running_loop()
        now = loop.time
        async with scripted(LAST, LAST, LAST) as (agent, client):
            for skipped_s in (0, 2000, 4000):
                monkeypatch.setattr(loop, "time", lambda skipped_s=skipped_s: now() + skipped_s)
                for _ in range(3):  # For a timer that is due.
                    await asyncio.sleep(0)
                await kill(client)
        assert agent.connections == [0, 0, 1]

    asyncio.run(check())


@pytest.mark.parametrize("spoiler", [None, "input", "a lost worker", "an unread exit"])
def test_a_command_frees_its_connection_only_if_nothing_can_be_left_on_it(spoiler):
    ended = {"exit_code": 0, "status": "exited", "signal": None, "out_of_memory": False, "ended_at": 1.0}
    events = encode_message({"type": "started", "pid": 7})
    events += encode_message({"type": "exit", **ended}, is_last=True)

    async def check():
        async with scripted(events, LAST) as (agent, client):
            async with client.attach("process", None) as attachment:
                if spoiler == "input":
                    await attachment.feed(b"late")
                if spoiler == "a lost worker":
                    client.set_keeps_connections(False)
                    client.set_keeps_connections(True)
                if spoiler != "an unread exit":
                    await attachment.wait_exit()
            await kill(client)
        assert agent.connections == [0, 1 if spoiler else 0]

    asyncio.run(check())


def test_idle_connections_are_bounded_for_each_agent_and_in_all(monkeypatch):
    monkeypatch.setattr(pool, "MAX_IDLE_PER_AGENT", 2)
    monkeypatch.setattr(pool, "MAX_IDLE", 3)

    async def check():
        shared, replies = pool.ConnectionPool(), [LAST] * 6
        async with scripted(*replies, shared=shared) as first, scripted(*replies, shared=shared) as second:
            for _, client in (first, second, first, second):
                await asyncio.gather(*(kill(client) for _ in range(3)))
        assert [len(agent.writers) for agent, _ in (first, second)] == [4, 5]

    asyncio.run(check())


@pytest.mark.parametrize(
    ("size", "replies", "is_inline", "is_uploaded"),
    [
        (0, [], True, False),
        (protocol.MAX_INLINE_BYTES, [], True, False),
        pytest.param(9, [PLAIN], True, True, id="an old agent"),
        (protocol.MAX_INLINE_BYTES + 1, [PLAIN], False, True),
    ],
)
def test_a_small_write_is_one_request_and_one_reply(size, replies, is_inline, is_uploaded):
    async def check():
        async with scripted(*replies, encode_message(ENTRY)) as (agent, client):
            await FilesClient(client).write("path", data := b"\xff" * size)
        [(_, request)] = agent.requests
        assert protocol.decode_inline(request["content"]) == (data if is_inline else None)
        assert agent.data == [data] * is_uploaded

    asyncio.run(check())
