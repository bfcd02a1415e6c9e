"""Makes a login shell keep the PATH that it is given, which is the image's or the caller's.

The /etc/profile of Debian and Alpine replaces it with the system's directories. Each such line becomes
the arguments of `:`, since a comment would leave its `if` empty. A line that adds a directory stays.
"""

import re
from contextlib import suppress
from pathlib import Path

_PROFILE = Path("/etc/profile")
_DISABLED = b": disabled-by-space "
_SYSTEM_DIRECTORY = rb"(?:/usr(?:/local)?)?/(?:s?bin|games)"
_RESET = re.compile(
    rb"""^([ \t]*)((?:export +)?PATH=(["']?)%b(?::%b)*\3[ \t]*)$""" % (_SYSTEM_DIRECTORY, _SYSTEM_DIRECTORY),
    re.MULTILINE,
)


def keep_path(profile: Path = _PROFILE) -> None:
    with suppress(OSError):
        if profile.is_file():
            text, count = _RESET.subn(rb"\1%b\2" % _DISABLED, profile.read_bytes())
            if count:
                profile.write_bytes(text)


def original_file(profile: Path = _PROFILE) -> dict[Path, bytes]:
    """Returns the file's content from before `keep_path`, if that changed it."""
    with suppress(OSError):
        if profile.is_file() and _DISABLED in (text := profile.read_bytes()):
            return {profile.resolve(): text.replace(_DISABLED, b"")}
    return {}
