"""Turns a command into a child process."""

import asyncio
import os
import signal
import termios
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from itertools import chain
from typing import NamedTuple, Protocol

from space.guest import variables
from space.guest.accounts import Account, expand_home, find_account
from space.guest.kernels.interface import Group, GuestKernel
from space.guest.process.input import set_size
from space.guest.process.launch import BUSYBOX, ROOT_GROUPS, DirectoryError, Launch, launch, search_path
from space.guest.process.launchers import Child, Launchers
from space.guest.protocol import CallError, SpawnRequest

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_DEFAULT_LOCALE = "C.UTF-8"
_IUTF8 = 0o40000  # From <termios.h>.


class Control(Protocol):
    """Stops a command whose process must outlive it."""

    async def kill(self) -> None: ...

    async def signal(self, number: int) -> None: ...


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
    control: Control | None = None


Spawn = Callable[[SpawnRequest, Group], Awaitable[SpawnedCommand]]


class _Streams(NamedTuple):
    stdin_fd: int | None
    stdout_fd: int
    stderr_fd: int | None
    child_fds: list[int]
    """The other ends, in the order that `launch` takes them."""


class Spawner:
    def __init__(self, kernel: GuestKernel) -> None:
        self._kernel = kernel
        self._launchers = Launchers(kernel)
        self._loop = asyncio.get_running_loop()
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
        os.setgroups(ROOT_GROUPS)

    async def spawn(self, command: SpawnRequest, group: Group) -> SpawnedCommand:
        account = find_account(command.user)
        home = command.env.get("HOME") or account.home
        cwd = working_directory(command.cwd and expand_home(command.cwd, home), account)
        size = command.terminal
        env = _default_variables(account, has_terminal=bool(size)) | command.env
        argv = command.argv
        if command.accepts_any_shell:
            argv = [*find_shell(argv[0], env, cwd), *argv[1:]]

        try:
            with ExitStack() as ours, ExitStack() as theirs:
                streams = (
                    _open_terminal(size, ours, theirs) if size else _open_pipes(command.stdin, ours, theirs)
                )
                if account.uid or account.gid or size:
                    for fd in set(streams.child_fds):  # Or the command could not open /dev/stdout.
                        os.fchown(fd, account.uid, account.gid)
                request = Launch(
                    argv,
                    env,
                    cwd,
                    command.is_in_workdir,
                    account.uid,
                    account.gid,
                    account.groups,
                    terminal=os.ttyname(streams.child_fds[0]) if size else None,
                )
                child = await self._launch(request, streams.child_fds, group)
                ours.pop_all()
        except DirectoryError as error:
            problem = f"cannot enter the directory {cwd!r}: {error.strerror}"
            raise CallError("invalid_request", problem, field="cwd") from None
        except OSError as error:
            raise CallError("rate_limited", f"the sandbox cannot start a process: {error.strerror}") from None
        return SpawnedCommand(
            child.pid,
            streams.stdin_fd,
            streams.stdout_fd,
            streams.stderr_fd,
            cwd,
            account.name,
            account.uid,
            child.exit_status,
        )

    def expect_exit(self, pid: int, on_exit: Callable[[], None]) -> None:
        """Tracks a child that was forked elsewhere."""
        self.exit_status(pid).add_done_callback(lambda _: on_exit())

    def exit_status(self, pid: int) -> "asyncio.Future[int]":
        """Tracks a child that has been started since the event loop last ran."""
        self._exits[pid] = self._loop.create_future()
        return self._exits[pid]

    async def _launch(self, command: Launch, streams: list[int], group: Group) -> Child:
        if command.uid or not self._kernel.agent_may_enter_groups:
            return await self._launchers.launch(command, streams, group)
        pid = launch(command, streams, group)
        return Child(pid, self.exit_status(pid))

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = changed
                if not os.WIFSTOPPED(status):
                    self._kernel.launcher_pids.discard(pid)
                    if exit_status := self._exits.pop(pid, None):
                        exit_status.set_result(status)
                elif pid in self._kernel.launcher_pids:
                    os.kill(pid, signal.SIGCONT)


def working_directory(requested: str | None, account: Account) -> str:
    if requested and requested.startswith("/"):
        return requested
    home = account.home if os.path.isdir(account.home) else "/"  # noqa: PTH112
    return os.path.join(home, requested) if requested else home  # noqa: PTH118


def _default_variables(account: Account, has_terminal: bool) -> dict[str, str]:
    own = {"HOME": account.home, "USER": account.name, "LOGNAME": account.name}
    terminal = {"TERM": "xterm-256color"} if has_terminal else {}
    # LANG is the weakest of the locale's variables, so any that the command has overrides it.
    return {"PATH": _DEFAULT_PATH, "LANG": _DEFAULT_LOCALE} | own | variables.for_commands() | terminal


def find_shell(wanted: str, env: dict[str, str], cwd: str) -> list[str]:
    """Finds that shell anywhere in the template, or else the template's sh, or else the agent's."""
    if os.path.isfile(wanted):  # noqa: PTH113
        return [wanted]
    elsewhere = search_path(wanted.rpartition("/")[2], env.get("PATH", _DEFAULT_PATH), cwd)
    other = next(chain(elsewhere, search_path("sh", "/bin", cwd)), None)
    return [other] if other else [BUSYBOX, "sh"]


def _open_pipes(has_stdin: bool, ours: ExitStack, theirs: ExitStack) -> _Streams:
    """The two stacks close the agent's ends and the child's."""
    stdout, child_stdout = _closing(os.pipe(), ours, theirs)
    stderr, child_stderr = _closing(os.pipe(), ours, theirs)
    if not has_stdin:
        return _Streams(None, stdout, stderr, [child_stdout, child_stderr])
    child_stdin, stdin = _closing(os.pipe(), theirs, ours)
    return _Streams(stdin, stdout, stderr, [child_stdout, child_stderr, child_stdin])


def _open_terminal(size: list[int], ours: ExitStack, theirs: ExitStack) -> _Streams:
    output, terminal = _closing(os.openpty(), ours, theirs)
    ours.callback(os.close, keyboard := os.dup(output))
    set_size(terminal, *size)
    modes = termios.tcgetattr(terminal)
    modes[0] |= _IUTF8
    termios.tcsetattr(terminal, termios.TCSANOW, modes)
    return _Streams(keyboard, output, None, [terminal, terminal])


def _closing(fds: tuple[int, int], first: ExitStack, second: ExitStack) -> tuple[int, int]:
    first.callback(os.close, fds[0])
    second.callback(os.close, fds[1])
    return fds
