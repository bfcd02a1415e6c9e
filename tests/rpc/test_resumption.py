"""The two ends of a file call, with connections that break wherever the test says."""

import asyncio
import random
import socket
from contextlib import ExitStack, asynccontextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from space.guest.fs.host_connection import HostConnection
from space.guest.protocol import HEADER, OK, CallError, FrameKind, encode_message
from space.model.errors import GuestError
from space.rpc.agent.calls import CallConnection, Interrupted
from space.rpc.agent.replies import Ok
from space.rpc.agent.resumption import ResumableCall

DATA = random.Random(0).randbytes(5_000_000)


async def is_running():
    return True


async def parts_of(data, size):
    for start in range(0, len(data), size):
        yield data[start : start + size]


def echo(host):
    received = b"".join(map(bytes, host.parts()))
    host.reply(OK)
    host.send(received)
    host.reply(OK)
    host.wait_end()


async def relay(host, guest, call, left):
    """Until `left` bytes have crossed. Those that are on their way then are lost."""
    loop = asyncio.get_running_loop()

    async def copy(source, sink):
        nonlocal left
        with suppress(OSError):
            while left > 0 and (part := (await loop.sock_recv(source, 70_000))[: max(left, 0)]):
                left -= len(part)
                await loop.sock_sendall(sink, part)

    with host, guest:
        copies = [asyncio.ensure_future(copy(*ends)) for ends in ((host, guest), (guest, host))]
        await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
        call.abort(Interrupted("saved"))
        for each in copies:
            each.cancel()
        await asyncio.gather(*copies, return_exceptions=True)


@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 60) | st.integers(1, 4_000_000), max_size=8),
    st.sampled_from([3000, 300_000, len(DATA)]),
)
def test_data_crosses_once_each_way_wherever_it_is_cut(cuts, part_bytes):
    async def exchange():
        tasks, left = [], iter(cuts)
        control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)

        @asynccontextmanager
        async def send_request(request):
            (ours, host), (guest, child) = socket.socketpair(), socket.socketpair()
            if tasks:
                socket.send_fds(control, [b"%d" % request["taken"]], [child.fileno()])
                child.close()
            else:
                connection = HostConnection(stack.enter_context(child), theirs)
                tasks.append(asyncio.ensure_future(asyncio.to_thread(echo, connection)))
            control.send(b"save")
            call = await CallConnection.over(ours)
            for end in (host, guest):
                end.setblocking(False)
            tasks.append(asyncio.ensure_future(relay(host, guest, call, next(left, 2**40))))
            try:
                yield call
            finally:
                call.abort()

        with theirs, ExitStack() as stack:
            with control:
                async with ResumableCall({}, send_request, is_running) as call:
                    await call.expect(Ok)
                    await call.upload(parts_of(DATA, part_bytes), Ok)
                    echoed = b"".join([part async for part in call.download()])
            await asyncio.gather(*tasks)
        return echoed

    assert asyncio.run(exchange()) == DATA


def upload_to(*connections):
    """Each connection gets these frames. The first is cut by a save, if there is a second."""

    async def upload():
        left = list(connections)

        @asynccontextmanager
        async def send_request(request):
            ours, theirs = socket.socketpair()
            with theirs:
                theirs.sendall(left.pop(0))
                call = await CallConnection.over(ours)
                if left:
                    asyncio.get_running_loop().call_later(0.05, call.abort, Interrupted("saved"))
                try:
                    yield call
                finally:
                    call.abort()

        async with ResumableCall({}, send_request, is_running) as call:
            await call.expect(Ok)
            await call.upload(parts_of(b"data", 1), Ok)

    asyncio.run(upload())


def ack(count):
    return HEADER.pack(FrameKind.ACK, 8) + count.to_bytes(8)


def test_a_save_fails_the_call_of_an_agent_that_cannot_resume_it():
    with pytest.raises(Interrupted):
        upload_to(encode_message(OK), encode_message(CallError("unsupported", "too old").reply))


@pytest.mark.parametrize("lie", [ack(99), ack(0) * 2, HEADER.pack(FrameKind.ACK, 0)])
def test_a_false_acknowledgement_ends_the_call(lie):
    with pytest.raises(GuestError, match="broke the protocol: an acknowledgement"):
        upload_to(lie)
