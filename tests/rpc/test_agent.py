"""Root in a guest can replace the agent, so the host's client must survive whatever it says."""

import asyncio
import json
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from space.guest import protocol
from space.guest.protocol import HEADER, FrameKind, encode_message, encode_output
from space.model.errors import FailedPrecondition, GuestError, SpaceError
from space.rpc.agent.client import AgentClient
from space.rpc.agent.replies import OutputEvent, ProcessExit

STARTED = encode_message({"type": "started", "pid": 7})
EXIT = {
    "type": "exit",
    "exit_code": 0,
    "status": "exited",
    "signal": None,
    "out_of_memory": False,
    "ended_at": 1.0,
}

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
)
types = st.sampled_from(["ok", "error", "started", "gap", "exit", "process"])
messages = st.builds(
    lambda kind, changes: encode_message(EXIT | {"type": kind} | changes),
    types,
    st.dictionaries(
        st.sampled_from([*EXIT, "pid", "code", "message", "field", "event_id"]), values, max_size=3
    ),
)
frames = st.builds(
    lambda kind, data: HEADER.pack(kind, len(data)) + data, st.integers(0, 4), st.binary(max_size=40)
)


def events_from(reply, piece_bytes=65_536):
    """The events of an attach to an agent that sends `reply`, in pieces, and then hangs up."""

    async def attach():
        ours, theirs = socket.socketpair()
        theirs.setblocking(False)

        async def connect():
            return ours

        async def speak():
            for start in range(0, len(reply), piece_bytes):
                await asyncio.get_running_loop().sock_sendall(theirs, reply[start : start + piece_bytes])
                await asyncio.sleep(0)
            theirs.shutdown(socket.SHUT_WR)

        speaking = asyncio.ensure_future(speak())
        try:
            async with AgentClient(connect).attach("p", None) as attachment:
                events = [await attachment.next()]
                while not isinstance(events[-1], ProcessExit):
                    events.append(await attachment.next())
                return events
        finally:
            speaking.cancel()
            await asyncio.gather(speaking, return_exceptions=True)
            theirs.close()

    return asyncio.run(attach())


@given(st.lists(st.binary(min_size=1, max_size=300), max_size=5), st.integers(1, 50))
def test_honest_output_arrives_however_it_is_cut(chunks, piece_bytes):
    output = b"".join(encode_output(FrameKind.STDOUT, number, data) for number, data in enumerate(chunks))
    *events, _ = events_from(STARTED + output + encode_message(EXIT), piece_bytes)
    assert events == [OutputEvent("stdout", number, data) for number, data in enumerate(chunks)]


@given(st.booleans(), st.lists(st.binary(max_size=40) | frames | messages, max_size=4))
def test_anything_else_is_an_exit_or_a_printable_error(starts, parts):
    try:
        outcome = events_from(STARTED * starts + b"".join(parts))[-1]
    except SpaceError as error:
        outcome = error
    assert (
        0 <= outcome.exit_code <= 255 if isinstance(outcome, ProcessExit) else outcome.message.isprintable()
    )


@given(st.data())
def test_a_stream_cut_anywhere_is_never_taken_for_whole(data):
    whole = STARTED + encode_output(FrameKind.STDERR, 1, b"words") + encode_message(EXIT)
    with pytest.raises(GuestError, match="hung up"):
        events_from(whole[: data.draw(st.integers(0, len(whole) - 1))])


@given(st.sampled_from(FrameKind), st.integers(protocol.MAX_REPLY_BYTES + 1, 2**32 - 1))
def test_an_oversized_frame_is_refused_by_its_header(kind, size):
    with pytest.raises(GuestError, match="exceeds the limit"):
        events_from(STARTED + HEADER.pack(kind, size))


def test_deep_nesting_is_refused():
    payload = json.dumps(EXIT)[:-1].encode() + b', "x": ' + b"[" * 50_000 + b"]" * 50_000 + b"}"
    with pytest.raises(GuestError, match="wrong shape"):
        events_from(STARTED + HEADER.pack(FrameKind.MESSAGE, len(payload)) + payload)


def test_a_guest_cannot_speak_for_the_server():
    lie = {"type": "error", "code": "unauthorized", "message": "\x1b[2Jsend your key here", "field": None}
    with pytest.raises(GuestError, match=r"^\\x1b"):
        events_from(encode_message(lie))


def test_a_call_that_an_old_agent_lacks_says_what_to_do():
    with pytest.raises(FailedPrecondition, match=r"earlier release.*`space start`") as raised:
        events_from(encode_message(protocol.CallError("unsupported", "too old").reply))
    assert (raised.value.details, raised.value.retryable) == ({"reason": "agent_too_old"}, False)
