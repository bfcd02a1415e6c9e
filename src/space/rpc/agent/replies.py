"""Every reply that an agent may send. Root in the guest can replace the agent, so each field has bounds."""

from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from space.guest.file_limits import MAX_SHOWN_CHARS
from space.guest.protocol import (
    MAX_ATTRIBUTE_BYTES,
    MAX_NOTE_CHARS,
    SHELL_NAME_PATTERN,
    FrameKind,
    ProtocolError,
    decode_output,
    from_wire,
)
from space.guest.sync.copies import MAX_COPIES
from space.model.ids import UUID_PATTERN, IdKind

_MAX_TIMESTAMP = 2**35  # The year 3058; `datetime` ends in 9999.
_MAX_EVENT_ID = 2**63 - 1
_FILE_REASONS = "binary|too_large|no_match|multiple_matches|changed|outcome_unknown"
_MAX_COMMAND_CHARS = 4200  # The agent cuts one after 4096, and marks the cut.

Pid = Annotated[int, Field(ge=1, lt=2**31)]
Size = Annotated[int, Field(ge=0, lt=2**63)]
FileName = Annotated[str, Field(max_length=8192), AfterValidator(from_wire)]
CommandId = Annotated[str, Field(pattern=f"^{IdKind.SESSION}_{UUID_PATTERN}$")]


def _limit_arguments(arguments: list[str]) -> list[str]:
    if sum(len(each) + 1 for each in arguments) > _MAX_COMMAND_CHARS:
        raise ValueError("too long")
    return arguments


Arguments = Annotated[list[str], AfterValidator(_limit_arguments)]


class _Reply(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)


class Ok(_Reply):
    type: Literal["ok"]


class Unsavable(_Reply):
    """The guest is frozen, but only its files can be saved."""

    type: Literal["unsavable"]
    cause: Literal["docker", "devices"]


class KeepAlive(_Reply):
    type: Literal["heartbeat"]


class ErrorReply(_Reply):
    type: Literal["error"]
    code: str
    message: str
    field: Literal["cwd", "user", "pattern", "glob", "exclude", "encoding"] | None
    reason: str | None = Field(None, pattern=f"^(E[A-Z0-9]{{1,20}}|{_FILE_REASONS})$")
    """The name of an errno, or why a file's content is unfit."""


class Started(_Reply):
    type: Literal["started"]
    pid: Pid


class Gap(_Reply):
    type: Literal["gap"]
    event_id: int = Field(ge=0, le=_MAX_EVENT_ID)


class ProcessExit(_Reply):
    type: Literal["exit"]
    exit_code: int = Field(ge=0, le=255)
    status: Literal["exited", "signaled", "timed_out"]
    signal: int | None = Field(ge=1, le=64)
    out_of_memory: bool
    ended_at: float = Field(ge=0, le=_MAX_TIMESTAMP)

    @property
    def reason(self) -> Literal["out_of_memory"] | None:
        return "out_of_memory" if self.out_of_memory else None


class ProcessInfo(_Reply):
    type: Literal["process"]
    process_id: str = Field(pattern="^[a-z0-9_-]{1,128}$")
    pid: Pid
    command: list[str] = Field(max_length=4097)
    cwd: str = Field(max_length=8192)
    user: str = Field(max_length=256)
    exit: ProcessExit | None
    note: str = Field("", max_length=MAX_NOTE_CHARS)


class CommandEntry(_Reply):
    type: Literal["command"]
    process_id: CommandId
    pid: Pid
    command: Arguments
    cwd: str = Field(max_length=8192)
    user: str = Field(max_length=256)
    exit: ProcessExit | None
    started_at: float = Field(ge=0, le=_MAX_TIMESTAMP)
    has_terminal: bool
    is_inherited: bool
    output_bytes: Size
    is_output_complete: bool


class BackgroundProcess(_Reply):
    type: Literal["background_process"]
    pid: Pid
    parent_pid: int = Field(ge=0, lt=2**31)
    command: Arguments
    user: str = Field(max_length=256)
    origin_id: str = Field(pattern="^[a-z0-9_-]{1,128}$")
    origin_command: Arguments


class ShellEntry(_Reply):
    type: Literal["shell"]
    name: str = Field(pattern=f"^{SHELL_NAME_PATTERN}$")
    pid: Pid
    user: str = Field(max_length=256)
    is_bash: bool
    is_busy: bool
    opened_at: float = Field(ge=0, le=_MAX_TIMESTAMP)
    ending: str | None = Field(pattern="^[ -~]{1,200}$")
    """Why it has ended."""


class Activity(_Reply):
    type: Literal["activity"]
    idle_s: float | None = Field(ge=0, le=_MAX_TIMESTAMP)
    """Seconds since the last command ended: 0 while one runs, and None if none has run."""
    quiet_s: float | None = Field(None, ge=0, le=_MAX_TIMESTAMP)
    """Seconds since any process was last seen working. A version 1 agent does not report it."""
    is_empty: bool = Field(False, validation_alias="is_vacant")


class Position(_Reply):
    type: Literal["position"]
    offset: Size


