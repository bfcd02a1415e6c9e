"""Filters the headers that pass between a client and a guest's port."""

import re

from space.dataplane.proxy import Headers
from space.model.credentials import Credential

COOKIE = "space_token"

_CREDENTIAL = re.compile(rb"(?:%b)_[0-9a-f]{64}" % "|".join(Credential).encode())
# A browser returns a nameless cookie as its value, and Starlette strips any Unicode space from a name.
_SETS_TOKEN_COOKIE = re.compile(rf"[=\s]*{COOKIE}")


def without_credentials(headers: Headers) -> Headers:
    """Removes Space's keys and tokens, so that none reaches a guest even if it was sent by mistake."""
    kept = []
    for name, value in headers:
        if separator := {b"cookie": b";", b"sec-websocket-protocol": b","}.get(name):
            if rest := separator.join(
                part for part in value.split(separator) if not _CREDENTIAL.search(part)
            ).strip():
                kept.append((name, rest))
        elif not _CREDENTIAL.search(value):
            kept.append((name, value))
    return kept


def confine_cookies(headers: Headers) -> Headers:
    """Limits a guest's cookies to its own origin."""
    return [
        (name, re.sub(rb"(?i);\s*domain\s*=[^;]*", b"", value) if name == b"set-cookie" else value)
        for name, value in headers
        if not (name == b"set-cookie" and _SETS_TOKEN_COOKIE.match(value.decode("latin-1")))
    ]


def sandbox_response(headers: Headers) -> Headers:
    """Keeps a guest's reply on the API's origin from acting as a page of that origin."""
    dropped = (
        b"set-cookie",
        b"clear-site-data",
        b"strict-transport-security",
        b"alt-svc",
        b"service-worker-allowed",
        # Or a cache in front of the server could keep it as one of the console's scripts.
        b"cache-control",
        b"expires",
        b"cdn-cache-control",
        b"surrogate-control",
    )
    kept = [
        (name, value)
        for name, value in headers
        if name not in dropped and not name.startswith((b"access-control-", b"x-accel-"))
    ]
    added = {
        b"content-security-policy": b"sandbox",
        b"x-content-type-options": b"nosniff",
        b"cache-control": b"no-store",
    }
    return [*kept, *added.items()]
