"""The paths of COPY, ADD, WORKDIR and mounts."""

import posixpath
import re

from space.model.dockerfile.words import UNKNOWN, check_size
from space.model.errors import InvalidRequest
from space.model.limits import MAX_PATH_BYTES


def absolute(path: str, cwd: str) -> str:
    _check(path)
    joined = posixpath.join(cwd, path)
    if UNKNOWN in joined:
        return UNKNOWN
    # normpath would keep two leading slashes.
    normal = posixpath.normpath("/" + joined.lstrip("/"))
    _check(normal)
    return normal


def destination(path: str, cwd: str, sources: int) -> str:
    """Returns an absolute path, which ends with / if it must be a directory."""
    normal = absolute(path, cwd)
    is_directory = sources > 1 or path.rpartition("/")[2] in ("", ".", "..")
    return normal.rstrip("/") + "/" if is_directory else normal


def source(path: str) -> str:
    """Returns a path relative to the top of its origin, above which `..` does not lead."""
    return absolute(path, "/").removeprefix("/") or "."


def literal(path: str) -> str:
    """Escapes a path, so that as a pattern it matches only itself."""
    return re.sub(r"[\\*?\[]", r"\\\g<0>", path)


def _check(path: str) -> None:
    if not path:
        raise InvalidRequest("a path is empty")
    check_size(path, "a path", MAX_PATH_BYTES)
