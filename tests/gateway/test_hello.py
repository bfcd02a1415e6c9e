import ssl
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from space.gateway import client_hello as hello


def client_hello(name="Allowed.Test", protocols=("h2", "http/1.1")):
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    context.set_alpn_protocols(protocols)
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


HELLO = client_hello()


def test_a_hello_gives_its_name_and_protocols():
    assert hello.parse(HELLO + b"early data") == hello.ClientHello("allowed.test", offers_http2=True)
    assert hello.parse(client_hello(None, ["http/1.1"])) == hello.ClientHello(None, offers_http2=False)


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
