"""What passes between a client and a guest."""

import base64
import re
from contextlib import suppress

from starlette.requests import cookie_parser

from space.client.frames import Frames
from space.client.sse import Events
from space.client.transport import finish
from space.dataplane import events, frames, header_filters, transfers
from space.guest.protocol import FrameKind, ProtocolError
from space.model.credentials import Credential
from space.model.errors import SpaceError
from space.rpc.agent.replies import OutputEvent, parse_reply
from tests.fuzz.targets.table import as_text, in_pieces, target
from tests.harness.scripted import reply

_TOKEN = b"spk_" + b"0" * 64


@target(b'\0{"type": "started", "pid": 7}', b"\1" + bytes(8) + b"output")
def agent_reply(data):
    with suppress(ProtocolError):
        return parse_reply(list(FrameKind)[int.from_bytes(data[:1]) % len(FrameKind)], data[1:])


@target(b'\x03out"\n\n\0put')
def event_stream(data):
    """However a stream is cut, and whatever a guest says in it, the SDK reads what was sent."""
    said, size = [each for each in data.split(b"\0") if each], int.from_bytes(data[:1]) + 1
    batches = [
        [OutputEvent("stdout", number, each), frames.failure(SpaceError(as_text(each)))]
        for number, each in enumerate(said, 1)
    ]
    for encode, reader, data_of in (
        (events.encode_events, Events, lambda output: base64.b64decode(output["data_base64"])),
        (events.encode_binary, Frames, lambda output: output["data"]),
    ):
        sent = b"".join(encode(batch) + encode([]) for batch in batches)
        stream = reader(reply(*in_pieces(sent, size)))
        for number, each in enumerate(said, 1):
            output, error = finish(stream.next()), finish(stream.next())
            assert (output["id"], data_of(output)) == (str(number), each)
            assert (error["type"], error["message"]) == ("error", as_text(each))
        assert finish(stream.next()) is None
    return said


@target(b"bytes=2-5", b"Bytes= 7-", b"bytes=-3 ")
def byte_range(data):
    """A range that is understood picks the bytes that RFC 9110 says, and fits the agent's integers."""
    text = data.decode("latin-1")
    if span := transfers._span(text):
        (offset, length), content = span, range(100)
        unit, _, wanted = text.partition("=")
        first, last = wanted.strip().split("-")
        assert unit.lower() == "bytes"
        if first:
            expected = content[int(first) : int(last) + 1 if last else None]
        else:
            expected = content[max(len(content) - int(last), 0) :]
        assert content[offset:][:length] == expected
        assert abs(offset) < 2**63
        assert 0 <= (length or 0) < 2**63
    return span


def _field(data):
    """A header's value as an HTTP parser would hand it over."""
    return re.sub(rb"[\0\r\n]", b"", data).strip(b" \t")


@target(b"a=b; space_token=$; c=d", b"chat, $,v2")
def request_screen(data):
    """No token reaches a guest, and what holds none is left as it is."""
    value = _field(data).replace(b"$", _TOKEN)
    sent = [(name, value) for name in (b"cookie", b"sec-websocket-protocol", b"authorization")]
    kept = header_filters.without_credentials(sent)

    def has_token(value):
        text = value.decode("latin-1")
        marks = [at for at, character in enumerate(text) if character == "_"]
        return any(
            kind.matches(text[max(at - len(kind), 0) : at + 65]) for at in marks for kind in Credential
        )

    assert not any(has_token(each) for _, each in kept)
    assert (
        has_token(value)
        or not value.strip()
        or [(n, v.strip()) for n, v in kept] == [(n, v.strip()) for n, v in sent]
    )
    return kept


@target(b"a=b; Domain = a.test; Path=/;domain=b", b"= a_space_token=b; Secure", b"aspace_token=b")
def cookie_screen(data):
    """A browser that follows RFC 6265bis keeps a guest's cookie to its host, and never returns it as ours."""
    kept = header_filters.confine_cookies([(b"set-cookie", _field(data))])
    for _, header in kept:
        pair, *attributes = header.decode("latin-1").split(";")
        for name, _, value in (each.partition("=") for each in attributes):
            assert name.strip(" \t").lower() != "domain" or not value
        name, value = (each.strip(" \t") for each in (pair.split("=", 1) if "=" in pair else ("", pair)))
        assert header_filters.COOKIE not in cookie_parser(f"{name}={value}" if name else value)
    return kept
