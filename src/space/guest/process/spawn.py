"""Turns a command into a child process."""

import asyncio
import errno
import fcntl
import os
import signal
import termios
from collections.abc import Callable
from contextlib import chdir, suppress
from typing import NamedTuple, NoReturn

from space.guest import trust
from space.guest.accounts import Account, find_account
from space.guest.kernels.interface import Group
from space.guest.process.input import set_size
from space.guest.protocol import CallError, SpawnRequest
from space.guest.waiting import wait_readable

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_DEFAULT_LOCALE = "C.UTF-8"
_IGNORED_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ)  # By Python, and exec would keep that.
_IUTF8 = 0o40000  # From <termios.h>.


class SpawnedCommand(NamedTuple):
    pid: int
    stdin_fd: int | None
    stdout_fd: int
    stderr_fd: int | None
    """None on a terminal, which has one stream."""
    cwd: str
    user: str
    uid: int
    exit_status: "asyncio.Future[int]"


class Spawner:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
        os.setgroups([0])  # The same as a root command's, which then needs no change of identity.
        self._identity = (os.getuid(), os.getgid(), {0})

    async def spawn(self, command: SpawnRequest, group: Group) -> SpawnedCommand:
        """A program that cannot be run is a child that exits with 126 or 127, as under a shell."""
        account = find_account(command.user)
        cwd = working_directory(command.cwd, account)
        size = command.terminal
        env = _default_variables(account, has_terminal=bool(size)) | command.env
        argv = command.argv
        if command.accepts_any_shell:
            argv = [*_find_shell(argv[0], env["PATH"], cwd), *argv[1:]]
        programs = [argv[0]] if "/" in argv[0] else _search_path(argv[0], env["PATH"], cwd)

        pipes: list[tuple[int, int]] = []
        report = None
        try:
            if size:
                pipes.append(os.openpty())
                _prepare_terminal(pipes[0][1], *size)
                pipes.append((os.dup(pipes[0][1]), os.dup(pipes[0][0])))
            else:
                pipes.extend(os.pipe() for _ in range(3 if command.stdin else 2))
            can_skip_fork = not size and (account.uid, account.gid, {*account.groups}) == self._identity
            for _, fd in () if can_skip_fork else pipes[:1] if size else pipes:
                os.fchown(fd, account.uid, account.gid)  # Or the command could not open /dev/stdout.
            # Each pair is a reading end and a writing end.
            stdout, *others = pipes
            stderr = None if size else others.pop(0)
            stdin = others[0] if others else None
            child_fds = {1: stdout[1], 2: (stderr or stdout)[1]} | ({0: stdin[0]} if stdin else {})
            pid = (
                _posix_spawn(programs[0], argv, env, cwd, group, child_fds)
                if can_skip_fork and programs
                else None
            )
            if not pid:
                pipes.append(report := os.pipe())
                if not (pid := os.fork()):
                    _exec(
                        programs, argv, env, cwd, command.is_in_workdir, account, group, child_fds, report[1]
                    )
        except OSError as error:
            for pipe in pipes:
                _close(*pipe)
            raise CallError("rate_limited", f"the sandbox cannot start a process: {error.strerror}") from None
        own_fds = (stdin[1] if stdin else None, stdout[0], stderr[0] if stderr else None)
        exit_status = self._exits[pid] = self._loop.create_future()
        _close(*set(child_fds.values()))
        if report and (problem := await _read_report(*report)):
            _close(*filter(None, own_fds))
            raise CallError("invalid_request", f"cannot enter the directory {cwd!r}: {problem}", field="cwd")
        return SpawnedCommand(pid, *own_fds, cwd, account.name, account.uid, exit_status)

    def expect_exit(self, pid: int, on_exit: Callable[[], None]) -> "asyncio.Future[int]":
        """Tracks a child that was forked elsewhere. `on_exit` is called even if the wait is cancelled."""
        exit_status = self._exits[pid] = self._loop.create_future()
        exit_status.add_done_callback(lambda _: on_exit())
        return asyncio.shield(exit_status)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if exit_status := self._exits.pop(ended[0], None):
                    exit_status.set_result(ended[1])


