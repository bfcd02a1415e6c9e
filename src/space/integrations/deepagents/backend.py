"""Adds commands to the file tools, which makes a deepagents sandbox backend."""

import asyncio
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING

import deepagents
from deepagents.backends.protocol import ExecuteResponse, SandboxBackendProtocol

from space import InvalidRequest, Process, Result, Sandbox, SpaceError
from space.model.limits import MIB
from space.tasks import in_background

if TYPE_CHECKING or not deepagents.__version__.startswith("0.6."):
    from space.integrations.deepagents.files_0_7 import SandboxFiles
else:
    from space.integrations.deepagents.files_0_6 import SandboxFiles

_KEPT_BYTES = MIB
"""Of each end of a command's output."""
_TIMED_OUT, _CANNOT_RUN = 124, 126  # The exit codes of timeout(1).


class SpaceSandbox(SandboxFiles, SandboxBackendProtocol):
    """An agent's `execute` and file tools, in a sandbox that the caller creates and deletes."""

    def __init__(
        self, sandbox: Sandbox, *, cwd: str | None = None, user: str | None = None, timeout: int = 30 * 60
    ) -> None:
        """`cwd` and `user` default to the template's. `timeout` is in seconds, and 0 is none."""
        if not isinstance(sandbox, Sandbox):
            raise TypeError(f"expected a space.Sandbox, also for async agents, not {type(sandbox).__name__}")
        super().__init__(sandbox.files.as_user(user), cwd)
        self.sandbox = sandbox
        self._user = user
        self._timeout_s = timeout

    @property
    def id(self) -> str:
        return self.sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        timeout_s = self._timeout_s if timeout is None else timeout
        starting = in_background(lambda: self._start(command, timeout_s))
        try:
            return _response(starting, timeout_s)
        except KeyboardInterrupt:
            _kill(starting)
            raise

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:  # noqa: ASYNC109
        # Not in the loop's few threads, where long commands would hold up file calls and their own kill.
        timeout_s = self._timeout_s if timeout is None else timeout
        starting = in_background(lambda: self._start(command, timeout_s))
        try:
            return await asyncio.wrap_future(in_background(lambda: _response(starting, timeout_s)))
        except asyncio.CancelledError:
            await asyncio.wrap_future(in_background(lambda: _kill(starting)))
            raise

    def _start(self, command: str, timeout_s: int) -> Process:
        # One pipe keeps the two streams in order. On the same line, so that the shell's line numbers hold.
        script = f"exec 2>&1; {command}"
        return self.sandbox.stream(script, cwd=self._cwd, user=self._user, timeout=timeout_s or None)


def _kill(starting: Future[Process]) -> None:
    with suppress(SpaceError):
        starting.result().kill()


def _response(starting: Future[Process], timeout_s: int) -> ExecuteResponse:
    try:
        process = starting.result()
    except InvalidRequest as error:  # Such as a command that is too long, which the model can mend.
        return ExecuteResponse(f"Error: {error.message}", _CANNOT_RUN)
    output, is_cut = _read_ends(process)
    result = process.wait()
    if note := _cause_of_end(result, timeout_s):
        output += "\n" * bool(output and not output.endswith("\n")) + note
    exit_code = _TIMED_OUT if result.status == "timed_out" else result.exit_code
    return ExecuteResponse(output, exit_code, truncated=is_cut or result.truncated)


def _read_ends(process: Process) -> tuple[str, bool]:
    """Returns the output, or the start and the end of a long one, and whether it was cut."""
    kept, dropped = bytearray(), 0
    for output in process:
        kept += output.data
        if (excess := len(kept) - 2 * _KEPT_BYTES) > 0:
            del kept[_KEPT_BYTES : _KEPT_BYTES + excess]
            dropped += excess
    if dropped:
        kept[_KEPT_BYTES:_KEPT_BYTES] = f"\n[{dropped} bytes left out]\n".encode()
    return kept.decode(errors="replace"), bool(dropped)


def _cause_of_end(result: Result, timeout_s: int) -> str | None:
    if result.status == "timed_out":
        return f"Error: the command timed out after {timeout_s} s, and was killed."
    if result.reason == "out_of_memory":
        return "Error: the sandbox ran out of memory, and the command was killed."
    return None
