import datetime
import ssl
from contextlib import suppress

import pytest

from space.certificates import new_authority
from space.gateway.certificates import LIFETIME, Certificates


def shake_hands(server_context, root):
    client_context = ssl.create_default_context(cadata=root.decode())
    client_context.verify_flags |= ssl.VERIFY_X509_STRICT
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context.wrap_bio(down, up, server_hostname="a.test")
    server = server_context.wrap_bio(up, down, server_side=True)
    for end in (client, server):
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    client.do_handshake()
    server.do_handshake()
    return down.read()


def test_no_session_ticket_follows_the_handshake():
    key, root = new_authority("Test")
    assert shake_hands(Certificates(key + root).context("a.test", "http/1.1"), root) == b""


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
