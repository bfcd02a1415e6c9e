"""The name of an image in a registry."""

import re
from dataclasses import dataclass
from typing import Self

from space.model.digests import DIGEST_PATTERN
from space.model.errors import InvalidRequest
from space.model.text import printable

MAX_NAME_CHARS = 1024
MAX_REPOSITORY_CHARS = 255

# From the OCI distribution specification.
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REPOSITORY = re.compile(rf"{_COMPONENT}(?:/{_COMPONENT})*")
_TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,127}")
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_REGISTRY = re.compile(rf"(?P<host>{_LABEL}(?:\.{_LABEL})*)(?::(?P<port>[1-9][0-9]{{0,4}}))?")


@dataclass(frozen=True)
class ImageName:
    registry: str
    """HOST[:PORT], in lower case."""
    repository: str
    tag: str | None
    """`latest` if the name has neither a tag nor a digest."""
    digest: str | None
    """With one, the tag is only a remark."""

    @classmethod
    def parse(cls, text: str, default_registry: str | None) -> Self:
        if len(text) > MAX_NAME_CHARS:
            raise InvalidRequest(f"an image's name is longer than the limit of {MAX_NAME_CHARS} characters")
        rest, at, digest = text.removeprefix("docker://").partition("@")
        if at and not re.fullmatch(DIGEST_PATTERN, digest):
            # Not quoted: what comes before the @ may be a password.
            raise InvalidRequest(
                "in an image's name, @ must be followed by sha256: and 64 hexadecimal digits; "
                "a login does not go in the name"
            )

        def refusal(reason: str) -> InvalidRequest:
            return InvalidRequest(f"'{printable(text)}' is not an image's name: {reason}")

        if "://" in rest:
            raise refusal("write it as HOST/REPOSITORY:TAG, with no scheme")
        first, slash, path = rest.partition("/")
        has_registry = bool(slash) and ("." in first or ":" in first or first.lower() == "localhost")
        repository, colon, tag = (path if has_registry else rest).partition(":")
        if len(repository) > MAX_REPOSITORY_CHARS or not _REPOSITORY.fullmatch(repository):
            raise refusal(
                f"a repository is up to {MAX_REPOSITORY_CHARS} lower-case letters and digits, "
                "with . _ - or / between them"
            )
        if colon and not _TAG.fullmatch(tag):
            raise refusal("a tag is up to 128 letters, digits and . _ -, and starts with neither . nor -")
        if has_registry:
            registry = first.lower()
        elif default_registry:
            registry, repository = default_registry.lower(), repository if slash else f"library/{repository}"
        else:
            raise InvalidRequest(
                f"the image {text} names no registry; write the registry's host in the name, "
                f"as in registry.example.com/{rest}, or have the operator set `default_registry`"
            )
        parts = _REGISTRY.fullmatch(registry)
        if not parts or len(parts["host"]) > 253 or int(parts["port"] or 0) > 65_535:
            raise refusal(f"its registry, '{printable(registry)}', is not HOST[:PORT]")
        return cls(registry, repository, tag or (None if digest else "latest"), digest or None)

    def __str__(self) -> str:
        tag, digest = f":{self.tag}" if self.tag else "", f"@{self.digest}" if self.digest else ""
        return f"{self.registry}/{self.repository}{tag}{digest}"
