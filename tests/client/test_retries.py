"""The SDK against a scripted server."""

import pytest

from space import Client, InvalidRequest, NotFound, Sandbox, ServiceUnavailable
from space.client import http
from space.client.transport import ConnectionFailed, NeverSent
from space.model.errors import QUEUED, NotReady, RateLimited
from tests.harness.scripted import answer_with, reply

DELETES = {
    "volume": lambda client: client.volumes.delete("data"),
    "template": lambda client: client.templates.delete("mine"),
    "secret": lambda client: client.delete_secret("token"),
    "snapshot": lambda client: client.delete_snapshot("snap_1"),
    "node": lambda client: client.nodes.remove("second"),
    "code context": lambda client: Sandbox("sb_1", client).code_contexts.delete("first"),
}
GONE = NotFound("there is none")


@pytest.fixture
def answering(monkeypatch):
    """Makes a client whose requests meet these failures in turn."""
    monkeypatch.setattr(http, "_RETRY_AFTER_S", (0, 0, 0))

    def make(*failures):
        left = list(failures)

        def answer(request):
            if isinstance(failure := left.pop(0), ConnectionFailed):
                raise failure
            return reply(failure.to_json(), status=failure.status)

        answer_with(monkeypatch, answer)
        return Client("http://127.0.0.1", "key")

    return make


@pytest.mark.parametrize("delete", DELETES.values(), ids=DELETES)
@pytest.mark.parametrize("lost", [ConnectionFailed("reset"), ServiceUnavailable("the database went away")])
def test_a_delete_whose_reply_was_lost_succeeds(answering, delete, lost):
    delete(answering(lost, NeverSent("refused"), GONE))


@pytest.mark.parametrize("delete", DELETES.values(), ids=DELETES)
@pytest.mark.parametrize("before", [[], [NeverSent("refused")], [RateLimited("slow down", retry_after="0")]])
def test_what_no_attempt_can_have_deleted_is_not_found(answering, delete, before):
    with pytest.raises(NotFound):
        delete(answering(*before, GONE))


def test_a_tag_that_is_gone_is_told_from_one_that_is_malformed(answering):
    lost = ConnectionFailed("reset")
    answering(lost, InvalidRequest("there is no template a:b; there are base:latest")).templates.delete("a:b")
    with pytest.raises(InvalidRequest):
        answering(lost, InvalidRequest("template must be NAME")).templates.delete("a:")


def test_a_delete_that_is_never_answered_fails(answering):
    with pytest.raises(ServiceUnavailable):
        answering(*[ConnectionFailed("reset")] * 4).volumes.delete("data")


def test_a_repeated_read_still_reports_what_is_missing(answering):
    with pytest.raises(NotFound):
        answering(ConnectionFailed("reset"), GONE).volumes.get("data")


@pytest.mark.parametrize(
    "call",
    [
        lambda sandbox: sandbox.files.read("/file"),
        lambda sandbox: sandbox.files.write("/file", "line", append=True),
        lambda sandbox: sandbox.run_code("1"),
    ],
    ids=["read", "append", "cell"],
)
def test_even_a_call_that_is_never_retried_waits_while_its_sandbox_waits_for_room(answering, call):
    with pytest.raises(NotFound):
        call(Sandbox("sb_1", answering(*[NotReady("full", reason=QUEUED)] * 9, GONE)))


def test_a_stream_that_may_have_been_read_is_not_sent_again(answering):
    with pytest.raises(ServiceUnavailable, match="full"):
        Sandbox("sb_1", answering(NotReady("full", reason=QUEUED), GONE)).files.write(
            "/file", iter([b"part"])
        )
