"""Calls to a guest that its host has frozen for want of memory."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

from space.guest.protocol import FrameKind, encode_message, encode_output
from space.model.errors import GuestError
from space.rpc.agent.calls import REPLY_TIMEOUT_S
from space.rpc.agent.client import AgentClient
from space.rpc.agent.files import FilesClient
from space.rpc.agent.replies import KeepAlive, OutputEvent

STARTED = encode_message({"type": "started", "pid": 7})
OUTPUT = encode_output(FrameKind.STDOUT, 1, b"output")


class Loop(asyncio.SelectorEventLoop):
    """Its clock moves only when a test says so."""

    now_s = 0

    def time(self):
        return self.now_s


def run(check):
    with asyncio.Runner(loop_factory=Loop) as runner:
        runner.run(check())


async def advance(seconds=0):
    asyncio.get_running_loop().now_s += seconds
    for _ in range(50):
        await asyncio.sleep(0)


@asynccontextmanager
async def guest():
    ours, theirs = socket.socketpair()

    async def connect():
        return ours

    with theirs:
        yield AgentClient(connect), theirs


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.kill("p"),
        lambda client: client.processes("", 1),
        lambda client: FilesClient(client).stat("/"),
    ],
)
def test_a_call_times_out_only_once_its_guest_is_no_longer_frozen(call):
    async def check():
        async with guest() as (client, _):
            calling = asyncio.ensure_future(call(client))
            await advance()
            for _ in range(3):
                await advance(REPLY_TIMEOUT_S - 1)
                client.note_frozen()
            assert not calling.done()
            await advance(REPLY_TIMEOUT_S + 1)
            with pytest.raises(GuestError):
                calling.result()

    run(check)


@pytest.mark.parametrize(
    ("sent_bytes", "reports_end", "heartbeats"), [(0, False, 1), (0, True, 0), (3, False, 0), (7, False, 0)]
)
def test_an_attachment_gets_a_heartbeat_unless_that_could_be_misread(sent_bytes, reports_end, heartbeats):
    async def check():
        async with guest() as (client, agent):
            agent.sendall(STARTED + OUTPUT[:sent_bytes])
            async with client.attach("p", None, reports_end=reports_end) as attachment:

                async def read():
                    return [await attachment.next() for _ in range(heartbeats + 1)]

                reading = asyncio.ensure_future(read())
                await advance()
                client.note_frozen()
                agent.sendall(OUTPUT[sent_bytes:])
                await advance()
                await advance(1)
                expected = [KeepAlive(type="heartbeat")] * heartbeats + [OutputEvent("stdout", 1, b"output")]
                assert reading.result() == expected

    run(check)
