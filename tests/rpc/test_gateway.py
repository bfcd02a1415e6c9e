import asyncio
import socket
from contextlib import closing

import pytest

from space.rpc.channel import Channel
from space.rpc.gateway import ListSandboxes, LocalGatewayClient

FIRST_REPLY = b'\0\0\0\x09["first"]'


@pytest.mark.parametrize("arrived_bytes", [0, 2, 4, 7])
def test_a_cancelled_call_costs_the_next_caller_nothing(arrived_bytes):
    async def check():
        ours, theirs = socket.socketpair()
        with closing(Channel(ours)) as channel, closing(Channel(theirs)) as gateway:
            client = LocalGatewayClient(channel, None)
            theirs.send(FIRST_REPLY[:arrived_bytes])
            first, second = (asyncio.ensure_future(client.call(ListSandboxes())) for _ in range(2))
            await gateway.receive()
            first.cancel()
            await asyncio.wait([first])
            assert (first.cancelled(), client.is_closed) == (True, False)
            theirs.send(FIRST_REPLY[arrived_bytes:])
            await gateway.receive()
            await gateway.send(["second"])
            assert await second == ["second"]

    asyncio.run(check())
