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


def has_records() -> bool:
    return _IN_USE.exists()


def read(file: File, *, may_have_record: bool = True) -> dict[str, bytes]:
    """Returns the attributes that the caller may read. A symlink is not followed."""
    follows, found = isinstance(file, int), {}
    with suppress(OSError):  # The filesystem may not support them.
        for name in os.listxattr(file, follow_symlinks=follows):
            with suppress(OSError):
                found[name] = os.getxattr(file, name, follow_symlinks=follows)
    return found or (_read_record(file) if may_have_record and has_records() else {})


def write(file: File, attributes: dict[str, bytes], replacing_prefix: str = "") -> None:
    """Call it after the file's content and modification time are final."""
    follows, before = isinstance(file, int), read(file) if attributes or replacing_prefix else {}
    removed = {name for name in before if replacing_prefix and name.startswith(replacing_prefix)}
    try:
        for name in removed:
            os.removexattr(file, name, follow_symlinks=follows)
        for name, value in attributes.items():
            os.setxattr(file, name, value, follow_symlinks=follows)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP or not _RECORDS.is_dir():
            raise
        _write_record(
            file, {name: value for name, value in before.items() if name not in removed} | attributes
        )


def _read_record(file: File) -> dict[str, bytes]:
    with suppress(OSError, ValueError):
        return {
            name: bytes.fromhex(value) for name, value in json.loads(_record_path(file).read_text()).items()
        }
    return {}


def _write_record(file: File, attributes: dict[str, bytes]) -> None:
    status = _stat(file)
    # Files that are written together have one time, so this one gets its own, within a millisecond.
    at_ns = status.st_mtime_ns + 1 + int.from_bytes(os.urandom(2))
    os.utime(file, ns=(status.st_atime_ns, at_ns), follow_symlinks=isinstance(file, int))
    with suppress(FileExistsError):
        _IN_USE.touch(exist_ok=False)
    _record_path(file).write_text(json.dumps({name: value.hex() for name, value in attributes.items()}))


def _record_path(file: File) -> Path:
    return _RECORDS / f"{(status := _stat(file)).st_size}-{status.st_mtime_ns}"


def _stat(file: File) -> os.stat_result:
    return os.fstat(file) if isinstance(file, int) else file.lstat()
