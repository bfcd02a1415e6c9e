"""Where volumes may be mounted."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

from space.model.errors import InvalidRequest
from space.model.text import printable

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"

_TAKEN = ("/.space", "/dev", "/proc", "/sys", "/etc")


@dataclass(frozen=True)
class MountRequest:
    volume: str
    """Its name or id."""
    path: str
    is_read_only: bool


def tidied(mounts: Sequence[MountRequest]) -> list[MountRequest]:
    tidy = []
    for mount in mounts:
        path = "/" + posixpath.normpath(mount.path).lstrip("/")
        if not mount.path.startswith("/") or path == "/" or any(_holds(taken, path) for taken in _TAKEN):
            raise _refusal(f"mount must be an absolute path, other than / and outside {', '.join(_TAKEN)}")
        tidy.append(MountRequest(mount.volume, path, mount.is_read_only))
    for outer, inner in permutations(tidy, 2):
        if _holds(outer.path, inner.path):
            raise _refusal(f"{printable(inner.path)} is at or inside another mount")
    return tidy


def _holds(directory: str, path: str) -> bool:
    return f"{path}/".startswith(f"{directory}/")


def _refusal(why: str) -> InvalidRequest:
    return InvalidRequest(f"volume_mounts: {why}", field="volume_mounts")
