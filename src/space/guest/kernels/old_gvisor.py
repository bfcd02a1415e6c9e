"""Workarounds for faults of older gVisor releases. Each is used only if the kernel shows its fault."""

import ctypes
import errno
import os
import struct
from contextlib import suppress
from functools import cache
from pathlib import Path

DEV_TTY = Path("/dev/tty")
TERMINAL_FD = 65_535
"""The highest that a process may have, so that no program uses it for a file."""
KEEP_TERMINAL = (
    f'[ -n "${{BASH_VERSION-}}" ] && [ -L {DEV_TTY} ] && [ -t 0 ] && '
    f"{{ eval 'command exec {TERMINAL_FD}<&0'; }} 2>/dev/null || true"
)
"""For a login shell on a terminal that the agent did not open, such as one of tmux's."""


@cache
def variables() -> dict[str, str]:
    """Before 20260413, poll() writes POLLHUP and POLLERR into the events that its caller asked for.

    libevent then believes that it still wants a descriptor that it has closed, and polls it without end.
    Other programs make their list anew or ignore those bits. tmux turns epoll off, so this leaves it select.
    """
    asked = struct.pack("ihh", -1, 0, 0)
    entry = ctypes.create_string_buffer(asked, len(asked))
    ctypes.CDLL(None).poll(entry, ctypes.c_ulong(1), 0)
    return {} if entry.raw == asked else {"EVENT_NOPOLL": "1"}


def link_dev_tty() -> None:
    """Before 20241007, /dev/tty never opens. It becomes a link to a descriptor that terminals pass on."""
    try:
        os.close(os.open(DEV_TTY, os.O_RDWR))
    except OSError as error:
        if error.errno == errno.EIO:  # With no terminal, the right error is ENXIO.
            DEV_TTY.unlink()
            DEV_TTY.symlink_to(f"/proc/self/fd/{TERMINAL_FD}")


def cannot_read_link_attributes(directory: Path) -> bool:
    """Before 20241021, lgetxattr() fails with EBADF for a symbolic link on the sandbox's disk."""
    link = directory / ".link"
    try:
        with suppress(FileExistsError):
            link.symlink_to(".")
        os.getxattr(link, "security.capability", follow_symlinks=False)
    except OSError as error:
        return error.errno == errno.EBADF
    return False
