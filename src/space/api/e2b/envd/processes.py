"""The service `process.Process`. It knows a process by its pid or its tag."""

import base64
import codecs
import json
import signal
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import Request, Response
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from space.api.e2b import errors
from space.api.e2b.envd import connect
from space.api.e2b.envd.auth import SHELL, Envd, EnvdRequest, envd_router, variables_of
from space.api.e2b.envd.connect import Message
from space.api.e2b.management.routing import Json
from space.api.schemas.fields import Argv, Env, text_up_to
from space.control.fleet import not_running
from space.control.records.sessions import SessionRecord, SessionState
from space.control.services.guests import is_not_running
from space.dataplane.attachment import Attached, AttachTarget
from space.dataplane.disconnect import while_connected
from space.dataplane.input import InputForwarder
from space.guest.process.processes import MAX_RUNNING
from space.guest.protocol import MAX_NOTE_CHARS
from space.model import limits
from space.model.errors import Conflict, InvalidRequest, NotFound, OperationFailed
from space.model.ids import IdKind
from space.model.lifecycle import DORMANT
from space.model.template import START_PROCESS_ID
from space.rpc.agent.client import CommandSpec
from space.rpc.agent.replies import Gap, KeepAlive, OutputEvent, ProcessExit, ProcessInfo

router = envd_router("/process.Process")

# Past every event that there can be, since a reader that connects gets no earlier output.
_FROM_NOW = 2**62
_SIGNALS = {"SIGNAL_SIGTERM": signal.SIGTERM, "SIGNAL_SIGKILL": signal.SIGKILL}
_ARGV: TypeAdapter[list[str]] = TypeAdapter(Argv)

Bytes = Annotated[
    bytes, BeforeValidator(lambda text: base64.b64decode(text) if isinstance(text, str) else text)
]
Tag = Annotated[str, text_up_to(limits.MAX_NAME_BYTES)]


class ProcessConfig(Message):
    cmd: str = ""
    args: list[str] = Field([])
    envs: Env = Field({})
    cwd: Annotated[str, text_up_to(limits.MAX_PATH_BYTES)] = ""


class PtySize(Message):
    cols: int = Field(0, ge=0, le=65_535)
    rows: int = Field(0, ge=0, le=65_535)


class Pty(Message):
    size: PtySize = PtySize()


class StartRequest(Message):
    process: ProcessConfig
    pty: Pty | None = None
    tag: Tag | None = None
    stdin: bool = True


class ProcessNote(Message):
    """Metadata that the agent keeps with a process. The guest could forge it, but gains nothing."""

    envs: dict[str, str] = Field({})
    cwd: str | None = None
    tag: str | None = None
    is_pty: bool = False

    @classmethod
    def of(cls, info: ProcessInfo) -> "ProcessNote":
        with suppress(ValidationError, InvalidRequest):
            return cls.model_validate_json(info.note)
        return cls()


class ProcessSelector(Message):
    pid: int | None = None
    tag: Tag | None = None


class SelectorRequest(Message):
    process: ProcessSelector = ProcessSelector()


class ProcessInput(Message):
    stdin: Bytes = b""
    pty: Bytes = b""


class SendInputRequest(SelectorRequest):
    input: ProcessInput = ProcessInput()


class InputEvent(Message):
    start: SelectorRequest | None = None
    data: SendInputRequest | None = None


class SignalRequest(SelectorRequest):
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL"]


class UpdateRequest(SelectorRequest):
    pty: Pty | None = None


@router.post("/Start")
async def start(envd: Envd, request: Request) -> Response:
    body = await connect.read_one_message(request, StartRequest)
    config, manifest = body.process, envd.manifest
    try:
        argv = _ARGV.validate_python([config.cmd, *config.args])
    except ValidationError as invalid:
        raise InvalidRequest(
            f"the command: {invalid.errors()[0]['msg'].removeprefix('Value error, ')}"
        ) from None
    note = {"cwd": config.cwd or None, "tag": body.tag, "isPty": bool(body.pty)}
    # If the variables do not fit in the note, listings leave them out.
    notes = (json.dumps(each) for each in (note | {"envs": config.envs}, note, note | {"cwd": None}))
    command = CommandSpec(
        argv=argv,
        env=manifest.env | variables_of(envd.guests, envd.sandbox) | config.envs,
        cwd=envd.path(config.cwd) if config.cwd else manifest.cwd,
        user=envd.user,
        timeout_s=connect.timeout_s(request),
        stdin=body.stdin,
        terminal=[body.pty.size.cols, body.pty.size.rows] if body.pty else None,
        note=next(text for text in notes if len(text) <= MAX_NOTE_CHARS),
        spares_descendants=True,
        is_in_workdir=not (config.cwd or envd.named_user),
        accepts_any_shell=config.cmd == SHELL,
    )
    return connect.ConnectStream(
        envd, _events(_attach_target(envd, IdKind.SESSION.new(), command), 0, bool(body.pty))
    )


@router.post("/Connect")
async def reconnect(envd: Envd, request: Request) -> Response:
    info = await _find(envd, await connect.read_one_message(request, SelectorRequest))
    return connect.ConnectStream(
        envd, _events(_attach_target(envd, info.process_id), _FROM_NOW, ProcessNote.of(info).is_pty)
    )


@router.post("/List")
async def list_processes(envd: Envd) -> Json:
    def to_json(info: ProcessInfo) -> Json:
        note, (cmd, *args) = ProcessNote.of(info), info.command or [""]
        config = {"cmd": cmd, "args": args, "envs": note.envs} | ({"cwd": note.cwd} if note.cwd else {})
        return {"pid": info.pid, "config": config} | ({"tag": note.tag} if note.tag else {})

    return {"processes": list(map(to_json, await _list_running(envd)))}


