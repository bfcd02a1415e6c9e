"""The paths of COPY, ADD and WORKDIR."""

import posixpath
import re

from space.model.dockerfile.words import UNKNOWN, check_size
from space.model.errors import InvalidRequest
from space.model.limits import MAX_PATH_BYTES
from space.model.text import printable

_REMOTE = re.compile(r"[a-z][a-z0-9+.-]*://|git@[^/:]+:", re.IGNORECASE)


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
    normal = absolute(path, cwd)
    last = path.rpartition("/")[2]
    if last in ("", ".", ".."):
        return normal.rstrip("/") + "/"
    if sources > 1 and UNKNOWN not in last:
        raise InvalidRequest("with several sources, the destination must be a directory that ends with /")
    return normal


def source(path: str, in_context: bool) -> str:
    _check(path)
    if _REMOTE.match(path):
        # Not shown, since a URL may hold a password.
        raise InvalidRequest("a URL or git repository as a source is not supported: fetch it with RUN")
    if UNKNOWN in path:
        path = path.partition(UNKNOWN)[0].rpartition("/")[0]
    if not in_context:
        return absolute(path or ".", "/")[1:] or "."
    normal = posixpath.normpath(path.lstrip("/"))
    if normal.partition("/")[0] == "..":
        raise InvalidRequest(f"{printable(path)} is outside the build context")
    return normal


def _check(path: str) -> None:
    if not path:
        raise InvalidRequest("a path is empty")
    check_size(path, "a path", MAX_PATH_BYTES)
