"""Turns a command into a child process."""

import asyncio
import errno
import os
import signal
from contextlib import suppress
from typing import NamedTuple, NoReturn

from space.guest import trust
from space.guest.accounts import Account, find_account
from space.guest.kernels.interface import Group
from space.guest.protocol import Message, Refusal
from space.guest.waiting import wait_readable

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Child(NamedTuple):
    pid: int
    stdout_fd: int
    stderr_fd: int
    cwd: str
    user: str
    exit_status: "asyncio.Future[int]"


class Spawner:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)

    async def spawn(self, command: Message, group: Group) -> Child:
        """A program that cannot be run is a child that exits with 126 or 127, as under a shell."""
        account = find_account(command["user"])
        cwd = _working_directory(command["cwd"], account)
        argv = command["argv"]
        env = {"PATH": _DEFAULT_PATH, "HOME": account.home, "USER": account.name, "LOGNAME": account.name}
        env |= trust.VARIABLES | command["env"]
        programs = [argv[0]] if "/" in argv[0] else _on_path(argv[0], env["PATH"], cwd)

        pipes: list[tuple[int, int]] = []
        try:
            pipes.extend(os.pipe() for _ in range(3))
            stdout, stderr, report = pipes
            for _, fd in (stdout, stderr):
                os.fchown(fd, account.uid, account.gid)  # Or the command could not open /dev/stdout.
            pid = os.fork()
        except OSError as error:
            for pipe in pipes:
                _close(*pipe)
            raise Refusal("rate_limited", f"the sandbox cannot start a process: {error.strerror}") from None
        if pid == 0:
            _become(programs, argv, env, cwd, account, group, stdout[1], stderr[1], report[1])
        exit_status = self._exits[pid] = self._loop.create_future()
        _close(stdout[1], stderr[1], report[1])

        await wait_readable(report[0])  # Closed by exec, or written to before it.
        problem = os.read(report[0], 1024).decode(errors="replace")
        os.close(report[0])
        if problem:
            _close(stdout[0], stderr[0])
            raise Refusal("invalid_request", f"cannot enter the directory {cwd!r}: {problem}", field="cwd")
        return Child(pid, stdout[0], stderr[0], cwd, account.name, exit_status)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if exit_status := self._exits.pop(ended[0], None):
                    exit_status.set_result(ended[1])


def _working_directory(asked: str | None, account: Account) -> str:
    home = account.home if os.path.isdir(account.home) else "/"  # noqa: PTH112
    return os.path.join(home, asked) if asked else home  # noqa: PTH118


def _on_path(name: str, path: str, cwd: str) -> list[str]:
    candidates = (os.path.join(cwd, directory, name) for directory in path.split(":"))  # noqa: PTH118
    return [candidate for candidate in candidates if os.path.isfile(candidate)]  # noqa: PTH113


def _become(
    programs: list[str],
    argv: list[str],
    env: dict[str, str],
    cwd: str,
    account: Account,
    group: Group,
    stdout_fd: int,
    stderr_fd: int,
    report_fd: int,
) -> NoReturn:
    failure = errno.ENOENT
    try:
        os.dup2(stdout_fd, 1)
        os.dup2(stderr_fd, 2)
        os.setsid()
        group.enter()
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that.
            signal.signal(ignored, signal.SIG_DFL)
        os.setgroups(account.groups)
        os.setgid(account.gid)
        os.setuid(account.uid)
        try:
            os.chdir(cwd)
        except OSError as error:
            os.write(report_fd, str(error.strerror).encode())
            os._exit(1)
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


def _close(*fds: int) -> None:
    for fd in fds:
        os.close(fd)
