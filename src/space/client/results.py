"""What a command gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

from space.model.errors import SpaceError
from space.model.text import printable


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


@dataclass(frozen=True)
class Result:
    exit_code: int
    """128 plus the signal's number if one ended it; 127 if there was no such program."""
    status: str
    """`exited`, `signaled` or `timed_out`."""
    reason: str | None
    """`out_of_memory`, if that is why it was killed."""
    truncated: bool
    """Whether any output is missing."""
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    def check(self) -> Self:
        """Raises CommandFailed unless the exit code is 0."""
        if self.exit_code:
            raise CommandFailed(self)
        return self


class CommandFailed(SpaceError):
    code, retryable = "command_failed", False

    def __init__(self, result: Result) -> None:
        tail = printable(result.stderr_bytes[-500:].decode(errors="replace").strip())
        super().__init__(f"exit code {result.exit_code} ({result.reason or result.status}): {tail}")
        self.result = result

    def __reduce__(self) -> tuple[type[Self], tuple[Result]]:
        return type(self), (self.result,)
