"""Converts file entries to the JSON that E2B's SDKs read."""

import posixpath
import stat
from datetime import UTC, datetime

from space.api.e2b.management.routing import Json
from space.rpc.agent.calls import require_details
from space.rpc.agent.replies import FileEntry

ATTRIBUTE_PREFIX = "user.e2b."

_LAST_SECOND = 253_402_300_799
_TYPES = {stat.S_IFREG: "FILE_TYPE_FILE", stat.S_IFDIR: "FILE_TYPE_DIRECTORY"}


def to_unicode(name: str) -> str:
    """Replaces bytes that are not UTF-8, since these protocols carry only Unicode."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


def to_timestamp(seconds: float) -> str:
    at = datetime.fromtimestamp(min(max(seconds, 0), _LAST_SECOND), UTC)
    return at.isoformat().replace("+00:00", "Z")


def metadata_of(entry: FileEntry) -> dict[str, str]:
    attributes = require_details(entry).details.attributes.items()
    return {
        name.removeprefix(ATTRIBUTE_PREFIX): value
        for name, value in attributes
        if name.startswith(ATTRIBUTE_PREFIX)
    }


def path_of(entry: FileEntry) -> str:
    return to_unicode(posixpath.normpath("/" + entry.path.lstrip("/")))


def to_json(entry: FileEntry | None) -> Json:
    """A link has its target's type and mode."""
    entry = require_details(entry)
    details, path = entry.details, path_of(entry)
    mode = details.followed_mode or details.own_mode
    # A pipe or a device counts as a file, and a link that leads nowhere as neither.
    kind = _TYPES.get(stat.S_IFMT(mode), "FILE_TYPE_FILE") if details.followed_mode else "FILE_TYPE_SYMLINK"
    link = {"symlinkTarget": to_unicode(details.real_path), "isSymlink": True} if details.real_path else {}
    return {
        "name": posixpath.basename(path) or "/",
        "type": kind,
        "path": path,
        "size": str(entry.size_bytes),
        "mode": mode & 0o777,
        "permissions": stat.filemode(details.own_mode).replace("l", "L"),
        "owner": details.owner,
        "group": details.group,
        "modifiedTime": to_timestamp(entry.modified_at),
        **link,
        **({"metadata": metadata} if (metadata := metadata_of(entry)) else {}),
    }
