"""The name of an image in a registry, completed as Docker completes it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from space.model.digests import DIGEST_PATTERN
from space.model.errors import InvalidRequest
from space.model.text import printable

MAX_NAME_CHARS = 1024
MAX_REPOSITORY_CHARS = 255

DOCKER_HUB = "docker.io"
DOCKER_HUB_API = "registry-1.docker.io"
_DOCKER_HUB_NAMES = (DOCKER_HUB, DOCKER_HUB_API, "index.docker.io", "registry.hub.docker.com")

IDENTITY_TOKEN_USER = "<token>"
"""With this user, a login's password is an OAuth 2 refresh token, as in Docker's credential helpers."""

# From the OCI distribution specification.
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REPOSITORY = re.compile(rf"{_COMPONENT}(?:/{_COMPONENT})*")
_TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,127}")
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_REGISTRY = re.compile(rf"(?P<host>{_LABEL}(?:\.{_LABEL})*)(?::(?P<port>[1-9][0-9]{{0,4}}))?")


def registry_of(address: str) -> str:
    """Returns the registry of a login's address, such as `docker.io` for `https://index.docker.io/v1/`."""
    host = re.sub("^https?://", "", address.strip().lower()).partition("/")[0]
    return DOCKER_HUB if host.removesuffix(":443") in _DOCKER_HUB_NAMES else host


def login_for(address: str, logins: Mapping[str, tuple[str, str]]) -> tuple[str, str] | None:
    """Returns the login for a registry. Of two for one registry, the later wins."""
    return {registry_of(key): login for key, login in logins.items()}.get(registry_of(address))


@dataclass(frozen=True)
class ImageName:
    registry: str
    """HOST[:PORT], in lower case. Docker Hub is `docker.io`, however it was spelled."""
    repository: str
    tag: str | None
    """`latest` if the name has neither a tag nor a digest."""
    digest: str | None
    """If it is set, the tag is ignored."""

    @classmethod
    def parse(cls, text: str, default_registry: str | None = None) -> Self:
        if len(text) > MAX_NAME_CHARS:
            raise InvalidRequest(f"an image's name is longer than the limit of {MAX_NAME_CHARS} characters")
        rest, at, digest = text.removeprefix("docker://").partition("@")
        if at and not re.fullmatch(DIGEST_PATTERN, digest):
            # Not quoted: what comes before the @ may be a password.
            raise InvalidRequest(
                "in an image's name, @ must be followed by sha256: and 64 hexadecimal digits; "
                "a login does not go in the name"
            )

        def invalid(reason: str) -> InvalidRequest:
            return InvalidRequest(f"'{printable(text)}' is not an image's name: {reason}")

        if "://" in rest:
            raise invalid("write it as HOST/REPOSITORY:TAG, with no scheme")
        first, slash, path = rest.partition("/")
        has_registry = bool(slash) and ("." in first or ":" in first or first.lower() == "localhost")
        repository, colon, tag = (path if has_registry else rest).partition(":")
        if len(repository) > MAX_REPOSITORY_CHARS or not _REPOSITORY.fullmatch(repository):
            raise invalid(
                f"a repository is up to {MAX_REPOSITORY_CHARS} lower-case letters and digits, "
                "with . _ - or / between them"
            )
        if colon and not _TAG.fullmatch(tag):
            raise invalid("a tag is up to 128 letters, digits and . _ -, and starts with neither . nor -")
        if re.fullmatch("(sha256:)?[0-9a-f]{64}", rest):
            raise invalid("it is an image's ID, which no registry can look up; write REPOSITORY:TAG")
        registry = registry_of(first if has_registry else default_registry or DOCKER_HUB)
        if "/" not in repository and (registry == DOCKER_HUB or not has_registry):
            repository = f"library/{repository}"
        parts = _REGISTRY.fullmatch(registry)
        if not parts or len(parts["host"]) > 253 or int(parts["port"] or 0) > 65_535:
            raise invalid(f"its registry, '{printable(registry)}', is not HOST[:PORT]")
        return cls(registry, repository, tag or (None if digest else "latest"), digest or None)

    def __str__(self) -> str:
        tag, digest = f":{self.tag}" if self.tag else "", f"@{self.digest}" if self.digest else ""
        return f"{self.registry}/{self.repository}{tag}{digest}"
