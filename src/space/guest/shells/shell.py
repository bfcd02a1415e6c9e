"""One shell process, and the lines that the agent exchanges with it.

The shell is interactive, though it has no terminal. Only then does it survive a syntax error or an unset
variable, and abandon a loop at SIGINT. Its standard input and output carry only the agent's lines and the
reports of `hooks.sh`. A call's text comes from a file, and its streams are named pipes.
"""

import asyncio
import fcntl
import os
import signal
import termios
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

from space.guest.kernels.interface import Group, signal_all
from space.guest.process.spawn import SpawnedCommand, Spawner, find_shell
from space.guest.protocol import BASH, MAX_CHUNK_BYTES, CallError, Message, SpawnRequest

# Waits are counted in steps, since a clock can jump by however long the sandbox was suspended.
STEP_S = 0.05
REPLY_STEPS = 600
GRACE_STEPS = 100
"""How long a shell has to abandon a call, or to run its EXIT trap."""

_HOOKS = Path(__file__).with_name("hooks.sh")
_BASH_OPTIONS = ["--norc", "--noediting", "+o", "history"]
_MAX_REPORT_BYTES = 64


class Expected(NamedTuple):
    token: str
    number: "asyncio.Future[int]"
    """What the shell reports with that token."""


class Shell:
    def __init__(self, name: str, child: SpawnedCommand, home: Group, directory: Path) -> None:
        """`home` is its group between calls, and `directory` is for its files."""
        assert child.stdin_fd is not None
        self.name = name
        self.child = child
        self.home = home
        self.directory = directory
        self.is_bash = False
        self.last_exit_code = 0
        self.ending: str | None = None
        """Why it has ended, or is about to."""
        self.turns: deque[asyncio.Future[int]] = deque()
        """One for each unfinished call. The first is done, and is the running call's."""
        self._opened_at = time.time()
        self._loop = asyncio.get_running_loop()
        self._lines = os.fdopen(child.stdin_fd, "wb", 0)
        self._expected: Expected | None = None
        self._partial_line = b""
        for fd in (child.stdin_fd, child.stdout_fd):
            os.set_blocking(fd, False)
        self._loop.add_reader(child.stdout_fd, self._read_reports)

    @classmethod
    async def spawn(
        cls, name: str, options: SpawnRequest, spawner: Spawner, home: Group, directory: Path
    ) -> Self:
        argv = find_shell(BASH, options.env, "/")
        argv += [*(_BASH_OPTIONS if argv[0].endswith("/bash") else []), "+m", "-i"]
        return cls(name, await spawner.spawn(replace(options, argv=argv, stdin=True), home), home, directory)

    @property
    def has_exited(self) -> bool:
        return self.child.exit_status.done()

    async def load_hooks(self) -> None:
        """Raises CallError if the program does not work as a shell."""
        assert self.child.stderr_fd is not None
        with os.fdopen(self.child.stderr_fd, "rb", 0) as errors:
            self.directory.mkdir(0o711, parents=True)
            for name in ("command", "traps", "options", "scratch"):
                (self.directory / name).touch(0o600)
                os.chown(self.directory / name, self.child.uid, -1)
            ready = self.expect()
            self.send(f"__space_directory={self.directory}; . {_HOOKS}")
            self.send(f'__space_report {ready.token} "${{#BASH_VERSION}}"')
            if not await self.wait_reply(ready):
                os.set_blocking(errors.fileno(), False)
                said = (errors.read(400) or b"").decode(errors="replace").strip()
                raise CallError("failed_precondition", f"the shell did not start: {said or self.ending}")
        self.is_bash = bool(ready.number.result())

    def describe(self) -> Message:
        return {
            "type": "shell",
            "name": self.name,
            "pid": self.child.pid,
            "user": self.child.user,
            "is_bash": self.is_bash,
            "is_busy": bool(self.turns),
            "opened_at": self._opened_at,
            "ending": self.ending,
        }

    def working_directory(self) -> str:
        with suppress(OSError):
            return os.fsencode(Path(f"/proc/{self.child.pid}/cwd").readlink()).decode(errors="replace")
        return self.child.cwd

    def expect(self) -> Expected:
        """From now on, reports with an earlier token are ignored."""
        # Digits, so that the rest of a line that a signal has cut names no program.
        self._expected = Expected(str(int.from_bytes(os.urandom(6)) + 2**48), self._loop.create_future())
        return self._expected

    def send(self, line: str) -> None:
        """A shell that has gone, or whose pipe is full, is noticed by its silence."""
        with suppress(OSError, ValueError):
            self._lines.write(f"{line}\n".encode())

    def repeat(self, line: str) -> None:
        """Sends a line that an interrupted shell may have dropped, unless it has yet to read the last."""
        with suppress(OSError, ValueError):
            if not any(fcntl.ioctl(self._lines, termios.FIONREAD, bytes(4))):
                self.send(line)

    async def wait(self, *events: "asyncio.Future[int]", timeout_s: float | None = None) -> bool:
        """Returns whether any of them has happened, or the shell has exited."""
        waited = [*events, self.child.exit_status]
        if not any(each.done() for each in waited):
            await asyncio.wait(waited, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        return any(each.done() for each in waited)

    async def wait_reply(self, expected: Expected, repeated_line: str | None = None) -> bool:
        """Returns False once the shell has ended. It kills one that does not reply."""
        for _ in range(REPLY_STEPS):
            if repeated_line:
                self.repeat(repeated_line)
            if await self.wait(expected.number, timeout_s=STEP_S):
                break
            self.signal(signal.SIGCONT)
        else:
            await self.kill("it was killed because it stopped responding")
        if not expected.number.done():
            self.note_exit(self.home)
        return expected.number.done()

    def signal(self, number: int) -> None:
        if not self.has_exited:
            signal_all([self.child.pid], number)

    async def kill(self, why: str) -> None:
        self.ending = self.ending or why
        self.signal(signal.SIGKILL)
        await self.wait()

    async def close(self) -> None:
        """Lets it exit as at the end of a script, so that its EXIT trap runs."""
        self._lines.close()
        for _ in range(GRACE_STEPS):
            if await self.wait(timeout_s=STEP_S):
                return
        await self.kill("it was closed")

    def note_exit(self, group: Group) -> None:
        """Records why it has exited. `group` is the one that it was in."""
        code = os.waitstatus_to_exitcode(self.child.exit_status.result())
        if code >= 0:
            why = f"it exited with code {code}, as after `exec`, `exit` or some errors under `set -e`"
        elif -code == signal.SIGKILL and group.ran_out_of_memory():
            why = "it was killed when the sandbox ran out of memory"
        else:
            why = f"it was killed by signal {-code}"
        self.ending = self.ending or why

    def refusal(self) -> str:
        return (
            f"the shell {self.name!r} has ended: {self.ending}. "
            "Its variables and working directory are lost; open a new shell"
        )

    async def clean_up(self) -> None:
        """Called once it has exited, and its calls have ended."""
        self.note_exit(self.home)
        self._lines.close()
        self._loop.remove_reader(self.child.stdout_fd)
        os.close(self.child.stdout_fd)
        with suppress(OSError):
            for path in self.directory.iterdir():
                path.unlink()
            self.directory.rmdir()
        await self.home.kill()
        self.home.release()

    def _read_reports(self) -> None:
        """Skips whatever else it prints between calls, such as BusyBox's prompts."""
        with suppress(BlockingIOError):
            if not (data := os.read(self.child.stdout_fd, MAX_CHUNK_BYTES)):
                self._loop.remove_reader(self.child.stdout_fd)
            lines, _, rest = (self._partial_line + data).rpartition(b"\n")
            self._partial_line = rest[-_MAX_REPORT_BYTES:]
            if (expected := self._expected) and not expected.number.done():
                number = lines.partition(f"{expected.token} ".encode())[2].partition(b"\n")[0]
                if number.isdigit() and len(number) <= 3:
                    expected.number.set_result(int(number) % 256)
