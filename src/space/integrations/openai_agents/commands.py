"""Commands that the model reads in steps. The sandbox keeps their output, so they survive a resume."""

import asyncio
import codecs
from contextlib import suppress
from dataclasses import dataclass

from agents.sandbox.errors import PtySessionNotFoundError
from agents.sandbox.session.pty_types import (
    PTY_PROCESSES_MAX,
    PtyExecUpdate,
    allocate_pty_process_id,
    truncate_text_by_tokens,
)

from space import AsyncProcess, AsyncSandbox, Conflict, NotFound, WaitTimedOut
from space.client.options import CommandOptions
from space.integrations.openai_agents.state import RunningCommand, SpaceSandboxSessionState

MAX_UPDATE_BYTES = 1024 * 1024
_INPUT_TIMEOUT_S = 30
# One stream keeps the order of standard output and standard error.
_WITH_ONE_STREAM = ("sh", "-c", 'exec "$@" 2>&1', "sh")


@dataclass(frozen=True)
class Commands:
    """Keeps `state.commands`, with the most recently used last."""

    _sandbox: AsyncSandbox
    _state: SpaceSandboxSessionState
    _reading: asyncio.Lock

    async def start(self, argv: list[str], options: CommandOptions) -> int:
        """Returns the command's session id. At the SDK's limit, it first ends the least recently used."""
        if len(known := self._state.commands) >= PTY_PROCESSES_MAX:
            running = {process.id for process in await self._sandbox.processes()}
            await self.terminate(min(known, key=lambda each: known[each].process_id in running))
        process = await self._sandbox.spawn([*_WITH_ONE_STREAM, *argv], **options)
        session_id = allocate_pty_process_id(set(self._state.commands))
        self._set(session_id, RunningCommand(process_id=process.id, has_terminal=bool(options.get("pty"))))
        await process.detach()
        return session_id

    async def advance(
        self, session_id: int, chars: str, yield_ms: int, max_tokens: int | None
    ) -> PtyExecUpdate:
        """Types `chars`, waits for the command's end for at most `yield_ms`, and returns its new output."""
        command = self._get(session_id)
        if chars and not command.has_terminal:
            raise RuntimeError("stdin is not available for this process")  # The shell tool knows these words.
        process = self._sandbox.process(command.process_id)
        notice = await _type(process, chars) if chars else ""
        with suppress(WaitTimedOut, NotFound):  # The read reports a command that was lost.
            await process.wait(yield_ms / 1000)
        async with self._reading:
            try:
                text, offset, exit_code = await _read(process, self._get(session_id).offset)
            except NotFound as error:
                await self._sandbox.info()  # Raises if it is the sandbox that is gone.
                self._set(session_id, None)
                raise PtySessionNotFoundError(session_id=session_id, cause=error) from error
            is_running = exit_code is None
            self._set(session_id, command.model_copy(update={"offset": offset}) if is_running else None)
        text, original_tokens = truncate_text_by_tokens(notice + text, max_tokens)
        return PtyExecUpdate(session_id if is_running else None, text.encode(), exit_code, original_tokens)

    async def terminate(self, session_id: int) -> None:
        if command := self._state.commands.get(session_id):
            self._set(session_id, None)
            with suppress(NotFound, Conflict):  # It has ended.
                await self._sandbox.process(command.process_id).kill()

    def _get(self, session_id: int) -> RunningCommand:
        if not (command := self._state.commands.get(session_id)):
            raise PtySessionNotFoundError(session_id=session_id)
        return command

    def _set(self, session_id: int, command: RunningCommand | None) -> None:
        """Replaces the dictionary, since copies of a state share it."""
        others = {key: value for key, value in self._state.commands.items() if key != session_id}
        self._state.commands = others | ({session_id: command} if command else {})


async def _type(process: AsyncProcess, chars: str) -> str:
    """Returns a notice for the model if the command did not take it all."""
    try:
        with suppress(NotFound, Conflict):  # It has ended, which the read reports.
            async with asyncio.timeout(_INPUT_TIMEOUT_S):
                await process.write(chars)
    except TimeoutError:
        return f"[the command did not read all of the input within {_INPUT_TIMEOUT_S} s]\n"
    finally:
        await process.detach()
    return ""


async def _read(process: AsyncProcess, offset: int) -> tuple[str, int, int | None]:
    """Returns the output from `offset` on, the offset after it, and the exit code."""
    info = await process.info()  # First, so that with an exit code there is all of the output.
    is_skipping = info.output_bytes - offset > MAX_UPDATE_BYTES
    output = await process.output(-MAX_UPDATE_BYTES if is_skipping else offset)
    data = output.stdout_bytes + output.stderr_bytes
    # A character that is cut off is left for the next read.
    text, used = codecs.utf_8_decode(data, "replace", info.state != "running")
    if is_skipping or output.truncated:
        text = f"[some output was skipped]\n{text}"
    if info.state == "lost":
        return f"{text}[the command was lost, since its sandbox was restarted]\n", output.next_offset, 1
    return text, output.next_offset - (len(data) - used), info.exit_code
