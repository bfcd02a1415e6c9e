"""One call to a shell, from its wait for the earlier calls to its exit code.

The shell is in the call's group while the call runs. So a kill ends only what this call has started, and the
call's background jobs stay behind in its group, as those of any command do.
"""

import asyncio
import signal
from contextlib import suppress
from pathlib import Path

from space.guest.kernels.interface import Group, signal_all
from space.guest.shells.fifos import Fifos
from space.guest.shells.shell import GRACE_STEPS, STEP_S, Expected, Shell

# These would end a command's own shell, so they end the call.
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_NOT_RUN = 126 << 8


class ShellCall:
    def __init__(self, shell: Shell, text: str, group: Group, has_stdin: bool) -> None:
        """Takes its place behind the shell's other calls."""
        self.fifos = Fifos(shell.directory / group.name, shell.child.uid, has_stdin)
        loop = asyncio.get_running_loop()
        self.exit_status: asyncio.Future[int] = loop.create_future()
        self._shell = shell
        self._text = text
        self._group = group
        self._turn: asyncio.Future[int] = loop.create_future()
        self._begun: asyncio.Future[int] = loop.create_future()
        self._killed: asyncio.Future[int] = loop.create_future()
        self._interrupted: asyncio.Future[int] = loop.create_future()
        self._end: Expected | None = None
        """Set once the shell has begun the call."""
        shell.turns.append(self._turn)
        if len(shell.turns) == 1:
            self._turn.set_result(0)

    async def run(self) -> None:
        turns, status = self._shell.turns, _NOT_RUN
        try:
            if not self._turn.done():
                await asyncio.wait([self._turn, self._killed], return_when=asyncio.FIRST_COMPLETED)
            if self._killed.done():
                self.fifos.write_note("the command did not start: the shell was busy with an earlier one")
                status = self._ending_signal
            elif self._shell.ending or self._shell.has_exited:
                await self._refuse()
            else:
                status = await self._execute()
        except OSError as error:
            self.fifos.write_note(f"the command did not start: {error.strerror}")
        finally:
            self.fifos.release()
            turns.remove(self._turn)
            if turns and not turns[0].done():
                turns[0].set_result(0)
            self.exit_status.set_result(status)

    async def kill(self) -> None:
        self._stop(signal.SIGKILL)
        await asyncio.shield(self.exit_status)

    async def signal(self, number: int) -> None:
        """Signals the call's processes, but not the shell."""
        if number == signal.SIGKILL or (number in _ENDING_SIGNALS and not self._turn.done()):
            self._stop(number)
            return
        if self._turn.done():
            await self._shell.wait(self._begun, self.exit_status)
        if self._end and not self._end.number.done():
            if number in _ENDING_SIGNALS:
                if not self._interrupted.done():
                    self._interrupted.set_result(number)
                await self._interrupt(self._end)
            self._signal_children(number)

    @property
    def _ending_signal(self) -> int:
        return next((each.result() for each in (self._killed, self._interrupted) if each.done()), 0)

    def _stop(self, number: int) -> None:
        if not self._killed.done():
            self._killed.set_result(number)

    async def _refuse(self) -> None:
        if self._shell.has_exited:
            self._shell.note_exit(self._shell.home)
        self.fifos.write_note(f"the command did not start: {self._shell.refusal()}")

    async def _execute(self) -> int:
        shell = self._shell
        (script := shell.directory / "command").write_bytes(self._text.encode())
        with suppress(ProcessLookupError):
            self._group.adopt(shell.child.pid)
        try:
            if not await self._begin(script):
                await self._refuse()
                return _NOT_RUN
            end = await self._wait_end()
        finally:
            with suppress(OSError):
                if not shell.has_exited:
                    shell.home.adopt(shell.child.pid)
        if self._killed.done():
            await self._group.kill()
        if not end.number.done():
            shell.note_exit(self._group)
            return self._ending_signal or shell.child.exit_status.result()
        shell.last_exit_code = 128 + self._ending_signal if self._ending_signal else end.number.result()
        return self._ending_signal or end.number.result() << 8

    async def _begin(self, script: Path) -> bool:
        shell, begun = self._shell, self._shell.expect()
        # `&& :` keeps the failure of `.` itself from `set -e` and from an ERR trap. It would also turn those
        # off inside the script, but for `builtin`. The backslashes pass over aliases.
        source = r"\builtin ." if shell.is_bash else r"\command ."
        self.fifos.keep_input_openable()
        shell.send(
            rf"{{ __space_begin {begun.token} {shell.last_exit_code} && \:; "
            rf"{source} {script} {self.fifos.redirections} && \:; }} <{self.fifos.input_path}"
        )
        return await shell.wait_reply(begun)

    async def _wait_end(self) -> Expected:
        shell = self._shell
        # A line of its own, and only now: a shell that abandons a command drops all that it has read ahead.
        end = self._end = shell.expect()
        self._begun.set_result(0)
        shell.send(_end_line(end))
        await shell.wait(end.number, self._killed, self._interrupted)
        while not await shell.wait(end.number, self._killed, timeout_s=STEP_S):
            shell.repeat(_end_line(end))
        for _ in range(GRACE_STEPS):
            if end.number.done() or shell.has_exited:
                break
            if await self._interrupt(end):
                self._signal_children(signal.SIGKILL)
            shell.repeat(_end_line(end))
            await shell.wait(end.number, timeout_s=STEP_S)
        if not (end.number.done() or shell.has_exited):
            await shell.kill("it was killed because it did not stop a command, as after `exec`")
        if self._ending_signal and not shell.has_exited:  # No signal may be left over for the next call.
            settled = shell.expect()
            await shell.wait_reply(settled, _end_line(settled))
        return end

    async def _interrupt(self, end: Expected) -> bool:
        """Has the shell abandon the call, at the latest when its foreground process ends.

        Returns whether it knows by now. If its children died first, it would run `rm -r "$(slow)/"` with what
        `slow` had printed. Bash runs a trap there only if the signal finds it already waiting for that.
        """
        shell = self._shell
        shell.signal(signal.SIGCONT)
        for attempt in range(10):
            was_waiting = not _is_runnable(shell.child.pid)
            shell.signal(signal.SIGURG)
            if not shell.is_bash and not attempt:  # The others run no trap before such a command.
                shell.signal(signal.SIGINT)
            if await shell.wait(end.number, timeout_s=STEP_S / 10):
                return True
            if was_waiting and not _is_runnable(shell.child.pid):
                return True
        return False

    def _signal_children(self, number: int) -> None:
        signal_all(set(self._group.members()) - {self._shell.child.pid}, number)


def _end_line(end: Expected) -> str:
    return f"__space_end {end.token}"


def _is_runnable(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"R")
    return False
