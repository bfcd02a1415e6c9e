"""A fork of the agent that serves file calls, each as the user that it names.

So the kernel checks a call's permissions, it counts as workload, and a file that blocks delays nothing else.
Between two calls the helper is root, outside the workload and in no directory. No other user can signal it
then, and its saved uid of 0 keeps them from tracing it at any time.
"""

import errno
import gc
import importlib
import json
import os
import signal
import socket
import sys
from itertools import pairwise
from typing import NoReturn

from space.guest.accounts import expand_home, find_account
from space.guest.fs import entries, files, listing  # noqa: F401 - They register their handlers.
from space.guest.fs.host_connection import HostConnection
from space.guest.fs.registry import load_handler
from space.guest.kernels.interface import Group
from space.guest.patterns.wildcards import PatternError
from space.guest.process.spawn import working_directory
from space.guest.protocol import MAX_INLINE_BYTES, CallError, FileOp, Message, decode_inline

MAX_REQUEST_BYTES = 2 * MAX_INLINE_BYTES
"""What fits in a message on the control socket. A new helper inherits a request of any size."""
KEPT, HUNG_UP = b"kept", b"hung up"
"""The helper's report at the end of a call, on what became of its connection."""
MAX_REPORT_BYTES = 16

# The others leave descriptors open, or large modules loaded.
_REPEATABLE = {
    FileOp.STAT,
    FileOp.LIST,
    FileOp.READ,
    FileOp.READ_LINES,
    FileOp.GLOB,
    FileOp.GREP,
    FileOp.WRITE,
    FileOp.EDIT,
    FileOp.MAKE_DIRECTORY,
    FileOp.REMOVE,
    FileOp.RENAME,
    FileOp.SET_PERMISSIONS,
}
_ERROR_CODES = {
    errno.ENOENT: "not_found",
    **dict.fromkeys((errno.EEXIST, errno.ENOTEMPTY, errno.EBUSY), "conflict"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "forbidden"),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "failed_precondition"),
}


def is_repeatable(request: Message) -> bool:
    """Whether the call leaves its helper as it found it, and so fit for another."""
    return request["call"] in _REPEATABLE and not request["root"]


def main(request: Message, fd: int, control: socket.socket, group: Group) -> NoReturn:
    """Serves this call, and then those that the agent sends, until it closes `control`."""
    try:
        gc.freeze()  # Collecting one of the agent's sockets would close a number that has been reused.
        signal.set_wakeup_fd(-1)
        # The descriptors include other commands' stdin, which would not end while this child held it.
        for below, above in pairwise(sorted({2, fd, control.fileno(), os.sysconf("SC_OPEN_MAX")})):
            os.closerange(below + 1, above)
        os.umask(0o022)
        while is_repeatable(request):
            control.send(KEPT if _serve_repeatable(request, fd, control, group) else HUNG_UP)
            control.setblocking(True)
            sent, [fd], _, _ = socket.recv_fds(control, MAX_REQUEST_BYTES, 1)
            request = dict(json.loads(sent))  # Anything else raises, and means that the helper is to end.
        group.enter()
        (connection := socket.socket(fileno=fd)).setblocking(True)
        host = HostConnection(connection, None if request["call"] == FileOp.POLLED_WATCH else control)
        host.reply(_handle(request, host))
        host.wait_end()
    finally:
        os._exit(0)


def _serve_repeatable(request: Message, fd: int, control: socket.socket, group: Group) -> bool:
    """Returns whether the connection takes another call."""
    group.enter()
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, 0, fd) as connection:
        connection.setblocking(True)
        host = HostConnection(connection, control, decode_inline(request.get("content")))
        reply = _handle(request, host)
        # Before the reply, after which the host relies on this process to give the connection back.
        _become_root()
        group.leave()
        host.reply_last(reply, request.get("keeps_connection", False))
        entries.forget_names()
        if is_kept := host.wait_end():
            connection.setblocking(False)  # The agent's descriptor shares the flag.
        return is_kept


def _become_root() -> None:
    os.setresuid(0, 0, 0)
    os.setgid(0)
    os.setgroups([0])
    os.chdir("/")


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
            for name in {"path", "new_path"} & request.keys():
                request[name] = expand_home(request[name], request.get("home") or account.home)
            os.setgroups(account.groups)
            os.setgid(account.gid)
            # A write may also need root for a moment, to replace a file that the user could only change.
            os.setresuid(account.uid, account.uid, 0 if op in _REPEATABLE else account.uid)
        if request["root"]:
            _confine(request["root"])
        else:
            _chdir(working_directory(request["cwd"], account), request)
        return handler(host, **request)
    except CallError as error:
        return error.reply
    except PatternError as error:
        return CallError("invalid_request", str(error), field="exclude").reply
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
