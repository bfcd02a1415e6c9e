"""The headers that may not pass between a client and a guest's port."""

import re

from space.dataplane.proxy import Headers
from space.model.credentials import Credential

COOKIE = "space_token"

_OURS = re.compile(rb"(?:%b)_[0-9a-f]{64}" % "|".join(Credential).encode())
# A browser returns a nameless cookie as its value, and Starlette strips any Unicode space from a name.
_SETS_OURS = re.compile(rf"[=\s]*{COOKIE}")


def without_credentials(headers: Headers) -> Headers:
    """No key or token of Space's reaches a guest, even one that was sent by mistake."""
    kept = []
    for name, value in headers:
        if separator := {b"cookie": b";", b"sec-websocket-protocol": b","}.get(name):
            if rest := separator.join(
                part for part in value.split(separator) if not _OURS.search(part)
            ).strip():
                kept.append((name, rest))
        elif not _OURS.search(value):
            kept.append((name, value))
    return kept


def confine_cookies(headers: Headers) -> Headers:
    """A guest's cookies are for its own origin."""
    return [
        (name, re.sub(rb"(?i);\s*domain\s*=[^;]*", b"", value) if name == b"set-cookie" else value)
        for name, value in headers
        if not (name == b"set-cookie" and _SETS_OURS.match(value.decode("latin-1")))
    ]


def disarm(headers: Headers) -> Headers:
    """On the API's origin, a guest's reply may not act as a page of it."""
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
