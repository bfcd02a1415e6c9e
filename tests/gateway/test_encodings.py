import base64
import html
import json
from unittest import mock
from urllib.parse import parse_qsl, quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from space.gateway.masking import Mask
from space.gateway.requests import RequestFilter
from space.gateway.sandbox import Denied
from space.model.egress.credentials import Binding, CredentialRule, QueryBinding, with_query

BINDING = Binding(header_name="authorization", credential_reference_id="token")
secrets = st.text(st.characters(min_codepoint=0x20, max_codepoint=0x7E), min_size=16, max_size=60)


def mask_of(secret):
    return Mask(spelling.encode() for spelling in BINDING.spellings(secret))


def screen(name, value):
    guard = RequestFilter(mock.Mock(), mock.Mock(), mock.Mock(), is_verified=True)
    return guard.mask_headers([(name, value)], Mask([b"a-secret-value"]))


@pytest.mark.parametrize("name", [b"grpc-encoding", b"Grpc-Encoding", b"GRPC-ENCODING"])
def test_compressed_grpc_is_refused_however_its_header_is_written(name):
    assert screen(name, b"identity") == ([(name, b"identity")], False)
    for value in (b"gzip", b"GZIP"):
        with pytest.raises(Denied) as refused:
            screen(name, value)
        assert "cannot be masked" in refused.value.decision.reason


@pytest.mark.parametrize("charset", [b"utf-16", b' "UTF-32LE"', b"utf-7", b"IBM037", b"utf-8;charset=cp500"])
def test_a_charset_that_would_hide_a_secret_is_refused(charset):
    for plain in (b"image/png", b"text/html; charset=UTF-8", b'text/plain;charset="ISO-8859-1"'):
        assert screen(b"Content-Type", plain) == ([(b"Content-Type", plain)], False)
    with pytest.raises(Denied):
        screen(b"Content-Type", b"application/json; Charset=" + charset)


@given(secrets, st.binary(max_size=5), st.binary(max_size=5), st.sampled_from([b"+/", b"-_"]))
def test_base64_is_masked_whatever_text_surrounds_the_secret(secret, before, after, alphabet):
    echoed = base64.b64encode(before + secret.encode() + after, alphabet)
    # All but the characters at its two ends, which it shares with that text.
    assert mask_of(secret).apply(echoed).count(b"*") >= len(secret) * 8 // 6 - 1


@given(secrets, st.sampled_from([str.lower, str.upper, html.escape, quote, quote_plus, json.dumps]))
def test_an_escaped_or_case_folded_echo_is_masked(secret, write):
    assert set(mask_of(secret).apply(write(secret).encode()).strip(b'"')) == set(b"*")


def test_a_guess_at_the_start_of_a_secret_is_not_confirmed():
    secret = "sk-0123456789abcdefghij"  # pragma: allowlist secret
    for guess in (secret[:-1].encode(), base64.b64encode(secret[:-2].encode())):
        assert mask_of(secret).apply(guess) == guess


@pytest.mark.parametrize("method", ["TRACE", "trace", "TRACK"])
def test_no_rule_sends_a_secret_with_a_method_that_echoes_the_request(method):
    rule = {"destination": {"exact_host": "a.test"}, "credential_header_bindings": [BINDING]}
    assert [CredentialRule(**rule).applies_to(each, "/") for each in ("GET", method)] == [True, False]
    with pytest.raises(ValidationError, match="supported_http_methods"):
        CredentialRule(**rule, supported_http_methods=[method])


@given(secrets, st.sampled_from([str, quote, quote_plus, html.escape, json.dumps]))
def test_an_echo_of_a_url_is_masked_even_if_it_is_escaped_again(secret, write):
    sent = with_query("/", {"key": secret}).removeprefix("/?key=")
    spellings = QueryBinding(parameter_name="key", credential_reference_id="token").spellings(secret)
    assert set(Mask(map(str.encode, spellings)).apply(write(sent).encode()).strip(b'"')) == set(b"*")


@given(
    secrets, st.sampled_from(["api_key", "API_KEY", "api%5Fkey", "api.key", "api_key[]", "api_key%5B0%5D"])
)
def test_a_secret_is_one_whole_parameter_and_replaces_the_guests(secret, name):
    path, _, query = with_query(f"/a?x=1&{name}=mine&api_keys=2&{name}", {"api_key": secret}).partition("?")
    assert (path, parse_qsl(query)) == ("/a", [("api_key", secret), ("x", "1"), ("api_keys", "2")])
