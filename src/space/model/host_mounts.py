"""Directories of the server's host in a sandbox, and the roots in which the operator allows them."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass

from space.model.errors import FailedPrecondition, Forbidden, InvalidRequest
from space.model.text import printable
from space.model.volumes import MountRequest, normalize_mounts

NOT_LIVE = "not_live"
"""The `reason` of an error that says why a directory cannot be shared live. A client may sync it instead."""
IN_A_CLUSTER = "in a cluster, a sandbox can run on any node"


@dataclass(frozen=True)
class HostMount:
    host_path: str
    path: str
    is_read_only: bool
    user: str | None = None
    """The guest's user who appears to own the files. By default the template's."""
    organization: str = ""
    by_operator: bool = False
    """Who asked for it. Each start checks again that a root allows them."""

    def refusal(self, why: str, *, is_forbidden: bool = False) -> Forbidden | FailedPrecondition:
        kind = Forbidden if is_forbidden else FailedPrecondition
        return kind(
            f"{printable(self.host_path)} cannot be mounted live: {why}",
            field="host_mounts",
            reason=NOT_LIVE,
            mount=self.path,
        )


@dataclass(frozen=True)
class HostMountRequest:
    mount: HostMount
    directory_id: str | None = None
    """How a client knows its own directory: `BOOT_ID:DEVICE:INODE`."""


@dataclass(frozen=True)
class MountRoot:
    path: str
    organization: str | None = None
    """Whose keys may mount it, besides operators' keys."""
    read_only: bool = False


def require_root(roots: Sequence[MountRoot], mount: HostMount) -> None:
    """Raises Forbidden unless a root allows the mount. The error shows nothing of others' roots."""
    covering = [
        root
        for root in roots
        if contains(root.path, mount.host_path)
        and (mount.by_operator or root.organization == mount.organization.lower())
    ]
    if not covering:
        whose = "" if mount.by_operator else f", for the organization {mount.organization}"
        why = f"to allow that, add it to the server's setting mount_roots{whose}"
        raise mount.refusal(why, is_forbidden=True)
    if not mount.is_read_only and all(root.read_only for root in covering):
        raise mount.refusal("the server's setting mount_roots allows it only read-only", is_forbidden=True)


def normalize_host_path(path: str) -> str:
    """`..` is refused, since what it means depends on links."""
    if not path.startswith("/") or ".." in path.split("/") or "\0" in path:
        raise ValueError("must be an absolute path, with no ..")
    return "/" + posixpath.normpath(path).lstrip("/")


def normalize_points(paths: Sequence[str], volume_paths: Sequence[str]) -> list[str]:
    """Applies the rules for volumes' mount points, which also keep the two kinds apart."""
    try:
        points = normalize_mounts([MountRequest("", path, False) for path in (*paths, *volume_paths)])
    except InvalidRequest as error:
        message = error.message.replace("volume_mounts", "host_mounts", 1)
        raise InvalidRequest(message, field="host_mounts") from None
    return [point.path for point in points[: len(paths)]]


def contains(directory: str, path: str) -> bool:
    return f"{path}/".startswith(directory.rstrip("/") + "/")
