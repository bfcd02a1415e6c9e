"""The call that edits a file by exact replacement."""

import os
from binascii import a2b_base64
from contextlib import suppress
from pathlib import Path

from space.guest.file_limits import MAX_EDITED_BYTES
from space.guest.fs import replacement, text
from space.guest.fs.host_connection import HostConnection
from space.guest.fs.journal import Journal, open_journal
from space.guest.fs.registry import handles
from space.guest.fs.writing import open_target
from space.guest.protocol import CallError, FileOp, Message, to_wire

_ATTEMPTS = 5


class _Changed(Exception):
    """Something other than an edit has changed the file since it was read."""


@handles(FileOp.EDIT)
def edit(
    host: HostConnection,
    path: str,
    old_text: str,
    new_text: str,
    replace_all: bool,
    encoding: str | None,
    once: str,
    **_: object,
) -> Message:
    """The texts are UTF-8 in base64. `once` names the request, if it may be repeated."""
    real_path, old, new = Path(os.path.realpath(path)), a2b_base64(old_text), a2b_base64(new_text)
    with host.heartbeats(), open_journal(real_path, once) as journal:
        count = journal.earlier_result()
        for _attempt in range(_ATTEMPTS):
            if count is None:
                with suppress(_Changed):
                    count = _edit(path, real_path, journal, old, new, replace_all, encoding)
    if count is None:
        raise CallError("conflict", f"{path[-300:]} keeps changing, so it was not edited", reason="changed")
    return {"type": "edited", "path": to_wire(str(real_path)), "replacements": count}


def _edit(
    path: str,
    real_path: Path,
    journal: Journal,
    old: bytes,
    new: bytes,
    replace_all: bool,
    encoding: str | None,
) -> int:
    with open_target(real_path) as target:
        if target.is_kernel_file:
            raise CallError("invalid_request", f"{real_path} is the kernel's, so write its whole value")
        with text.open_regular(path) as fd, os.fdopen(fd, "rb", closefd=False) as file:
            replacement.require_size(path, (before := os.fstat(fd)).st_size)
            content = file.read(min(before.st_size, MAX_EDITED_BYTES) + 1)
        if not target.old or len(content) != before.st_size:
            raise _Changed
        edited, count = replacement.replace(path, content, old, new, replace_all, encoding)
        if edited == content:
            return count
        del content

        def before_rename() -> None:
            journal.begin()
            if _version(real_path.stat()) != _version(before):
                raise _Changed

        try:
            target.replace_with([edited], before_rename=before_rename)
        except (OSError, _Changed):
            if not target.is_replaced:
                journal.end(None)
            raise
    with suppress(OSError):  # The edit is made. A repeat then hears that its outcome is unknown.
        journal.end(count)
    return count


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode, status.st_uid, status.st_gid
