"""What a command gives back."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from space.model.errors import SpaceError
from space.model.text import printable

_SHOWN_BYTES = 1000


@dataclass(frozen=True)
class ProcessInfo:
    id: str
    pid: int
    command: list[str]
    cwd: str
    user: str

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        return cls(body["process_id"], body["pid"], body["command"], body["cwd"], body["user"])


@dataclass(frozen=True)
class Output:
    stream: Literal["stdout", "stderr"]
    data: bytes


class _Streams:
    stdout_bytes: bytes
    stderr_bytes: bytes

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    def __repr__(self) -> str:
        """Shows the start and the end of long output."""
        shown = (
            f"{name.removesuffix('_bytes')}={_excerpt(value) if isinstance(value, bytes) else repr(value)}"
            for name, value in vars(self).items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, repr=False)
class OutputSoFar(_Streams):
    next_offset: int
    """Pass it to `output` to get only what comes after this."""
    truncated: bool
    """Whether any output is missing."""
    stdout_bytes: bytes
    stderr_bytes: bytes


@dataclass(frozen=True, repr=False)
class Result(_Streams):
    exit_code: int
    """128 plus the signal's number if one ended it; 127 if there was no such program."""
    status: str
    """`exited`, `signaled` or `timed_out`."""
    reason: str | None
    """`out_of_memory`, if that is why it was killed."""
    truncated: bool
    """Whether any output is missing."""
    stdout_bytes: bytes
    stderr_bytes: bytes

    def check(self) -> Self:
        """Raises CommandFailed unless the exit code is 0. After a timeout, that is a CommandTimedOut."""
        if self.status == "timed_out":
            raise CommandTimedOut(self)
        if self.exit_code:
            raise CommandFailed(self)
        return self


class CommandFailed(SpaceError):
    code, retryable = "command_failed", False

    def __init__(self, result: Result) -> None:
        last_bytes = (result.stderr_bytes or result.stdout_bytes)[-500:]
        tail = printable(last_bytes.decode(errors="replace").strip())
        super().__init__(self._summary(result) + (f": {tail}" if tail else ""))
        self.result = result

    def __reduce__(self) -> tuple[type[Self], tuple[Result]]:
        return type(self), (self.result,)

    def _summary(self, result: Result) -> str:
        return f"exit code {result.exit_code} ({result.reason or result.status})"


class CommandTimedOut(CommandFailed):
    """The command's own `timeout` ended it."""

    code = "command_timed_out"

    def _summary(self, result: Result) -> str:
        return "the command timed out, and was killed"


class WaitTimedOut(SpaceError, TimeoutError):
    """The `timeout` of a `wait` has passed. The command runs on."""

    code = "wait_timed_out"


def _excerpt(data: bytes) -> str:
    if len(data) <= 2 * _SHOWN_BYTES:
        return repr(data.decode(errors="replace"))
    head, tail = (part.decode(errors="replace") for part in (data[:_SHOWN_BYTES], data[-_SHOWN_BYTES:]))
    return f"{head!r} ... {len(data) - 2 * _SHOWN_BYTES} more bytes ... {tail!r}"
