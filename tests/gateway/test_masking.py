import asyncio
import gzip
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from space.gateway import masking

SECRET = b"abab-secret"
MASK = masking.Mask([SECRET])


bodies = st.lists(st.sampled_from([SECRET, b"ab", b"abab-", b"x", b"secret"]), max_size=8).map(b"".join)


def in_pieces(body, size):
    return [body[start : start + size] for start in range(0, len(body), size)]


@given(bodies, st.integers(1, 15), st.booleans())
def test_masking_is_the_same_however_a_body_is_cut(body, size, inflate):
    pieces = iter(in_pieces(gzip.compress(body[:5]) + gzip.compress(body[5:]) if inflate else body, size))

    async def read():
        return next(pieces, b"")

    async def collect():
        return b"".join([piece async for piece in masking.masked(read, MASK, inflate=inflate)])

    assert asyncio.run(collect()) == body.replace(SECRET, b"*" * len(SECRET))


@given(
    st.lists(bodies | st.just(b"y" * 200), max_size=4),
    st.integers(1, 15),
    st.sampled_from(["line", "grpc", "websocket"]),
)
def test_a_whole_message_is_let_out_at_once_and_no_part_of_a_secret_before(messages, size, kind):
    stream = masking.StreamMasker(
        MASK, {"grpc": masking.grpc_message, "websocket": masking.websocket_frame}.get(kind)
    )
    for message in messages:
        length = len(message)
        framed = {
            "line": message + b"\n",
            "grpc": length.to_bytes(5) + message,
            "websocket": b"\x81"
            + (bytes([length]) if length < 126 else b"\x7e" + length.to_bytes(2))
            + message,
        }[kind]
        assert b"".join(map(stream.feed, in_pieces(framed, size))) == MASK.apply(framed)


@given(st.integers(1, 30))
def test_a_string_that_contains_or_overlaps_another_is_masked_whole(size):
    stream = masking.StreamMasker(masking.Mask([b"secret", b"my-secret=", b"ret=and-more"]))
    body = b"<my-secret=> <my-secret=and-more> <secret>\n"
    assert b"".join(map(stream.feed, in_pieces(body, size))) == b"<%s> <%s> <%s>\n" % (
        b"*" * 10,
        b"*" * 18,
        b"*" * 6,
    )


@given(st.sampled_from([b"passpass", b"abababab", b"aaaaaaaa"]), st.integers(2, 4), st.integers(1, 20))
def test_echoes_in_a_row_of_a_secret_that_repeats_itself_are_masked_whole(secret, count, size):
    stream = masking.StreamMasker(masking.Mask([secret]))
    masked = b"".join(map(stream.feed, in_pieces(secret * count + b"\n", size)))
    assert masked == b"*" * len(secret) * count + b"\n"


def test_what_is_held_back_says_nothing_of_the_secret():
    assert len(masking.StreamMasker(MASK).feed(b"x" * 20 + SECRET[:4])) == len(
        masking.StreamMasker(MASK).feed(b"x" * 24)
    )


@given(bodies, st.integers(1, 15), st.sets(st.integers(0, 30)))
def test_pauses_change_no_other_text_and_show_less_than_a_quarter_of_a_secret(body, size, pauses):
    stream, passed = masking.StreamMasker(MASK), b""
    for number, piece in enumerate(in_pieces(body, size)):
        passed += stream.feed(piece) + (stream.release() if number in pauses else b"")
    start, *after_secrets = map(re.escape, body.split(SECRET))
    shown = b"|".join(SECRET[:count] + rb"\*" * (len(SECRET) - count) for count in range(len(SECRET) // 4))
    assert re.fullmatch((b"(%b)" % shown).join([start, *after_secrets]), passed + stream.finish())


def shown_at_a_pause(mask, text):
    stream = masking.StreamMasker(mask)
    return stream.feed(text) + stream.release()


def test_a_pause_lets_out_what_only_begins_like_a_secret_and_what_follows_a_whole_one():
    mask = masking.Mask([SECRET, b"another, longer secret"])
    assert shown_at_a_pause(mask, b"say a") == b"say a"
    assert shown_at_a_pause(mask, b"say abab-secre") == b"say "
    assert shown_at_a_pause(mask, b"say another, longer secret!") == b"say " + b"*" * 22 + b"!"


@given(st.integers(16, 71))
def test_a_pause_confirms_no_guess_beyond_a_secrets_start(known):
    mask = masking.Mask([secret := bytes(range(48, 120))])
    assert shown_at_a_pause(mask, b"<" + secret[:known]) == b"<"
    assert shown_at_a_pause(mask, b"<" + secret[:16].ljust(known, b"x")) == b"<"


@pytest.mark.parametrize("drips", [False, True])
def test_held_text_waits_only_so_long_for_an_origin_that_pauses_or_drips(monkeypatch, drips):
    monkeypatch.setattr(masking, "MAX_HOLD_S", 0.02)
    pieces = iter([b"say ab", *[b"."] * 500 * drips])

    async def read():
        await asyncio.sleep(0.002)
        return next(pieces, None) or await asyncio.Event().wait()

    async def first():
        async with asyncio.timeout(60):
            return await anext(masking.masked(read, masking.Mask([SECRET * 100])))

    assert re.fullmatch(rb"say ab\.{0,20}", asyncio.run(first()))


def test_a_connection_that_times_out_is_no_pause():
    async def read():
        raise TimeoutError

    async def first():
        await anext(masking.masked(read, MASK))

    with pytest.raises(TimeoutError):
        asyncio.run(first())
