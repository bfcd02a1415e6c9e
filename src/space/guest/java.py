"""Makes Java trust the gateway. It ignores the system's bundle, and each JDK has a store of its own.

A variable can name one store for all of them, but Java then prints a line at every start. So that is only
for a JDK that is installed later, from an archive.
"""

import binascii
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from space.guest import keystores

SYSTEM_STORE = Path("/etc/ssl/certs/java/cacerts")
"""The JDKs of Debian and Alpine link to it."""
DEBIANS_SETTINGS = "/etc/default/cacerts"
"""It is there once a JDK of Debian's is."""
OPTIONS = f"-Djavax.net.ssl.trustStore={SYSTEM_STORE}"

_ALIAS = "space-gateway"
_RED_HATS_STORE = Path("/etc/pki/ca-trust/extracted/java/cacerts")
_HOMES = (
    "usr/lib*/jvm/*",
    "usr/java/*",
    "usr/local/*",
    "opt/*",
    "opt/java/*",
    "opt/*/lib/jvm",
    "opt/*/envs/*/lib/jvm",
    "root/.sdkman/candidates/java/*",
    "home/*/.sdkman/candidates/java/*",
)
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]*)-----END")


def trust(certificate: bytes, bundle: Path) -> None:
    """`bundle` has the system's authorities, among them the gateway's `certificate`."""
    with suppress(OSError):
        if not os.path.lexists(SYSTEM_STORE):
            SYSTEM_STORE.parent.mkdir(parents=True, exist_ok=True)
            SYSTEM_STORE.write_bytes(_store_of(bundle, certificate))
    add_to_stores(certificate)
    needs_options.cache_clear()


def add_to_stores(certificate: bytes) -> None:
    for path in _stores():
        with suppress(OSError, keystores.UnknownStore):
            path.write_bytes(keystores.with_certificate(path.read_bytes(), _ALIAS, _in_der(certificate)[0]))


@cache
def needs_options() -> bool:
    """Whether the sandbox began with no JDK that trusts the gateway."""
    return SYSTEM_STORE.is_file() and not any(map(_has_alias, _jdk_stores()))


def original_files(certificate: bytes) -> dict[Path, bytes | None]:
    """A store that Space made is left out, so that the next is made from the bundle as it is by then."""
    before: dict[Path, bytes | None] = {}
    for path in _stores():
        with suppress(OSError, IndexError, keystores.UnknownStore):  # Root can empty the certificate.
            store = keystores.without_certificate(path.read_bytes(), _in_der(certificate)[0])
            before[path] = None if path == SYSTEM_STORE.resolve() and _is_made_by_space(store) else store
    return before


def _store_of(bundle: Path, but_for: bytes) -> bytes:
    left_out = _in_der(but_for)
    others = dict.fromkeys(each for each in _in_der(bundle.read_bytes()) if each not in left_out)
    return _new_store(others)


def _new_store(certificates: Iterable[bytes]) -> bytes:
    return keystores.new_store({f"system-{number}": each for number, each in enumerate(certificates)})


def _is_made_by_space(store: bytes) -> bool:
    with suppress(keystores.UnknownStore):
        return store == _new_store(keystores.jks_certificates(store))
    return False


def _in_der(pem: bytes) -> list[bytes]:
    found = []
    for text in _PEM.findall(pem):
        with suppress(binascii.Error):
            found.append(binascii.a2b_base64(text))
    return found


def _has_alias(store: Path) -> bool:
    with suppress(OSError):
        content = store.read_bytes()
        return _ALIAS.encode() in content or _ALIAS.encode("utf-16-be") in content
    return False


def _stores() -> set[Path]:
    return _jdk_stores() | {path.resolve() for path in (SYSTEM_STORE, _RED_HATS_STORE) if path.is_file()}


def _jdk_stores() -> set[Path]:
    homes = (home for pattern in _HOMES for home in Path("/").glob(pattern))
    found = (
        home / inside for home in homes for inside in ("lib/security/cacerts", "jre/lib/security/cacerts")
    )
    return {path.resolve() for path in found if os.path.isfile(path)}  # noqa: PTH113 - It never raises.
