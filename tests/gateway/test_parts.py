import asyncio
import datetime
import gzip
import ssl
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from space.certificates import new_authority
from space.gateway import hello, masking
from space.gateway.audit import MAX_PENDING_PER_SANDBOX, Audit
from space.gateway.certificates import LIFETIME, Certificates
from space.gateway.pacing import Bucket
from space.model.egress.decision import Ground
from space.rpc.gateway import Event

SECRET = b"abab-secret"
MASK = masking.Mask([SECRET])


def client_hello(name="Allowed.Test", protocols=("h2", "http/1.1")):
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    context.set_alpn_protocols(protocols)
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


HELLO = client_hello()


def test_a_hello_gives_its_name_and_protocols():
    assert hello.parse(HELLO + b"early data") == hello.Hello("allowed.test", offers_http2=True)
    assert hello.parse(client_hello(None, ["http/1.1"])) == hello.Hello(None, offers_http2=False)


@given(st.integers(20, 600), st.data())
def test_a_hello_may_come_in_any_records_and_any_pieces(size, data):
    parts = [HELLO[start : start + size] for start in range(5, len(HELLO), size)]
    records = b"".join(HELLO[:3] + len(part).to_bytes(2) + part for part in parts)
    cut = data.draw(st.integers(0, len(records) - 1))
    assert cut < hello.parse(records[:cut]) <= len(records)
    assert hello.parse(records).name == "allowed.test"


@given(
    st.lists(st.tuples(st.integers(0, len(HELLO) - 1), st.integers(0, 255)), max_size=4),
    st.binary(max_size=30),
)
def test_a_damaged_hello_is_refused_or_read_but_breaks_nothing(changes, tail):
    damaged = bytearray(HELLO + tail)
    for at, value in changes:
        damaged[at] = value
    try:
        found = hello.parse(bytes(damaged))
    except ValueError:
        return
    assert (
        len(damaged) < found <= hello.MAX_BYTES
        if isinstance(found, int)
        else (found.name or "").encode() in damaged.lower()
    )


def test_a_hello_with_two_names_is_refused():
    with pytest.raises(ValueError, match="repeated"):
        hello.parse(HELLO.replace(b"\x00\x10\x00\x0e", b"\x00\x00\x00\x0e"))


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
    stream = masking.Stream(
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


def test_what_is_held_back_says_nothing_of_the_secret():
    assert len(masking.Stream(MASK).feed(b"x" * 20 + SECRET[:4])) == len(masking.Stream(MASK).feed(b"x" * 24))


def shake_hands(server_context, root):
    client_context = ssl.create_default_context(cadata=root.decode())
    client_context.verify_flags |= ssl.VERIFY_X509_STRICT
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context.wrap_bio(down, up, server_hostname="a.test")
    for end in (client, server_context.wrap_bio(up, down, server_side=True)):
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    client.do_handshake()


def test_a_certificate_verifies_at_once_and_after_the_cached_ones_lifetime():
    key, root = new_authority("Test")
    now = datetime.datetime.now(datetime.UTC)
    times = iter([now - 2 * LIFETIME, now - 2 * LIFETIME, now])
    certificates = Certificates(key + root, lambda: next(times))
    old = certificates.context("a.test", "h2")
    assert certificates.context("a.test", "h2") is old
    with pytest.raises(ssl.SSLCertVerificationError, match="expired"):
        shake_hands(old, root)
    shake_hands(certificates.context("a.test", "h2"), root)


def test_a_bucket_refills_at_its_rate_up_to_its_burst():
    times = iter([0, 0, 0, 0, 1, 100, 100, 100])
    bucket = Bucket(0.5, 2, lambda: next(times))
    assert [bucket.take() for _ in range(7)] == [0, 0, 2, 1, 0, 0, 2]


def test_a_sandbox_that_outruns_the_audit_log_waits_and_no_other_does():
    def event(number):
        return Event("dns", False, Ground.DEFAULT, "", None, f"n{number}.test", None, None)

    async def flood():
        audit = Audit()
        for number in (0, *range(MAX_PENDING_PER_SANDBOX)):
            await audit.record("loud", event(number))
        waiting = asyncio.ensure_future(audit.record("loud", event(-1)))
        await audit.record("quiet", event(0))
        await asyncio.sleep(0)
        assert not waiting.done()
        first = audit.batch()
        assert (len(first.tallies), first.tallies[0].count) == (MAX_PENDING_PER_SANDBOX + 1, 2)
        audit.acknowledge(first.number)
        await waiting
        audit.batch()
        audit.acknowledge(first.number)  # From a second api, which read the same one.
        assert [tally.event for tally in audit.batch().tallies] == [event(-1)]

    asyncio.run(flood())
