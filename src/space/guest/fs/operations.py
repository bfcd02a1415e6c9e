"""Calls that touch the sandbox's files. Each runs in a copy of the agent, as the user that it names.

So the kernel checks its permissions, it counts as workload, and a file that blocks holds up nothing else.
"""

import asyncio
import errno
import importlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import NoReturn

from space.guest.accounts import find_account
from space.guest.fs import files
from space.guest.fs.host_connection import HostConnection
from space.guest.kernels.interface import Group, GuestKernel
from space.guest.process.spawn import Spawner, working_directory
from space.guest.protocol import Message, Refusal

MAX_ERRANDS = 128

# Imported by the copy: whatever the agent holds makes every fork slower.
_SELDOM = {
    "pack": "packing",
    "unpack": "archives",
    "watch": "watch",
    "collect": "watch",
    **dict.fromkeys(("inspect", "inspect_all", "put", "put_directory", "move", "permit"), "privileged"),
    **dict.fromkeys(("volume", "mount", "digest_volume"), "volumes"),
    **dict.fromkeys(("open_build_storage", "mount_for_step", "unmount_after_step"), "build_mounts"),
}
CALLS = {*files.CALLS, *_SELDOM}

_CODES = {
    errno.ENOENT: "not_found",
    **dict.fromkeys((errno.EEXIST, errno.ENOTEMPTY, errno.EBUSY), "conflict"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "forbidden"),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "failed_precondition"),
}


class FileOperations:
    def __init__(self, kernel: GuestKernel, spawner: Spawner) -> None:
        self._kernel = kernel
        self._spawner = spawner
        self._running = 0

    def run(self, request: Message, fd: int, control: socket.socket | None = None) -> "asyncio.Future[int]":
        """The copy takes the connection over. It ends when that is shut down."""
        if self._running >= MAX_ERRANDS:
            raise Refusal("rate_limited", f"the sandbox already has {MAX_ERRANDS} transfers and watches")
        group = self._kernel.new_group()
        try:
            pid = os.fork()
        except OSError as error:
            group.release()
            raise Refusal("rate_limited", f"the sandbox cannot start a process: {error.strerror}") from None
        if pid == 0:
            _carry_out(request, fd, control, group)
        self._running += 1
        return self._spawner.expect_exit(pid, lambda: self._ended(group))

    def _ended(self, group: Group) -> None:
        self._running -= 1
        group.release()


def _carry_out(request: Message, fd: int, control: socket.socket | None, group: Group) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        group.enter()
        # Among them are other commands' inputs, which would not end while this copy held them.
        kept = sorted({2, fd, control.fileno() if control else fd, os.sysconf("SC_OPEN_MAX")})
        for below, above in pairwise(kept):
            os.closerange(below + 1, above)
        (connection := socket.socket(fileno=fd)).setblocking(True)
        link = HostConnection(connection, control)
        link.tell_host(_answer(request, link))
        link.wait_hang_up()
    finally:
        os._exit(0)


def _confine(root: str) -> None:
    """No path or link leads out of it, and no module is loaded from it."""
    importlib.import_module("shutil")
    sys.meta_path.clear()
    os.chroot(root)
    os.chdir("/")


def _enter(directory: str, request: Message) -> None:
    """Only a relative path needs it, and that must not start anywhere else."""
    try:
        os.chdir(directory)
    except OSError:
        if not all(request.get(name, "/").startswith("/") for name in ("path", "new_path")):
            raise


def _answer(request: Message, link: HostConnection) -> Message:
    try:
        call: Callable[[Message, HostConnection], Message] = files.CALLS.get(
            name := request["call"]
        ) or getattr(importlib.import_module(f"space.guest.fs.{_SELDOM[name]}"), name)
        account = find_account(request["user"])
        if request.get("is_privileged"):
            request["account"] = account
        else:
            os.setgroups(account.groups)
            os.setgid(account.gid)
            # A write may need root for a moment, to replace a file that the user could only change.
            os.setresuid(account.uid, account.uid, 0 if name == "write" else account.uid)
        os.umask(0o022)
        if request.get("root"):
            _confine(request["root"])
        else:
            _enter(working_directory(request["cwd"], account), request)
        return call(request, link)
    except Refusal as refusal:
        return refusal.reply
    except ConnectionError:
        raise
    except OSError as error:
        number = error.errno or errno.EIO
        names = [name for name in (error.filename, error.filename2) if isinstance(name, str | os.PathLike)]
        where = " to ".join(map(str, names)) or request.get("path", "")
        code = _CODES.get(number, "invalid_request")
        return Refusal(code, f"{where[-300:]}: {error.strerror}", reason=errno.errorcode.get(number)).reply
    except Exception as error:  # noqa: BLE001
        return Refusal("internal", f"the agent failed: {error!r}").reply