def working_directory(requested: str | None, account: Account) -> str:
    home = account.home if os.path.isdir(account.home) else "/"  # noqa: PTH112
    return os.path.join(home, requested) if requested else home  # noqa: PTH118


def _default_variables(account: Account, has_terminal: bool) -> dict[str, str]:
    own = {"HOME": account.home, "USER": account.name, "LOGNAME": account.name}
    terminal = {"TERM": "xterm-256color"} if has_terminal else {}
    # LANG is the weakest of the locale's variables, so any that the command has overrides it.
    return {"PATH": _DEFAULT_PATH, "LANG": _DEFAULT_LOCALE} | own | trust.VARIABLES | terminal


def _find_shell(wanted: str, path: str, cwd: str) -> list[str]:
    """Finds that shell anywhere in the template, or else the template's sh, or else the agent's."""
    if os.path.isfile(wanted):  # noqa: PTH113
        return [wanted]
    others = _search_path(wanted.rpartition("/")[2], path, cwd) or _search_path("sh", "/bin", cwd)
    return others[:1] or ["/.space/bin/busybox", "sh"]


async def _read_report(read_fd: int, write_fd: int) -> str:
    os.close(write_fd)
    await wait_readable(read_fd)  # Closed by exec, or written to before it.
    problem = os.read(read_fd, 1024).decode(errors="replace")
    os.close(read_fd)
    return problem


def _prepare_terminal(fd: int, columns: int, rows: int) -> None:
    set_size(fd, columns, rows)
    modes = termios.tcgetattr(fd)
    modes[0] |= _IUTF8
    termios.tcsetattr(fd, termios.TCSANOW, modes)


def _search_path(name: str, path: str, cwd: str) -> list[str]:
    candidates = (os.path.join(cwd, directory, name) for directory in path.split(":"))  # noqa: PTH118
    return [candidate for candidate in candidates if os.path.isfile(candidate)]  # noqa: PTH113


def _posix_spawn(
    program: str, argv: list[str], env: dict[str, str], cwd: str, group: Group, streams: dict[int, int]
) -> int | None:
    """Avoids a fork, most of a command's cost on gVisor. On failure the caller forks, to learn why."""

    def spawn() -> int:
        actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in streams.items()]
        with chdir(cwd):
            return os.posix_spawn(
                program, argv, env, file_actions=actions, setsid=True, setsigdef=_IGNORED_SIGNALS
            )

    with suppress(OSError, ValueError):
        return group.spawn_in(spawn)
    return None


def _exec(
    programs: list[str],
    argv: list[str],
    env: dict[str, str],
    cwd: str,
    is_in_workdir: bool,
    account: Account,
    group: Group,
    streams: dict[int, int],
    report_fd: int,
) -> NoReturn:
    failure = errno.ENOENT
    try:
        for number, fd in streams.items():
            os.dup2(fd, number)
        os.setsid()
        if streams[1] == streams[2]:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        group.enter()
        for ignored in _IGNORED_SIGNALS:
            signal.signal(ignored, signal.SIG_DFL)
        if is_in_workdir:
            _chdir(cwd, report_fd)
        os.setgroups(account.groups)
        os.setgid(account.gid)
        os.setuid(account.uid)
        if not is_in_workdir:
            _chdir(cwd, report_fd)
        for program in programs:
            try:
                os.execve(program, argv, env)
            except OSError as error:
                failure = error.errno or failure
        why = os.strerror(failure) if programs else "command not found"
        os.write(2, f"space: {argv[0][:1024]}: {why}\n".encode())
    except (OSError, ValueError) as error:
        failure = errno.EPERM
        os.write(2, f"space: cannot start the command: {error}\n".encode())
    finally:
        os._exit(127 if failure == errno.ENOENT else 126)


def _chdir(cwd: str, report_fd: int) -> None:
    try:
        os.chdir(cwd)
    except OSError as error:
        os.write(report_fd, str(error.strerror).encode())
        os._exit(1)


def _close(*fds: int) -> None:
    for fd in fds:
        os.close(fd)
