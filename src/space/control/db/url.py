"""Reads `database_url` as libpq does. A parameter that Space cannot honour is refused, never dropped."""

import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import parse_qsl, quote, unquote, urlencode

from space.model.errors import HostError

MAX_CONNECT_S = 30

_CONNECT_S = 10
_SYSTEM = "system"
_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_VERSIONS = ("TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3")
# Each with its variable, and its default in ~/.postgresql.
_TLS_FILES = {
    "sslrootcert": ("PGSSLROOTCERT", "root.crt"),
    "sslcrl": ("PGSSLCRL", "root.crl"),
    "sslcert": ("PGSSLCERT", "postgresql.crt"),
    "sslkey": ("PGSSLKEY", "postgresql.key"),
}
_TLS_VARIABLES = {
    "ssl_min_protocol_version": "PGSSLMINPROTOCOLVERSION",
    "ssl_max_protocol_version": "PGSSLMAXPROTOCOLVERSION",
}
_FOR_DRIVER = (
    "user",
    "password",
    "dbname",
    "passfile",
    "application_name",
    "options",
    "sslnegotiation",
)
_FREE_TEXT = (*_FOR_DRIVER, *_TLS_FILES, "host", "hostaddr", "port", "connect_timeout", "sslpassword")
_CHOICES = {
    "sslmode": _MODES,
    "ssl": ("true",),
    "channel_binding": ("disable", "prefer", "require"),
    "sslnegotiation": ("postgres", "direct"),
    "ssl_min_protocol_version": _VERSIONS,
    "ssl_max_protocol_version": _VERSIONS,
    "sslsni": ("1",),
    "gssencmode": ("disable", "prefer"),
    "target_session_attrs": ("any", "read-write", "primary"),
}
# These change neither where a connection leads nor how safe it is. Supabase adds the last two.
_IGNORED = (
    "client_encoding",
    "fallback_application_name",
    "keepalives",
    "keepalives_count",
    "keepalives_idle",
    "keepalives_interval",
    "load_balance_hosts",
    "sslcompression",
    "tcp_user_timeout",
    "pgbouncer",
    "supa",
)
_KNOWN = {*_FREE_TEXT, *_CHOICES, *_IGNORED}

# Not urlsplit, which cuts a password at `#` or `?` and refuses one with `[`.
_URL = re.compile(r"postgres(?:ql)?://(?:([^/]*)@)?([^/?]*)(?:/([^?@]*))?(?:\?(.*))?")
_HOST = re.compile(r"(?:\[([^]]+)\]|([^]:[]*))(?::([0-9]*))?")
_PAIR = r"(\w+)\s*=\s*(?:'((?:[^'\\]|\\.)*)'|((?:[^\s'\\]|\\.)+))(?:\s+|$)"
_SHAPE = "it must look like postgresql://USER:PASSWORD@HOST:PORT/NAME, with a / in the password as %2F"


@dataclass(frozen=True)
class DatabaseServer:
    host: str
    """A name, an address, or the directory of a Unix socket."""
    port: int

    @property
    def is_socket(self) -> bool:
        return self.host.startswith("/")


@dataclass(frozen=True)
class DatabaseUrl:
    parameters: dict[str, str] = field(repr=False)
    """By libpq's names."""
    servers: tuple[DatabaseServer, ...]
    sslmode: str
    """As strict as any parameter asks."""
    connect_timeout_s: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """A URL, or `host=HOST user=USER ...`. No error quotes a value, which may be part of a password."""
        given = {name: value for name, value in _pairs(text.strip()) if value and name not in _IGNORED}
        for name, value in given.items():
            if name in _CHOICES and value not in _CHOICES[name]:
                raise _refusal(f"{name} must be {' or '.join(_CHOICES[name])}")
            if name not in _KNOWN:
                raise _refusal(
                    f"Space does not support the parameter {name}",
                    "Remove it. A setting of the server's goes in options, as -c NAME=VALUE.",
                )
        for name, path in _files(given).items():
            if not path.is_absolute():
                raise _refusal(f"{name} must be an absolute path")
        return cls(given, _servers(given), _sslmode(given), _connect_timeout_s(given))

    @property
    def files(self) -> dict[str, Path]:
        """By the parameter that names each."""
        return _files(self.parameters)

    @property
    def asks_for_channel_binding(self) -> bool:
        return self.parameters.get("channel_binding") == "require"

    def with_files(self, files: dict[str, Path]) -> str:
        """The same URL, but for these."""
        return _url(self.parameters | {name: str(path) for name, path in files.items()})

    def for_driver(self) -> str:
        """Without the servers and TLS. asyncpg sends what it does not know to the server, as a setting."""
        return _url({name: value for name, value in self.parameters.items() if name in _FOR_DRIVER})

    def tls(self) -> ssl.SSLContext | str:
        """For asyncpg's `ssl`. It reads the files anew, so a renewed certificate needs no restart."""
        if _MODES.index(self.sslmode) < _MODES.index("require"):
            return self.sslmode
        given = _tls_defaults() | self.parameters
        roots = given.get("sslrootcert", _SYSTEM if self.sslmode == "verify-full" else None)
        if not roots and self.sslmode == "verify-ca":
            raise _refusal("sslmode=verify-ca needs sslrootcert", "Name your provider's file of authorities.")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # Anyone can get a certificate from the system's authorities, so then only the name proves anything.
        context.check_hostname = self.sslmode == "verify-full" or roots == _SYSTEM
        context.verify_mode = ssl.CERT_REQUIRED if roots else ssl.CERT_NONE
        context.set_alpn_protocols(["postgresql"])
        context.minimum_version = _version(given.get("ssl_min_protocol_version", "TLSv1.2"))
        if newest := given.get("ssl_max_protocol_version"):
            context.maximum_version = _version(newest)
        if roots == _SYSTEM:
            context.load_default_certs()
        elif roots:
            with reading("sslrootcert"):
                context.load_verify_locations(roots)
        if "sslcrl" in self.parameters and not roots:
            raise _refusal("sslcrl needs sslrootcert")
        if roots and (revoked := given.get("sslcrl")):
            with reading("sslcrl"):
                context.load_verify_locations(revoked)
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
        if own := given.get("sslcert"):
            with reading("sslcert or sslkey"):
                context.load_cert_chain(own, given.get("sslkey"), lambda: given.get("sslpassword", ""))
        return context


