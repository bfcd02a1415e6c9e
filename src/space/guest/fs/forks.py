"""Runs each file call in a fork of the agent, as the user that the call names.

So the kernel checks its permissions, it counts as workload, and a file that blocks delays nothing else.
"""

import asyncio
import errno
import importlib
import os
import signal
import socket
import sys
from itertools import pairwise
from typing import NoReturn

from space.guest.accounts import find_account
from space.guest.fs import files  # noqa: F401 - Registers its handlers.
from space.guest.fs.host_connection import HostConnection
from space.guest.fs.registry import load_handler
from space.guest.kernels.interface import Group, GuestKernel
from space.guest.process.spawn import Spawner, working_directory
from space.guest.protocol import CallError, FileOp, Message

MAX_FILE_CALLS = 128

_ERROR_CODES = {
    errno.ENOENT: "not_found",
    **dict.fromkeys((errno.EEXIST, errno.ENOTEMPTY, errno.EBUSY), "conflict"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "forbidden"),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "failed_precondition"),
}


class FileCallForks:
    def __init__(self, kernel: GuestKernel, spawner: Spawner) -> None:
        self._kernel = kernel
        self._spawner = spawner
        self._running = 0

    def run(self, request: Message, fd: int, control: socket.socket | None = None) -> "asyncio.Future[int]":
        """Forks a child that takes over the connection, and exits when that is shut down."""
        if self._running >= MAX_FILE_CALLS:
            raise CallError("rate_limited", f"the sandbox already has {MAX_FILE_CALLS} transfers and watches")
        group = self._kernel.new_group()
        try:
            pid = os.fork()
        except OSError as error:
            group.release()
            raise CallError("rate_limited", f"the sandbox cannot start a process: {error.strerror}") from None
        if pid == 0:
            _run_child(request, fd, control, group)
        self._running += 1
        return self._spawner.expect_exit(pid, lambda: self._on_exit(group))

    def _on_exit(self, group: Group) -> None:
        self._running -= 1
        group.release()


def _run_child(request: Message, fd: int, control: socket.socket | None, group: Group) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        group.enter()
        # The descriptors include other commands' stdin, which would not end while this child held it.
        kept = sorted({2, fd, control.fileno() if control else fd, os.sysconf("SC_OPEN_MAX")})
        for below, above in pairwise(kept):
            os.closerange(below + 1, above)
        (connection := socket.socket(fileno=fd)).setblocking(True)
        host = HostConnection(connection, control)
        host.reply(_handle(request, host))
        host.wait_hang_up()
    finally:
        os._exit(0)


def _confine(root: str) -> None:
    """Chroots, so that no path or link leads out of `root`. No module is loaded from it."""
    importlib.import_module("shutil")
    sys.meta_path.clear()
    os.chroot(root)
    os.chdir("/")


def _chdir(directory: str, request: Message) -> None:
    """Changes directory. A failure matters only for a relative path, which must not start elsewhere."""
    try:
        os.chdir(directory)
    except OSError:
        if not all(request.get(name, "/").startswith("/") for name in ("path", "new_path")):
            raise


def _handle(request: Message, host: HostConnection) -> Message:
    try:
        handler = load_handler(op := FileOp(request["call"]))
        account = find_account(request["user"])
        request["new_owner"] = (account.uid, account.gid) if request["is_privileged"] else None
        if not request["is_privileged"]:
            os.setgroups(account.groups)
            os.setgid(account.gid)
            # A write may need root for a moment, to replace a file that the user could only change.
            os.setresuid(account.uid, account.uid, 0 if op is FileOp.WRITE else account.uid)
        os.umask(0o022)
        if request["root"]:
            _confine(request["root"])
        else:
            _chdir(working_directory(request["cwd"], account), request)
        return handler(host, **request)
    except CallError as error:
        return error.reply
    except ConnectionError:
        raise
    except OSError as error:
        number = error.errno or errno.EIO
        names = [name for name in (error.filename, error.filename2) if isinstance(name, str | os.PathLike)]
        where = " to ".join(map(str, names)) or request.get("path", "")
        code = _ERROR_CODES.get(number, "invalid_request")
        return CallError(code, f"{where[-300:]}: {error.strerror}", reason=errno.errorcode.get(number)).reply
    except Exception as error:  # noqa: BLE001
        return CallError("internal", f"the agent failed: {error!r}").reply
