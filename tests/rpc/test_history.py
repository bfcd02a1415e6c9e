"""The history's calls, to an agent that is old or breaks the protocol."""

import asyncio
import socket

import pytest

from space.guest.protocol import (
    MAX_TAIL_PIECES,
    OK,
    TAIL_BYTES,
    CallError,
    FrameKind,
    encode_message,
    encode_output,
)
from space.model.errors import FailedPrecondition, GuestError
from space.model.ids import IdKind
from space.rpc.agent.client import AgentClient
from space.rpc.agent.history import HistoryClient, HistoryQuery

FIRST, SECOND, THIRD = sorted(IdKind.SESSION.new() for _ in range(3))


def entry(process_id=FIRST, **changes):
    fields = {
        "type": "command",
        "process_id": process_id,
        "pid": 7,
        "command": ["true"],
        "cwd": "/",
        "user": "root",
    }
    fields |= {"exit": None, "started_at": 1.0, "output_bytes": 10**6}
    flags = dict.fromkeys(("has_terminal", "is_inherited", "is_output_complete"), False)
    return encode_message(fields | flags | changes)


def piece(offset, data=b"x"):
    return encode_output(FrameKind.STDOUT, offset, data)


def listed(*frames):
    ours, theirs = socket.socketpair()

    async def connect():
        return ours

    with theirs:
        theirs.sendall(b"".join(frames) + encode_message(OK))
        client, reports = HistoryClient(AgentClient(connect)), {}
        assert asyncio.run(client.collect(HistoryQuery(2), reports, 10**6, with_tails=True))
    return list(reports.values())


def test_each_command_gets_the_output_that_came_before_it():
    second, first = listed(piece(3), piece(9), entry(SECOND), entry(FIRST))
    assert (second.output, first.output) == ([("stdout", 3, b"x"), ("stdout", 9, b"x")], [])


BROKEN = {
    "too many commands": [entry(THIRD), entry(SECOND), entry(FIRST)],
    "a command twice": [entry(), entry()],
    "an id of another form": [entry("../x")],
    "a long command": [entry(command=["x" * 5000])],
    "a time out of range": [entry(started_at=1e300)],
    "too much output": [piece(0, bytes(TAIL_BYTES + 1)), entry()],
    "too many pieces": [*map(piece, range(MAX_TAIL_PIECES + 1)), entry()],
    "pieces out of order": [piece(5), piece(5), entry()],
    "output past its end": [piece(5), entry(output_bytes=5)],
    "an empty piece": [piece(0, b""), entry()],
    "output of no command": [piece(0)],
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_reply_out_of_bounds_is_refused(fault):
    with pytest.raises(GuestError, match="broke the protocol"):
        listed(*BROKEN[fault])


def test_an_old_agents_refusal_names_the_cure():
    with pytest.raises(FailedPrecondition, match="earlier release"):
        listed(encode_message(CallError("unsupported", "too old").reply))
