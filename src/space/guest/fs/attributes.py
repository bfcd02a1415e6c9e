"""Extended attributes, for the agent's own calls.

Debian's gVisor cannot set them. There they are kept in records, each named by its file's size and time. So
they follow a rename, and are gone once the file is written to.
"""

import errno
import json
import os
from contextlib import suppress
from pathlib import Path

_RECORDS = Path("/dev/.space-attributes")  # See overlay.sh.
_IN_USE = _RECORDS / "in-use"

File = Path | int


def read(file: File) -> dict[str, bytes]:
    """Those that the caller may read. A link is not followed."""
    follows, found = isinstance(file, int), {}
    with suppress(OSError):  # Where there can be none.
        for name in os.listxattr(file, follow_symlinks=follows):
            with suppress(OSError):
                found[name] = os.getxattr(file, name, follow_symlinks=follows)
    return found or (_recorded(file) if _IN_USE.exists() else {})


def write(file: File, attributes: dict[str, bytes], replacing_prefix: str = "") -> None:
    """After the file has its content and its time."""
    follows, before = isinstance(file, int), read(file) if attributes or replacing_prefix else {}
    gone = {name for name in before if replacing_prefix and name.startswith(replacing_prefix)}
    try:
        for name in gone:
            os.removexattr(file, name, follow_symlinks=follows)
        for name, value in attributes.items():
            os.setxattr(file, name, value, follow_symlinks=follows)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP or not _RECORDS.is_dir():
            raise
        _record(file, {name: value for name, value in before.items() if name not in gone} | attributes)


def _recorded(file: File) -> dict[str, bytes]:
    with suppress(OSError, ValueError):
        return {
            name: bytes.fromhex(value) for name, value in json.loads(_record_of(file).read_text()).items()
        }
    return {}


def _record(file: File, attributes: dict[str, bytes]) -> None:
    status = _status_of(file)
    # Files that are written together have one time, so this one gets its own, within a millisecond.
    at_ns = status.st_mtime_ns + 1 + int.from_bytes(os.urandom(2))
    os.utime(file, ns=(status.st_atime_ns, at_ns), follow_symlinks=isinstance(file, int))
    with suppress(FileExistsError):
        _IN_USE.touch(exist_ok=False)
    _record_of(file).write_text(json.dumps({name: value.hex() for name, value in attributes.items()}))


def _record_of(file: File) -> Path:
    return _RECORDS / f"{(status := _status_of(file)).st_size}-{status.st_mtime_ns}"


def _status_of(file: File) -> os.stat_result:
    return os.fstat(file) if isinstance(file, int) else file.lstat()
