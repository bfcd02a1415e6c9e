"""Which files to take from a build context, a stage or an image."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Selector:
    patterns: list[str]
    """If one matches a directory, its contents are taken."""
    keeps_owners: bool = True
    """If false, files belong to root. Unpacked files keep their owners and modes."""
    unpack: bool = False
    excludes: list[str] = field(default_factory=list)
    keeps_parents: bool = False
    mode: int | str | None = None
    name: str | None = None
    """The one match itself is taken, file or directory, under this name."""
