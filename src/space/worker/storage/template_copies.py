"""Records which organizations a template is on this node for, and whether the object store has their copies.

Each has its own copy there, so the node's is the only one until all of them have. A template that came with
the host or from an earlier release may be anyone's, so its record is never complete.
"""

from contextlib import suppress
from pathlib import Path
from uuid import UUID

from space.linux import files

_COMPLETE = ".owners-known"
_OWNER = ".owner-"
_STORED = ".stored-"


def add_owner(template: Path, owner: UUID, *, is_new: bool) -> None:
    """It blocks. A copy from before does not count: one that its owner gave up is not re-encrypted."""
    (template / f"{_OWNER}{owner}").touch()
    mark_lost(template, owner)
    files.sync(template)
    if is_new:
        (template / _COMPLETE).touch()


def owners(template: Path) -> list[UUID]:
    return [UUID(path.name.removeprefix(_OWNER)) for path in template.glob(f"{_OWNER}*")]


def mark_stored(template: Path, owner: UUID) -> None:
    with suppress(OSError):  # It then stays on the node.
        (template / f"{_STORED}{owner}").touch()


def mark_lost(template: Path, owner: UUID) -> None:
    (template / f"{_STORED}{owner}").unlink(missing_ok=True)


def is_only_copy(template: Path) -> bool:
    marks = [_COMPLETE, *(f"{_STORED}{owner}" for owner in owners(template))]
    return not all((template / mark).exists() for mark in marks)
