"""A sandbox's log, as E2B's command line reads it: its changes of state, and its commands."""

import asyncio
import json
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from fastapi import Query

from space.api.dependencies import Commands, CurrentCaller, Events, Sandboxes
from space.api.e2b.addresses import native_id
from space.api.e2b.management.routing import Json, management_router
from space.api.middleware.auth import FOR_MEMBERS
from space.control.records.events import EventFilter, EventRecord
from space.control.records.sandboxes import SandboxRecord
from space.control.services.commands import CommandService
from space.control.services.events import EventService
from space.model import limits
from space.model.errors import Conflict, NotFound, SpaceError
from space.model.ids import IdKind
from space.model.lifecycle import OperationState, State
from space.model.text import printable
from space.rpc.agent.calls import AgentTooOld, Disconnected
from space.rpc.agent.history import HistoryQuery
from space.rpc.agent.replies import CommandEntry

router = management_router()

_MAX_LINES = 1000
_MAX_COMMAND_CHARS = 4096
_TAIL_BYTES = 4096
_OUTPUT_TIMEOUT_S = 30
"""For a whole page, since a guest can be slow at each of a thousand reads."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


@dataclass
class LogLine:
    at_ms: int
    level: Literal["info", "warn", "error"]
    logger: Literal["sandbox", "process"]
    message: str
    fields: dict[str, str] = field(default_factory=dict)
    output_of: str | None = None
    """The id of the command whose output belongs in `fields`."""

    @property
    def timestamp(self) -> str:
        return (_EPOCH + self.at_ms * _MILLISECOND).isoformat(timespec="milliseconds")


@router.get("/sandboxes/{sandbox_id}/logs", openapi_extra=FOR_MEMBERS)  # Commands may hold secrets.
async def get_logs(
    sandboxes: Sandboxes,
    events: Events,
    commands: Commands,
    caller: CurrentCaller,
    sandbox_id: str,
    start: Annotated[int, Query(ge=0, lt=2**53)] = 0,
    limit: Annotated[int, Query(ge=0)] = 0,
) -> Json:
    sandbox_id, now_ms = native_id(IdKind.SANDBOX, sandbox_id), int(time.time() * 1000)
    wanted = await events.filter_for_sandbox(caller, sandbox_id)
    sandbox, lines = None, []
    # A sandbox that has ended, perhaps just now, or whose agent keeps no history, still has its events.
    with suppress(NotFound, Conflict, Disconnected, AgentTooOld):
        sandbox = await sandboxes.get(caller, sandbox_id)
        lines += await _command_lines(commands, sandbox, start)
    lines += await _event_lines(events, wanted)
    lines = page_of(lines, start, now_ms, min(limit or _MAX_LINES, _MAX_LINES))
    if sandbox:
        with suppress(TimeoutError):
            async with asyncio.timeout(_OUTPUT_TIMEOUT_S):
                await _add_output(commands, sandbox, lines)
    return {"logs": list(map(_as_text, lines)), "logEntries": list(map(_as_entry, lines))}


def page_of(lines: list[LogLine], start_ms: int, now_ms: int, limit: int) -> list[LogLine]:
    """A follower asks next for the millisecond after its last line, so a page has only whole ones.

    That also keeps a guest's false times from moving the follower past lines that are still to come.
    """
    ordered = sorted((line for line in lines if start_ms <= line.at_ms < now_ms), key=lambda line: line.at_ms)
    if len(ordered) <= limit:
        return ordered
    return [line for line in ordered if line.at_ms < ordered[limit].at_ms] or ordered[:limit]


async def _event_lines(events: EventService, wanted: EventFilter) -> list[LogLine]:
    lines, after = list[LogLine](), 0
    while True:
        page, after = await events.list_page(wanted, after, limits.MAX_PAGE_SIZE)
        lines += filter(None, map(_event_line, page))
        if len(page) < limits.MAX_PAGE_SIZE:
            return lines


def _event_line(record: EventRecord) -> LogLine | None:
    at_ms, event = (record.created_at - _EPOCH) // _MILLISECOND, record.event
    fields = {"reason": printable(event["reason"])} if event.get("reason") else {}
    if record.event_type == "sandbox.slowed":
        return LogLine(at_ms, "warn", "sandbox", "Sandbox is slowed", fields)
    if record.event_type.startswith("sandbox."):
        has_failed = event["state"] == State.FAILED
        return LogLine(
            at_ms, "error" if has_failed else "info", "sandbox", f"Sandbox is {event['state']}", fields
        )
    if event["state"] == OperationState.FAILED:
        return LogLine(at_ms, "error", "sandbox", f"Operation {event['kind']} failed", fields)
    return None


async def _command_lines(commands: CommandService, sandbox: SandboxRecord, start_ms: int) -> list[LogLine]:
    records = await commands.list_page(sandbox, HistoryQuery(limits.MAX_PAGE_SIZE, since=start_ms / 1000))
    return [line for record in reversed(records) for line in _lines_of(record.entry)]


def _lines_of(entry: CommandEntry) -> list[LogLine]:
    fields = {"pid": str(entry.pid), "command": printable(" ".join(entry.command), _MAX_COMMAND_CHARS)}
    started = fields | {"user": printable(entry.user), "cwd": printable(entry.cwd)}
    lines = [LogLine(int(entry.started_at * 1000), "info", "process", "Process started", started)]
    if ended := entry.exit:
        fields |= {"exit_code": str(ended.exit_code), "status": ended.reason or ended.status}
        output_of = entry.process_id if entry.output_bytes and not entry.has_terminal else None
        level: Literal["info", "warn"] = "warn" if ended.exit_code else "info"
        lines.append(
            LogLine(int(ended.ended_at * 1000), level, "process", "Process ended", fields, output_of)
        )
    return lines


async def _add_output(commands: CommandService, sandbox: SandboxRecord, lines: list[LogLine]) -> None:
    for line in lines:
        if line.output_of:
            with suppress(SpaceError):  # The history has dropped it, or the sandbox has changed.
                pieces = (await commands.get(sandbox, line.output_of, -_TAIL_BYTES, 0)).output
                for stream in {piece.stream for piece in pieces}:
                    data = b"".join(piece.data for piece in pieces if piece.stream == stream)
                    text = data[-_TAIL_BYTES:].decode(errors="replace")
                    line.fields[stream] = "\n".join(printable(each, _TAIL_BYTES) for each in text.split("\n"))


def _as_text(line: LogLine) -> Json:
    text = json.dumps({"level": line.level, "logger": line.logger, "message": line.message, **line.fields})
    return {"timestamp": line.timestamp, "line": text}


def _as_entry(line: LogLine) -> Json:
    fields = {"logger": line.logger, **line.fields}
    return {"timestamp": line.timestamp, "level": line.level, "message": line.message, "fields": fields}
