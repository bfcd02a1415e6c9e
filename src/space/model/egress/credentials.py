"""Rules that bind a secret to the requests that may carry it."""

import base64
import html
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Annotated, Literal
from urllib.parse import quote, quote_plus, unquote

from pydantic import BeforeValidator, Field, ValidationError, field_validator

from space.model import limits
from space.model.egress.destinations import Destination, Port, StrictModel, host_name

SECRET_NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$"
HEADER_NAME_PATTERN = r"^[A-Za-z0-9!#$%&'*+.^_`|~-]{1,128}$"

# Servers neither store nor show these, as they may any other: S3 keeps x-amz-meta-* with an object.
CREDENTIAL_HEADERS = frozenset(
    {
        "api-key",
        "apikey",
        "authorization",
        "ocp-apim-subscription-key",
        "private-token",
        "x-access-token",
        "x-api-key",
        "x-api-token",
        "x-auth-token",
        "x-goog-api-key",
        "x-vault-token",
    }
)

_RESERVED_HEADERS = re.compile(
    r"connection|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade|host|content-length|x-space-.*"
)

_ECHOING_METHODS = ("TRACE", "TRACK")
# A shorter value may be a word, which in another case would turn up by chance.
_MIN_CHARS_IN_ANY_CASE = 16

Method = Annotated[
    Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"],
    BeforeValidator(lambda text: text.upper() if isinstance(text, str) else text),
]


def secret_host(text: str) -> str:
    """Validates and normalizes a host that a secret is bound to."""
    try:
        entry = Destination.model_validate(text)
    except ValidationError as invalid:
        raise ValueError(invalid.errors()[0]["msg"].removeprefix("Value error, ")) from None
    if entry.network:
        raise ValueError("give a name, since a secret goes only to a host that proves its name by TLS")
    return str(entry)


@lru_cache(maxsize=4096)
def is_bound_to(hosts: tuple[str, ...], host: str, port: int) -> bool:
    entries = map(Destination.model_validate, hosts)
    return any(entry.has_name(host) and entry.allows_port(port) for entry in entries)


def secret_header(name: str) -> str:
    if _RESERVED_HEADERS.fullmatch(name.lower()):
        raise ValueError("this header belongs to the connection, and cannot carry a secret")
    return name.lower()


def may_go_in(own_headers: Collection[str], header: str) -> bool:
    return header in CREDENTIAL_HEADERS or header in own_headers


def _is_plain_path(path: str) -> bool:
    """Whether a path is unambiguous. Servers disagree on the others, and some would leave the prefix."""
    return path.startswith("/") and not re.search(r"[%\\;]|//|/\.\.?([/?#]|$)|[^!-~]", path)


def _in_base64(value: bytes) -> Iterator[str]:
    """Yields the base64 characters that `value` alone decides, at each of its three possible offsets."""
    for offset in range(3):
        start, end = math.ceil(offset * 8 / 6), (offset + len(value)) * 8 // 6
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(bytes(offset) + value).decode()[start:end]


def _escapes(text: str) -> set[str]:
    """Returns the text as it is, and as the usual libraries write it in JSON, a URL and HTML."""
    if not re.search(r"[^\w.~-]", text):
        return {text}
    in_json, in_html = json.dumps(text)[1:-1], html.escape(text)
    in_urls = {quote(text), quote(text, ""), quote_plus(text)}
    return {
        text,
        in_json,
        in_json.replace("/", "\\/"),
        re.sub("[<>&]", lambda found: f"\\u{ord(found[0]):04x}", in_json),
        *in_urls,
        *(re.sub("%..", lambda found: found[0].lower(), each) for each in in_urls),
        in_html,
        in_html.replace("&#x27;", "&#39;"),
        in_html.replace("&#x27;", "&#39;").replace("&quot;", "&#34;"),
    }