@contextmanager
def reading(parameter: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _refusal(f"cannot read the file that {parameter} names: {error.strerror}") from None


def _pairs(text: str) -> list[tuple[str, str]]:
    """Of two with one name, the later counts."""
    if re.fullmatch(f"(?:{_PAIR})+", text):
        words = re.findall(_PAIR, text)
        return [(name, re.sub(r"\\(.)", r"\1", quoted or bare)) for name, quoted, bare in words]
    if not (url := _URL.fullmatch(text)):
        raise _refusal(_SHAPE)
    login, authority, database, query = url.groups("")
    hosts = [found.groups("") for each in authority.split(",") if (found := _HOST.fullmatch(each))]
    try:
        more = parse_qsl(query.rstrip("&"), strict_parsing=True)
    except ValueError:
        raise _refusal(_SHAPE) from None
    may_be_password = not login and "@" in query and any(name not in _KNOWN for name, _ in more)
    if len(hosts) <= authority.count(",") or may_be_password:
        raise _refusal(_SHAPE)
    user, _, password = login.partition(":")
    parts = {
        "user": user,
        "password": password,
        "host": ",".join(address or name for address, name, _ in hosts),
        "port": ",".join(port for _, _, port in hosts),
        "dbname": database,
    }
    return [*((name, unquote(value)) for name, value in parts.items()), *more]


def _servers(given: dict[str, str]) -> tuple[DatabaseServer, ...]:
    if "host" in given and "hostaddr" in given:
        raise _refusal("give host or hostaddr, not both")
    hosts = (given.get("host") or given.get("hostaddr") or os.environ.get("PGHOST", "")).split(",")
    ports = [port or "5432" for port in given.get("port", os.environ.get("PGPORT", "")).split(",")]
    if not all(hosts):
        raise _refusal("it names no host")
    if not all(re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 2**16 for port in ports):
        raise _refusal("a port must be a number from 1 to 65535")
    if len(ports) not in (1, len(hosts)):
        raise _refusal("give one port, or one for each host")
    return tuple(DatabaseServer(host, int(ports[index % len(ports)])) for index, host in enumerate(hosts))


def _sslmode(given: dict[str, str]) -> str:
    needs = {name: "require" for name in ("ssl", *_TLS_FILES, *_TLS_VARIABLES) if name in given}
    if given.get("sslnegotiation") == "direct":
        needs["sslnegotiation"] = "require"
    # asyncpg has no channel binding. Checking the server's certificate keeps out the same impostor.
    if given.get("channel_binding") == "require":
        needs["channel_binding"] = "verify-full"
    if needs and given.get("sslmode") in _MODES[: _MODES.index("require")]:
        raise _refusal(
            f"sslmode={given['sslmode']} allows a connection without TLS, which ignores {', '.join(needs)}",
            "Use sslmode=verify-full.",
        )
    asked = given.get("sslmode") or os.environ.get("PGSSLMODE") or "prefer"
    if asked not in _MODES:
        raise _refusal(f"PGSSLMODE must be {' or '.join(_MODES)}")
    return max([asked, *needs.values()], key=_MODES.index)


def _connect_timeout_s(given: dict[str, str]) -> int:
    if not re.fullmatch("-?[0-9]{1,9}", text := given.get("connect_timeout", str(_CONNECT_S))):
        raise _refusal("connect_timeout must be a whole number of seconds")
    return int(text) if 0 < int(text) < MAX_CONNECT_S else MAX_CONNECT_S  # To libpq, 0 is for ever.


def _files(given: dict[str, str]) -> dict[str, Path]:
    named = {name: given[name] for name in (*_TLS_FILES, "passfile") if name in given}
    return {name: Path(path) for name, path in named.items() if (name, path) != ("sslrootcert", _SYSTEM)}


def _tls_defaults() -> dict[str, str]:
    found = {name: os.environ.get(variable) for name, variable in _TLS_VARIABLES.items()}
    for name, (variable, file) in _TLS_FILES.items():
        # Not pathlib, which raises for a user with no home or one that is closed to it.
        at_home = os.path.expanduser(f"~/.postgresql/{file}")  # noqa: PTH111
        found[name] = os.environ.get(variable) or (at_home if os.access(at_home, os.F_OK) else None)
    return {name: value for name, value in found.items() if value}


def _version(name: str) -> ssl.TLSVersion:
    if name not in _VERSIONS:
        raise _refusal(f"a version of TLS must be {' or '.join(_VERSIONS)}")
    return ssl.TLSVersion[name.replace(".", "_")]


def _url(parameters: dict[str, str]) -> str:
    return f"postgresql://?{urlencode(parameters, quote_via=quote)}"


def _refusal(why: str, hint: str = "") -> HostError:
    return HostError(f"setting database_url: {why}", hint=hint)
