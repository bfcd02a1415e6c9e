"""Finds programs on this machine."""

import errno
import os
import sys
from pathlib import Path


def on_path(name: str) -> str:
    """Returns what to run for a program's name.

    Windows would look in the working directory first, where a download from a sandbox may have put one.
    """
    if sys.platform != "win32":
        return name
    for directory in filter(Path.is_absolute, map(Path, os.get_exec_path())):
        for suffix in (".exe", ".cmd", ".bat"):
            if os.path.isfile(program := directory / (name + suffix)):  # noqa: PTH113 - It never raises.
                return str(program)
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
