"""What the SDK takes and returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta
from os import PathLike, fspath
from typing import Any, Literal, Self, TypedDict

from space.model.errors import SpaceError
from space.model.text import printable

Argv = str | Sequence[str | PathLike[str]]
"""A string runs under `/bin/sh -c`; a sequence runs as it is."""
Duration = float | str | timedelta
"""Seconds, or a duration such as `5m`."""
Metadata = Mapping[str, str | int | bool]


class SandboxOptions(TypedDict, total=False):
    image: str | None
    """A container image, in place of a template. It is imported at first use, and its CMD is not run."""
    pull: Literal["missing", "always", "never"] | None
    """When to ask the registry for `image`. By default `missing`; `always` follows a tag that has moved."""
    logins: Mapping[str, tuple[str, str]] | None
    """A user and a password for the registry of `image`, by the registry's host."""
    name: str | None
    runtime: str | None
    vcpu: int | None
    memory_mib: int | None
    disk_mib: int | None
    env: Mapping[str, str] | None
    metadata: Metadata | None
    network_policy: Mapping[str, Any] | None
    """From `space.policy`, or as the API has it. By default the template's, or else no network."""
    snapshot: str | None
    """A snapshot's id, to run on from; it decides the template, the runtime and the size."""
    idle_timeout: Duration | None
    """By default 6 hours. If it is given, using a suspended sandbox also wakes it."""
    idle_action: Literal["pause", "suspend", "delete"] | None
    auto_lifecycle: Mapping[str, Any] | None
    max_lifetime: Duration | None
    """It is deleted after this long, even if it is busy."""
    queue_timeout: Duration | None
    """How long it may wait for room on a full host."""
    volumes: Mapping[str, str] | None
    """For each path, a volume's name; with `:ro` after it, to read it only."""
    on_build_log: Callable[[str], object] | None
    """Gets the log of a stock template's build or an image's import. By default it goes to standard error."""


class CommandOptions(TypedDict, total=False):
    cwd: str | PathLike[str] | None
    env: Mapping[str, str] | None
    user: str | None
    timeout: float | str | None
    """Seconds, or a duration such as `5m`. When it is up, the command and all its children are killed."""
    stdin: bool | None
    """Whether it reads what `write` sends. Otherwise its input is empty."""
    pty: bool | tuple[int, int] | None
    """Runs it on a terminal of these columns and rows; True for 80 and 24. All its output is `stdout`."""


def fields_of(kind: type[Any], body: dict[str, Any], *times: str) -> dict[str, Any]:
    """Picks a dataclass's fields from a response. `times` names the timestamps to parse, unless null."""
    parsed = {name: body[name] and datetime.fromisoformat(body[name]) for name in times}
    return {each.name: body[each.name] for each in fields(kind)} | parsed


def to_argv(argv: Argv) -> list[str]:
    return ["/bin/sh", "-c", argv] if isinstance(argv, str) else [fspath(word) for word in argv]


@dataclass(frozen=True)
class SandboxInfo:
    id: str
    name: str | None
    state: str
    failure: str | None
    template: str
    template_digest: str
    runtime: str
    isolation: str
    environment: str
    resources: dict[str, int | None]
    metadata: dict[str, str | int | bool]
    created_at: datetime
    expires_at: datetime | None = None
    """When its idle policy or its lifetime next acts, if it is not used."""
    node: str | None = None

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        same = ("id", "name", "state", "template", "template_digest", "runtime", "isolation", "environment")
        state, message = body["state"], body["conditions"][0]["message"]
        is_paused_by_host = state == "paused" and message != "the sandbox is paused"
        return cls(
            **{name: body[name] for name in (*same, "resources", "metadata")},
            failure=message if state in ("failed", "stopped") or is_paused_by_host else None,
            expires_at=datetime.fromisoformat(body["expires_at"]) if body["expires_at"] else None,
            created_at=datetime.fromisoformat(body["created_at"]),
            node=body["node"],
        )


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
