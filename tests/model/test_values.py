import pickle
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from space.model.credentials import Credential
from space.model.digests import digest_of
from space.model.durations import parse_duration
from space.model.errors import CapacityUnavailable, InvalidRequest, SpaceError
from space.model.ids import IdKind
from space.model.template import Reference
from space.model.text import printable


@pytest.mark.parametrize(
    ("text", "seconds"), [("30s", 30), ("1.5m", 90), ("2h", 7200), ("366d", 366 * 86_400)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "30", "5ms", "0s", "-1s", "1e3s", "367d", "30s\n", "٣s", "1" * 30 + "s"]
)
def test_what_is_not_a_duration(text):
    with pytest.raises(ValueError, match="must be"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("base", ("base", "latest", None)),
        ("a.b-c:v1.2", ("a.b-c", "v1.2", None)),
        ("base@sha256:0123456789ab", ("base", None, "sha256:0123456789ab")),
    ],
)
def test_template_references(text, parts):
    assert Reference.parse(text) == Reference(*parts)


@pytest.mark.parametrize(
    "text", ["", ".", "..", "a/b", "a:", "a:-b", "a@sha256:0123", "a:b:c", "a\n", "a" * 256]
)
def test_what_is_not_a_template_reference(text):
    with pytest.raises(InvalidRequest, match="NAME:TAG"):
        Reference.parse(text)


def test_ids_are_uuid7_and_sort_by_creation():
    ids = [IdKind.SANDBOX.new() for _ in range(1000)]
    assert {UUID(made.removeprefix("sbx_")).version for made in ids} == {7}
    assert len(set(ids)) == 1000
    times = [made[:22] for made in ids]
    assert times == sorted(times)


def test_an_id_may_be_in_capitals_but_not_of_another_kind():
    made = IdKind.SANDBOX.new()
    assert IdKind.SANDBOX.parse("sbx_" + made[4:].upper(), "id") == made
    with pytest.raises(InvalidRequest, match="op_"):
        IdKind.OPERATION.parse(made, "id")


def test_keys_and_tokens_cannot_be_taken_for_each_other():
    for kind in Credential:
        assert [other for other in Credential if other.matches(kind.new())] == [kind]


def test_stored_digests_keep_their_spelling():
    # printf '{"a":[1,"\\u00e9"],"b":null}' | sha256sum
    assert (
        digest_of({"b": None, "a": [1, "é"]})
        == "sha256:e6ad993c7a569e941cdd65aa57c817cb74d20d9877b15dfc8cc0ac151c74785d"
    )


def test_an_error_crosses_processes_whole():
    error = CapacityUnavailable("full", resource="memory")
    for copy in (SpaceError.from_json(error.to_json()), pickle.loads(pickle.dumps(error))):
        assert (type(copy), copy.message, copy.details) == (
            CapacityUnavailable,
            "full",
            {"resource": "memory"},
        )


@given(st.text(st.characters(), max_size=600))
def test_any_text_can_be_made_safe_for_a_terminal(text):
    assert printable(text).isprintable()