class Binding(StrictModel):
    header_name: str = Field(pattern=HEADER_NAME_PATTERN)
    credential_reference_id: str = Field(pattern=SECRET_NAME_PATTERN, description="The secret's name.")
    format: str = Field(
        "{}", pattern=r"^[ -~]{1,256}$", description="The header's value; `{}` is the secret."
    )
    basic_user: str | None = Field(
        None, pattern=r"^[ -9;-~]{0,256}$", description="Sends the secret as this user's Basic password."
    )

    def render(self, secret: str) -> str:
        if self.basic_user is not None:
            return f"Basic {self._basic(secret)}"
        return self.format.replace("{}", secret).strip()

    def spellings(self, secret: str) -> set[str]:
        """Returns the forms in which a server is likely to echo the secret.

        Never a part of it: a guest could then guess the rest a character at a time, by what is masked.
        """
        if len(secret) < limits.MIN_SECRET_CHARS:  # A header's plain value, which turns up by chance.
            return set()
        forms = {secret, *_in_base64(secret.encode())}
        if self.basic_user is not None:
            forms.add(self._basic(secret))
        if len(secret) >= _MIN_CHARS_IN_ANY_CASE:  # A format can put it where a server folds the case.
            forms |= {secret.lower(), secret.upper()}
        return {escaped for form in forms for escaped in _escapes(form)}

    def _basic(self, secret: str) -> str:
        return base64.b64encode(f"{self.basic_user}:{secret}".encode()).decode()

    @field_validator("header_name")
    @classmethod
    def _header(cls, name: str) -> str:
        return secret_header(name)

    @field_validator("format")
    @classmethod
    def _format(cls, text: str) -> str:
        if text.count("{}") != 1:
            raise ValueError("must hold {} once, as in `Bearer {}`")
        return text


class Endpoint(StrictModel):
    exact_host: str
    port: Port = 443
    path_prefix: str | None = Field(None, max_length=1024, description="Matches whole segments.")

    def __str__(self) -> str:
        return self.exact_host if self.port == 443 else f"{self.exact_host}:{self.port}"

    def has_path(self, target: str) -> bool:
        prefix, path = (self.path_prefix or "").rstrip("/"), target.partition("?")[0]
        # Escapes may follow the prefix, as in a%20b or group%2Fproject, if they spell nothing ambiguous.
        decoded = unicodedata.normalize("NFKC", unquote(path))
        is_plain = _is_plain_path(
            re.sub(r"[^ -~]", "x", decoded).replace(" ", "") if decoded.isprintable() else ""
        )
        return not prefix or (is_plain and "\ufffd" not in decoded and f"{path}/".startswith(f"{prefix}/"))

    @field_validator("exact_host")
    @classmethod
    def _host(cls, text: str) -> str:
        if "*" in text:
            raise ValueError("a secret goes to one exact host, not to a wildcard")
        return host_name(text)

    @field_validator("path_prefix")
    @classmethod
    def _prefix(cls, path: str | None) -> str | None:
        if path is not None and (not _is_plain_path(path) or re.search("[?#*]", path)):
            raise ValueError("must start with /, and hold no query, wildcard, %, ;, // or dot segment")
        return path


class CredentialRule(StrictModel):
    rule_id: str | None = Field(None, pattern=r"^[ -~]{1,128}$")
    destination: Endpoint
    credential_header_bindings: list[Binding] = Field(min_length=1, max_length=limits.MAX_BINDINGS)
    supported_http_methods: list[Method] | None = Field(
        None, min_length=1, max_length=16, description="By default, all."
    )

    def is_for(self, host: str, port: int) -> bool:
        return (self.destination.exact_host, self.destination.port) == (host, port)

    def applies_to(self, method: str, target: str) -> bool:
        is_listed = (
            method in self.supported_http_methods
            if self.supported_http_methods
            else method.upper() not in _ECHOING_METHODS
        )
        return is_listed and self.destination.has_path(target)
