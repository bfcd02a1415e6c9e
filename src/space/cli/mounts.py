"""Interprets `--volume`, which names a volume or a directory of this machine."""

import os
import posixpath
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from space.cli import values

if TYPE_CHECKING:
    from space.client.options import SandboxOptions

# No volume's name begins with a dot or a tilde, or has a separator.
_DRIVE = r"[A-Za-z]:[\\/].*?|" if os.name == "nt" else ""
_DIRECTORY = re.compile(rf"({_DRIVE}[.~].*?|[^:]*[\\/].*?):(/.*?)(?::([a-z,]+))?", re.IGNORECASE | re.DOTALL)
_OPTIONS = ("ro", "rw", "live", "sync", "server")


def mount_options(given: list[str] | None, user: str | None = None) -> "SandboxOptions":
    directories: dict[str, str] = {}
    volumes = []
    for text in given or ():
        if not (found := _DIRECTORY.fullmatch(text)):
            volumes.append(text)
            continue
        source, point, words = found[1], found[2], (found[3] or "rw").lower()
        if unknown := [word for word in words.split(",") if word not in _OPTIONS]:
            raise values.bad_value(f"{unknown[0]!r} is none of {', '.join(_OPTIONS)}", "--volume")
        if point in directories:
            raise values.bad_value(f"{point!r} is given twice", "--volume")
        directories[point] = f"{source}:{words}"
    options: SandboxOptions = {"volumes": values.volumes(volumes)}
    if directories:
        from space.client.host_mounts import parse

        options |= {"host_mounts": directories, "mount_user": user}
        parse(options)  # Before a first set-up, which takes minutes.
    return options


def working_directory(options: "SandboxOptions") -> str | None:
    """Returns where the sandbox has this process's working directory, if that is mounted."""
    if not options.get("host_mounts"):
        return None
    from space.client.host_mounts import parse

    for mount in sorted(parse(options), key=lambda mount: -len(mount.directory)):
        with suppress(OSError, ValueError):
            if mount.mode != "server":
                return posixpath.join(mount.path, *Path.cwd().relative_to(mount.directory).parts)
    return None