@router.post("/SendSignal")
async def send_signal(envd: Envd, body: SignalRequest) -> Json:
    info = await _find(envd, body)
    try:
        await envd.agent.signal(info.process_id, _SIGNALS[body.signal])
    except Conflict as error:
        raise error if is_not_running(error) else NotFound(error.message) from None
    if body.signal == "SIGNAL_SIGKILL":  # So that the next list does not have it.
        async with envd.agent.attach(info.process_id, None, _FROM_NOW) as attachment:
            await while_connected(envd.request.receive, attachment.wait_exit())
    return {}


@router.post("/Update")
async def update(envd: Envd, body: UpdateRequest) -> Json:
    info = await _find(envd, body)
    if body.pty:
        await envd.agent.resize(info.process_id, body.pty.size.cols, body.pty.size.rows)
    return {}


@router.post("/SendInput")
async def send_input(envd: Envd, body: SendInputRequest) -> Json:
    info = await _find(envd, body)
    async with aclosing(InputForwarder(_attach_target(envd, info.process_id))) as stdin:
        await while_connected(envd.request.receive, _feed(stdin, info, body.input))
    return {}


@router.post("/CloseStdin")
async def close_stdin(envd: Envd, body: SelectorRequest) -> Json:
    if ProcessNote.of(info := await _find(envd, body)).is_pty:
        raise InvalidRequest("a terminal's input cannot be closed; send it Ctrl-D")
    async with aclosing(InputForwarder(_attach_target(envd, info.process_id))) as stdin:
        await while_connected(envd.request.receive, stdin.write(b""))
    return {}


@router.post("/StreamInput")
async def stream_input(envd: Envd, request: Request) -> Response:
    async with aclosing(connect.messages(request, InputEvent)) as events:
        if not (first := await anext(events, None)) or not first.start:
            raise InvalidRequest("the first message must name the process")
        info = await _find(envd, first.start)
        async with aclosing(InputForwarder(_attach_target(envd, info.process_id))) as stdin:
            async for event in events:
                if event.data:
                    await _feed(stdin, info, event.data.input)
    return Response(errors.frame({}) + errors.frame({}, is_last=True), media_type=errors.STREAM_TYPE)


async def _feed(stdin: InputForwarder, info: ProcessInfo, given: ProcessInput) -> None:
    is_pty = ProcessNote.of(info).is_pty
    if given.stdin if is_pty else given.pty:
        raise InvalidRequest(f"the process has {'a' if is_pty else 'no'} terminal, so it takes no such input")
    if data := given.stdin or given.pty:  # Empty data would mean EOF.
        await stdin.write(data)


async def _list_running(envd: EnvdRequest) -> list[ProcessInfo]:
    return [
        info for info in await envd.agent.processes("", MAX_RUNNING) if info.process_id != START_PROCESS_ID
    ]


async def _find(envd: EnvdRequest, body: SelectorRequest) -> ProcessInfo:
    pid, tag = body.process.pid, body.process.tag
    for info in await _list_running(envd):
        if info.pid == pid or (tag and ProcessNote.of(info).tag == tag):
            return info
    raise NotFound(f"process with {'that tag' if tag else f'pid {pid or 0}'} not found")


def _attach_target(envd: EnvdRequest, process_id: str, command: CommandSpec | None = None) -> AttachTarget:
    """Builds a session that is not stored, since the sandbox's token replaces a session's own."""
    now = datetime.now(UTC)
    session = SessionRecord(
        IdKind.SESSION.new(), envd.sandbox.id, SessionState.OPEN, command, now, now, None, process_id
    )
    return AttachTarget(envd.guests, envd.sessions, envd.sandbox, session, has_input=True, is_stored=False)


async def _events(target: AttachTarget, after_id: int, is_pty: bool) -> AsyncGenerator[Json]:
    partial, has_started = {"stdout": b"", "stderr": b""}, False
    async with aclosing(target.follow(after_id)) as events:
        async for event in events:
            match event:
                case Attached(pid) if not has_started:
                    has_started = True
                    yield {"event": {"start": {"pid": pid}}}
                case OutputEvent(_, _, data) if is_pty:
                    yield _data_event("pty", data)
                case OutputEvent(stream, _, data):
                    complete, partial[stream] = _split_utf8(partial[stream] + data)
                    if complete:
                        yield _data_event(stream, complete)
                case Gap():
                    raise OperationFailed(
                        "some output was lost, since another reader was far ahead of this one"
                    )
                case KeepAlive() if target.sandbox.apparent_state in DORMANT:
                    raise not_running("it was paused")
                case KeepAlive():
                    yield {"event": {"keepalive": {}}}
                case ProcessExit():
                    for name, rest in partial.items():
                        if rest:
                            yield _data_event(name, rest)
                    yield {"event": {"end": _end_event(event)}}
                    return


def _data_event(stream: str, data: bytes) -> Json:
    return {"event": {"data": {stream: base64.b64encode(data).decode()}}}


def _split_utf8(data: bytes) -> tuple[bytes, bytes]:
    """Splits off an incomplete last character, since the oldest SDK decodes each chunk by itself."""
    tail = data[-3:]
    end = len(data) - len(tail) + codecs.utf_8_decode(tail, "ignore", False)[1]
    return data[:end], data[end:]


def _end_event(ended: ProcessExit) -> Json:
    if ended.status == "timed_out":
        raise connect.DeadlineExceeded
    if ended.signal:
        status = f"signal: {(signal.strsignal(ended.signal) or str(ended.signal)).lower()}"
        return {"exitCode": -1, "status": status, "error": status}
    status = f"exit status {ended.exit_code}"
    return {"exitCode": ended.exit_code, "exited": True, "status": status} | (
        {"error": status} if ended.exit_code else {}
    )
