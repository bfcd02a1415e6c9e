"""How the SDK follows a command whose stream a scripted server cuts."""

import json

import pytest

from space import Client, Sandbox
from space.client.blocking_transport import BlockingTransport
from space.dataplane.events import encode_binary, encode_events
from space.dataplane.frames import Frame
from space.model.frames import HEADER, MEDIA_TYPE
from space.rpc.agent.replies import OutputEvent
from tests.harness.scripted import answer_with, reply


def event(kind, **fields):
    return Frame(kind, json.dumps({"type": kind, **fields}).encode())


FIRST = event("command", command={"process_id": "proc_1"})
OUTPUT = [OutputEvent("stdout", 2**40 + 1, b"one\n\0"), OutputEvent("stderr", 2**40 + 2, b"\xfftwo")]
EXIT = event("process_exited", exit_code=3, status="exited", reason=None)


@pytest.fixture
def sandbox_without_server(monkeypatch):
    async def no_pause(*_):
        pass

    monkeypatch.setattr(BlockingTransport, "sleep", no_pause)
    with Client("http://127.0.0.1", "key") as client:
        yield Sandbox("sb_1", client)


@pytest.mark.parametrize(
    ("encode", "media_type"), [(encode_binary, MEDIA_TYPE), (encode_events, "text/event-stream")]
)
def test_wherever_a_stream_is_cut_its_output_arrives_once(
    sandbox_without_server, monkeypatch, encode, media_type
):
    def answer(request):
        if request.url.endswith(":attach"):
            return reply({"attach": {"events_url": "/events", "token": "dpt_1"}})
        assert MEDIA_TYPE in request.headers["Accept"]
        if request.method == "POST":
            return reply(encode([FIRST]) + whole[:cut], content_type=media_type)
        after = int(request.headers.get("Last-Event-ID", 0))
        rest = [each for each in OUTPUT if each.event_id > after]
        return reply(encode([*rest, EXIT]), content_type=media_type)

    answer_with(monkeypatch, answer)
    whole = encode(OUTPUT) + encode([]) + encode([EXIT])
    for cut in range(len(whole) + 1):  # noqa: B007
        result = sandbox_without_server.run("true")
        assert (result.stdout_bytes, result.stderr_bytes) == (b"one\n\0", b"\xfftwo")
        assert (result.exit_code, result.truncated) == (3, False)


def test_a_kind_of_frame_from_a_later_server_is_skipped(sandbox_without_server, monkeypatch):
    parts = encode_binary([FIRST]), HEADER.pack(200, 0, 3) + b"new", encode_binary([OUTPUT[0], EXIT])
    answer_with(monkeypatch, lambda _: reply(*parts, content_type=MEDIA_TYPE))
    assert sandbox_without_server.run("true").stdout_bytes == b"one\n\0"
