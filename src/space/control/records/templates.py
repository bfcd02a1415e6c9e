"""Templates, and the container images that are imported as templates.

An image's template has the image's full name. That holds a `/`, which no other template's name can.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from space.model.images import ImageName
from space.model.template import Manifest

Pull = Literal["missing", "always", "never"]


@dataclass(frozen=True)
class VariantRecord:
    """A digest that a template's name has, or has had."""

    name: str
    digest: str
    manifest: Manifest
    created_at: datetime
    is_own: bool
    tags: list[str]
    last_used_at: datetime | None
    """None for the host's own templates."""


@dataclass(frozen=True)
class ImageRequest:
    text: str
    """The image's name as the caller wrote it."""
    name: ImageName
    pull: Pull = "missing"
    logins: dict[str, tuple[str, str]] = field(default_factory=dict, repr=False)
    """By registry. They are never stored."""

    @property
    def reference(self) -> str:
        """The template's reference, which is the same for all spellings of the image's name."""
        return format_reference(*image_name_and_tag(self.name))


def format_reference(name: str, tag: str) -> str:
    """An image that was named by its digest has the digest as its tag."""
    return f"{name}@{tag}" if ":" in tag else f"{name}:{tag}"


def image_name_and_tag(image: ImageName) -> tuple[str, str]:
    """If the image is named by both a digest and a tag, the tag is ignored."""
    return f"{image.registry}/{image.repository}", image.digest or image.tag or "latest"
