"""Where volumes may be mounted, and how long copying one may take."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

from space.model.errors import InvalidRequest
from space.model.text import printable

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"

_RESERVED = ("/.space", "/dev", "/proc", "/sys", "/etc")
# So that a guest cannot put its own deletion off by trickling.
_SLOWEST_MIB_PER_S = 2
_MIN_TIMEOUT_S = 600


@dataclass(frozen=True)
class MountRequest:
    volume: str
    """The volume's name or id."""
    path: str
    is_read_only: bool


def normalize_mounts(mounts: Sequence[MountRequest]) -> list[MountRequest]:
    normalized = []
    for mount in mounts:
        path = "/" + posixpath.normpath(mount.path).lstrip("/")
        if (
            not mount.path.startswith("/")
            or path == "/"
            or any(_contains(reserved, path) for reserved in _RESERVED)
        ):
            raise _invalid(f"mount must be an absolute path, other than / and outside {', '.join(_RESERVED)}")
        normalized.append(MountRequest(mount.volume, path, mount.is_read_only))
    for outer, inner in permutations(normalized, 2):
        if _contains(outer.path, inner.path):
            raise _invalid(f"{printable(inner.path)} is at or inside another mount")
    return normalized


def copy_timeout_s(size_mib: int) -> int:
    return _MIN_TIMEOUT_S + size_mib // _SLOWEST_MIB_PER_S


def _contains(directory: str, path: str) -> bool:
    return f"{path}/".startswith(f"{directory}/")


def _invalid(why: str) -> InvalidRequest:
    return InvalidRequest(f"volume_mounts: {why}", field="volume_mounts")