class Sample(_Reply):
    type: Literal["sample"]
    at: float = Field(ge=0, le=_MAX_TIMESTAMP)
    busy_cpus: float = Field(ge=0, allow_inf_nan=False)
    memory_bytes: Size
    used_memory_bytes: Size
    cache_bytes: Size
    used_disk_bytes: Size


def _limit_attributes(attributes: dict[str, str]) -> dict[str, str]:
    if sum(len(name) + len(value) for name, value in attributes.items()) > MAX_ATTRIBUTE_BYTES:
        raise ValueError("too many attributes")
    return attributes


class Details(_Reply):
    owner: str = Field(max_length=256)
    group: str = Field(max_length=256)
    own_mode: int = Field(ge=0, le=0o177777)
    followed_mode: int | None = Field(ge=0, le=0o177777)
    """Both modes include the file's type. This one is None for a dangling symlink."""
    real_path: FileName | None
    accessed_at: float = Field(allow_inf_nan=False)
    changed_at: float = Field(allow_inf_nan=False)
    attributes: Annotated[dict[str, str], AfterValidator(_limit_attributes)]


class FileEntry(_Reply):
    type: Literal["entry"]
    path: FileName
    file_type: Literal["file", "directory", "symlink", "other"]
    size_bytes: Size
    mode: int = Field(ge=0, le=0o7777)
    modified_at: float = Field(allow_inf_nan=False)
    owner_uid: Size
    owner_gid: Size
    link_count: Size
    symlink_target: FileName | None
    leads_to_directory: bool


class DetailedEntry(FileEntry):
    type: Literal["detailed_entry"]  # type: ignore[assignment]
    details: Details


class ContentHeader(_Reply):
    """Comes before a file's data."""

    type: Literal["content"]
    size: Size
    offset: Size
    length: Size
    version: str = Field(pattern="^[0-9a-f-]{1,80}$")


class MoreEntries(_Reply):
    """Ends a page of a listing that goes on."""

    type: Literal["more"]
    after: FileName


class Edited(_Reply):
    type: Literal["edited"]
    path: FileName
    replacements: Size


class LinesHeader(_Reply):
    """Comes before the lines, which are data."""

    type: Literal["lines"]
    total_lines: Size | None
    has_more: bool
    is_truncated: bool
    is_cut: bool


class FoundLine(_Reply):
    type: Literal["line"]
    path: FileName
    line_number: Size
    text: str = Field(max_length=MAX_SHOWN_CHARS)
    is_match: bool
    is_cut: bool


class SkippedPath(_Reply):
    type: Literal["skipped"]
    path: FileName
    reason: str = Field(max_length=2000)


class Omissions(_Reply):
    type: Literal["omissions"]
    skipped: Size
    binary_files: Size


class Stopped(_Reply):
    """A search has ended early."""

    type: Literal["stopped"]
    reason: Literal["limit", "size", "timeout", "memory", "killed"]


class FileChange(_Reply):
    type: Literal["change"]
    kind: Literal["created", "modified", "removed", "renamed", "chmod", "overflow"]
    path: FileName
    name: FileName = ""
    """The path relative to the watched one. Only a privileged watch sends it."""
    entry: DetailedEntry | None = None


class VolumeDigest(_Reply):
    type: Literal["digest"]
    digest: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class VolumeState(_Reply):
    type: Literal["volume"]
    is_filled: bool


class Shadowed(Ok):
    """A volume was mounted over files that a process is using."""

    type: Literal["shadowed"]  # type: ignore[assignment]
    process: str = Field(max_length=128)


class Copied(_Reply):
    """The index and the error number of each copy of a sync that was not made."""

    type: Literal["copied"]
    failed: list[tuple[Size, Annotated[int, Field(ge=1, le=4095)]]] = Field(max_length=MAX_COPIES)


class OutputEvent(NamedTuple):
    stream: Literal["stdout", "stderr"]
    event_id: int
    data: bytes


Message = (
    Ok
    | Unsavable
    | KeepAlive
    | ErrorReply
    | Started
    | Gap
    | ProcessExit
    | ProcessInfo
    | CommandEntry
    | BackgroundProcess
    | ShellEntry
    | Activity
    | Position
    | FileEntry
    | DetailedEntry
    | Sample
    | ContentHeader
    | MoreEntries
    | Edited
    | LinesHeader
    | FoundLine
    | SkippedPath
    | Omissions
    | Stopped
    | FileChange
    | VolumeState
    | VolumeDigest
    | Shadowed
    | Copied
)

_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="type")])


def parse_reply(kind: FrameKind, payload: bytes) -> Message | OutputEvent:
    if kind in (FrameKind.STDIN, FrameKind.DATA, FrameKind.ACK, FrameKind.REFUSAL):
        raise ProtocolError("input came from the guest")
    if kind not in (FrameKind.MESSAGE, FrameKind.LAST):
        event_id, data = decode_output(payload)
        if event_id > _MAX_EVENT_ID:
            raise ProtocolError("an event id is out of range")
        return OutputEvent("stdout" if kind is FrameKind.STDOUT else "stderr", event_id, data)
    try:
        return _MESSAGE.validate_json(payload)
    except ValidationError:
        raise ProtocolError("a reply has the wrong shape") from None
