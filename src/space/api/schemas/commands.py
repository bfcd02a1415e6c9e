"""The bodies of the routes for a sandbox's history of commands, and for its background processes."""

from base64 import b64encode
from datetime import UTC, datetime
from signal import SIGKILL
from typing import Literal, Self

from pydantic import BaseModel, Field

from space.api.schemas.fields import Body
from space.control.records.commands import CommandRecord
from space.model.template import START_PROCESS_ID
from space.rpc.agent import replies

_CUT = "Cut after 4096 characters."


class CommandInfo(BaseModel):
    process_id: str
    pid: int
    kind: Literal["command", "terminal", "entrypoint"] = Field(
        description="`entrypoint` is the template's start command."
    )
    command: list[str] = Field(description=_CUT)
    cwd: str
    user: str
    state: Literal["running", "exited", "lost"] = Field(
        description="`lost` if a stop, a crash or a rollback came before its exit was recorded."
    )
    exit_code: int | None
    status: Literal["exited", "signaled", "timed_out"] | None
    reason: Literal["out_of_memory"] | None
    started_at: datetime = Field(description="By the guest's clock, as is `ended_at`.")
    ended_at: datetime | None
    output_bytes: int = Field(description="All that it has written, and then its background log.")
    is_output_complete: bool = Field(description="False while it, or a process that it left, can print more.")
    is_inherited: bool = Field(description="It was started in the sandbox that this one is a copy of.")
    saved_at: datetime | None = Field(
        description="When this was saved, if it comes from the saved history and not from the guest."
    )

    @classmethod
    def of(cls, record: CommandRecord) -> Self:
        entry, ended = record.entry, record.entry.exit
        is_entrypoint = entry.process_id == START_PROCESS_ID
        return cls(
            process_id=entry.process_id,
            pid=entry.pid,
            kind="entrypoint" if is_entrypoint else "terminal" if entry.has_terminal else "command",
            command=entry.command,
            cwd=entry.cwd,
            user=entry.user,
            state=record.state,
            exit_code=ended.exit_code if ended else None,
            status=ended.status if ended else None,
            reason=ended.reason if ended else None,
            started_at=datetime.fromtimestamp(entry.started_at, UTC),
            ended_at=datetime.fromtimestamp(ended.ended_at, UTC) if ended else None,
            output_bytes=entry.output_bytes,
            is_output_complete=record.is_output_complete,
            is_inherited=entry.is_inherited and not is_entrypoint,
            saved_at=record.saved_at,
        )


class OutputChunk(BaseModel):
    stream: Literal["stdout", "stderr"]
    offset: int
    data_base64: str


class OutputPage(BaseModel):
    command: CommandInfo
    chunks: list[OutputChunk]
    next_offset: int = Field(description="There is more to read while this is less than `output_bytes`.")
    truncated: bool = Field(description="Some output between `offset` and `next_offset` is no longer kept.")

    @classmethod
    def of(cls, record: CommandRecord, offset: int) -> Self:
        pieces, start = record.output, record.start_of(offset)
        end = pieces[-1].offset + len(pieces[-1].data) if pieces else max(record.entry.output_bytes, start)
        return cls(
            command=CommandInfo.of(record),
            chunks=[
                OutputChunk(stream=stream, offset=at, data_base64=b64encode(data).decode())
                for stream, at, data in pieces
            ],
            next_offset=end,
            truncated=sum(len(piece.data) for piece in pieces) < end - start,
        )


class BackgroundProcess(BaseModel):
    pid: int
    parent_pid: int
    command: list[str] = Field(description=_CUT)
    user: str
    origin_id: str = Field(description="The `process_id` of the command that left it.")
    origin_command: list[str]

    @classmethod
    def of(cls, reply: replies.BackgroundProcess) -> Self:
        return cls.model_validate(vars(reply))


class KillBackgroundProcess(Body):
    signal: int = Field(SIGKILL.value, ge=1, le=64)
