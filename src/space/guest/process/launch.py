"""Starts a program with posix_spawn, which copies no memory. A fork takes several times as long on gVisor.

posix_spawn can set little, so the caller takes on the rest for a moment, and the child inherits it: the
group, the directory and the identity. The user can signal the calling thread in that moment, so the agent
calls this only for root. The saved uid stays 0, so no user can trace the caller or read its memory.
"""

import ctypes
import errno
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from space.guest.kernels import old_gvisor
from space.guest.kernels.interface import Group

BUSYBOX = "/.space/bin/busybox"
ROOT_GROUPS = [0]
"""The caller's own groups. They are the same as a root command's, which then needs no change."""

# Python ignores two, and exec would keep that. Naming them all saves glibc a system call for each.
_SIGNALS = tuple(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
# The system calls change only the calling thread. glibc's functions of these names change every thread.
_SETGID, _SETGROUPS, _SETRESUID = (144, 159, 147) if os.uname().machine == "aarch64" else (106, 116, 117)
_LIBC = ctypes.CDLL(None, use_errno=True)


class Launch(NamedTuple):
    argv: list[str]
    env: dict[str, str]
    cwd: str
    is_in_workdir: bool
    uid: int
    gid: int
    groups: list[int]
    terminal: str | None
    """The path of its terminal."""


class DirectoryError(OSError):
    """The command cannot enter its working directory."""


def launch(command: Launch, streams: list[int], group: Group) -> int:
    """Returns the child's pid. `streams` are its stdout, its stderr and, if it has one, its stdin."""
    try:
        with _with_groups(command.gid, command.groups):
            _chdir(command.cwd, 0 if command.is_in_workdir else command.uid)
            return group.spawn_in(lambda: _spawn_as_user(command, streams))
    except ValueError:  # Such as a NUL in the directory's name.
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL)) from None
    finally:
        os.chdir("/")


def search_path(name: str, path: str, cwd: str) -> Iterator[str]:
    candidates = (os.path.join(cwd, directory, name) for directory in path.split(":"))  # noqa: PTH118
    return filter(os.path.isfile, candidates)


def _chdir(cwd: str, uid: int) -> None:
    with _with_uids(effective=uid):
        try:
            os.chdir(cwd)
        except OSError as error:
            raise DirectoryError(error.errno, error.strerror) from None


def _spawn_as_user(command: Launch, streams: list[int]) -> int:
    """A program that cannot be run is a child that exits with 126 or 127, as under a shell."""
    name, why, exit_code = command.argv[0], "command not found", 127
    # With the effective uid still 0, the limit on the user's processes does not stop a new command.
    with _with_uids(real=command.uid):
        for program in [name] if "/" in name else search_path(name, command.env["PATH"], command.cwd):
            try:
                return _spawn(program, command.argv, command.env, streams, command.terminal)
            except BlockingIOError:  # There is no room for a process.
                raise
            except OSError as error:
                why, exit_code = str(error.strerror), 127 if error.errno == errno.ENOENT else 126
            except ValueError as error:
                why, exit_code = str(error), 126
        pid = _spawn(BUSYBOX, ["sh", "-c", f"exit {exit_code}"], {}, streams, None)
    os.write(streams[1], f"space: {name[:1024]}: {why}\n".encode(errors="replace"))
    return pid


def _spawn(
    program: str, argv: list[str], env: dict[str, str], streams: list[int], terminal: str | None
) -> int:
    actions: list[tuple[object, ...]]
    if terminal:  # Opening it makes it the new session's controlling terminal.
        actions = [(os.POSIX_SPAWN_OPEN, 0, terminal, os.O_RDWR, 0)]
        actions += [(os.POSIX_SPAWN_DUP2, 0, number) for number in (1, 2)]
        if old_gvisor.DEV_TTY.is_symlink():
            actions.append((os.POSIX_SPAWN_DUP2, 0, old_gvisor.TERMINAL_FD))
    else:
        actions = [(os.POSIX_SPAWN_DUP2, fd, number) for fd, number in zip(streams, (1, 2, 0), strict=False)]
    # `resetids` makes the real uid the effective one, and exec then makes it the saved one.
    return os.posix_spawn(
        program,
        argv,
        env,
        file_actions=actions,
        resetids=True,
        setsid=True,
        setsigmask=(),
        setsigdef=_SIGNALS,
    )


@contextmanager
def _with_groups(gid: int, groups: list[int]) -> Iterator[None]:
    is_changed = (gid, groups) != (0, ROOT_GROUPS)
    try:
        if is_changed:
            _set_groups(gid, groups)
        yield
    finally:
        if is_changed:
            _set_groups(0, ROOT_GROUPS)


@contextmanager
def _with_uids(real: int = 0, effective: int = 0) -> Iterator[None]:
    if is_changed := real or effective:
        _syscall(_SETRESUID, real, effective, 0)
    try:
        yield
    finally:
        if is_changed:
            _syscall(_SETRESUID, 0, 0, 0)


def _set_groups(gid: int, groups: list[int]) -> None:
    listed = (ctypes.c_uint32 * len(groups))(*groups)
    _syscall(_SETGROUPS, len(listed), ctypes.addressof(listed))
    _syscall(_SETGID, gid)


def _syscall(*arguments: int) -> None:
    if _LIBC.syscall(*map(ctypes.c_ulong, arguments)):
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
