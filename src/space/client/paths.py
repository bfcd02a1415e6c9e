"""Paths and modes, where this machine's differ from a sandbox's."""

import os
import sys
from pathlib import PurePath

ON_WINDOWS = sys.platform == "win32"


def guest_path(path: str | os.PathLike[str]) -> str:
    """On Windows, `Path("/tmp/x")` reads `\\tmp\\x`, which in a sandbox would be one odd name."""
    return path.as_posix() if isinstance(path, PurePath) else os.fspath(path)


def guest_mode(mode: int) -> int:
    """Windows reports 666 for any file, and knows no executable bit. As with Docker, a copy gets 755."""
    return mode & 0o755 | 0o111 if ON_WINDOWS else mode


def local_mode(mode: int) -> int:
    """Windows cannot replace or remove a read-only file, so a second download would fail."""
    return mode | 0o200 if ON_WINDOWS else mode
