"""Rules that bind a secret to the requests that may carry it."""

import base64
import html
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Annotated, Literal, Self
from urllib.parse import quote, quote_plus, unquote, unquote_plus

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from space.model import limits
from space.model.egress.destinations import Destination, Port, StrictModel, host_name

SECRET_NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$"
HEADER_NAME_PATTERN = r"^[A-Za-z0-9!#$%&'*+.^_`|~-]{1,128}$"
QUERY_PARAMETER_PATTERN = r"^[A-Za-z0-9$_.~-]{1,128}$"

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


def _spellings(secret: str, *sent_as: str) -> set[str]:
    """Returns the forms in which a server is likely to echo the secret.

    Never a part of it: a guest could then guess the rest a character at a time, by what is masked.
    """
    if len(secret) < limits.MIN_SECRET_CHARS:  # A header's plain value, which turns up by chance.
        return set()
    forms = {secret, *_in_base64(secret.encode()), *sent_as}
    if len(secret) >= _MIN_CHARS_IN_ANY_CASE:  # A format can put it where a server folds the case.
        forms |= {secret.lower(), secret.upper()}
    return {escaped for form in forms for escaped in _escapes(form)}


def with_query(target: str, values: Mapping[str, str]) -> str:
    """Puts the parameters first in a request's target, in place of any that a server could take for them."""

    def plain(name: str) -> str:  # PHP reads `a.b[]` as `a_b`, and ASP.NET ignores the case.
        return re.sub("[ .]", "_", unquote_plus(name).partition("[")[0].strip().lower())

    path, _, query = target.partition("?")
    ours = set(map(plain, values))
    kept = [pair for pair in query.split("&") if pair and plain(pair.partition("=")[0]) not in ours]
    return f"{path}?{'&'.join([*(f'{name}={_in_query(value)}' for name, value in values.items()), *kept])}"


def _in_query(value: str) -> str:
    return quote(value, safe="")


class QueryBinding(StrictModel):
    parameter_name: str = Field(pattern=QUERY_PARAMETER_PATTERN)
    credential_reference_id: str = Field(pattern=SECRET_NAME_PATTERN, description="The secret's name.")

    @property
    def place(self) -> str:
        return f"the query parameter {self.parameter_name}"

    @property
    def option(self) -> str:
        return f"--query {self.parameter_name}"

    def spellings(self, secret: str) -> set[str]:
        """A server may echo the whole URL, and escape it once more."""
        return _spellings(secret) | _spellings(_in_query(secret))


class Binding(StrictModel):
    header_name: str = Field(pattern=HEADER_NAME_PATTERN)
    credential_reference_id: str = Field(pattern=SECRET_NAME_PATTERN, description="The secret's name.")
    format: str = Field(
        "{}", pattern=r"^[ -~]{1,256}$", description="The header's value; `{}` is the secret."
    )
    basic_user: str | None = Field(
        None, pattern=r"^[ -9;-~]{0,256}$", description="Sends the secret as this user's Basic password."
    )

    @property
    def place(self) -> str:
        return f"the header {self.header_name}"

    @property
    def option(self) -> str:
        """The option of `space secret set` that lets a secret go there."""
        return f"--header {self.header_name}"

    def render(self, secret: str) -> str:
        if self.basic_user is not None:
            return f"Basic {self._basic(secret)}"
        return self.format.replace("{}", secret).strip()

    def spellings(self, secret: str) -> set[str]:
        return _spellings(secret) if self.basic_user is None else _spellings(secret, self._basic(secret))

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
    credential_header_bindings: list[Binding] = Field([], max_length=limits.MAX_BINDINGS)
    credential_query_bindings: list[QueryBinding] = Field(
        [], max_length=limits.MAX_BINDINGS, exclude_if=lambda bindings: not bindings
    )
    supported_http_methods: list[Method] | None = Field(
        None, min_length=1, max_length=16, description="By default, all."
    )

    @property
    def bindings(self) -> list[Binding | QueryBinding]:
        return [*self.credential_header_bindings, *self.credential_query_bindings]

    def is_for(self, host: str, port: int) -> bool:
        return (self.destination.exact_host, self.destination.port) == (host, port)

    def applies_to(self, method: str, target: str) -> bool:
        is_listed = (
            method in self.supported_http_methods
            if self.supported_http_methods
            else method.upper() not in _ECHOING_METHODS
        )
        return is_listed and self.destination.has_path(target)

    @model_validator(mode="after")
    def _check_has_binding(self) -> Self:
        if not self.bindings:
            raise ValueError("give credential_header_bindings or credential_query_bindings")
        return self
