"""The service `process.Process`. It knows a process by its pid or its tag."""

import base64
import codecs
import json
import signal
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import Request, Response
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from space.api.e2b import errors
from space.api.e2b.envd import connect
from space.api.e2b.envd.auth import SHELL, EnvdRequest, Within, inside_router, variables_of
from space.api.e2b.envd.connect import Message
from space.api.e2b.management.routing import Json
from space.api.schemas.fields import Argv, Env, text_up_to
from space.control.db.sessions import SessionRecord, SessionState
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

router = inside_router("/process.Process")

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


class Note(Message):
    """What the agent keeps for this service. The guest could forge it, and gains nothing by that."""

    envs: dict[str, str] = Field({})
    cwd: str | None = None
    tag: str | None = None
    is_pty: bool = False

    @classmethod
    def of(cls, info: ProcessInfo) -> "Note":
        with suppress(ValidationError, InvalidRequest):
            return cls.model_validate_json(info.note)
        return cls()


class ProcessSelector(Message):
    pid: int | None = None
    tag: Tag | None = None


class SelectorRequest(Message):
    process: ProcessSelector = ProcessSelector()


class Typed(Message):
    stdin: Bytes = b""
    pty: Bytes = b""


class SendInput(SelectorRequest):
    input: Typed = Typed()


class InputEvent(Message):
    start: SelectorRequest | None = None
    data: SendInput | None = None


class SignalRequest(SelectorRequest):
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL"]


class Update(SelectorRequest):
    pty: Pty | None = None


@router.post("/Start")
async def start(inside: Within, request: Request) -> Response:
    asked = await connect.only_message(request, StartRequest)
    config, manifest = asked.process, inside.manifest
    try:
        argv = _ARGV.validate_python([config.cmd, *config.args])
    except ValidationError as invalid:
        raise InvalidRequest(
            f"the command: {invalid.errors()[0]['msg'].removeprefix('Value error, ')}"
        ) from None
    note = {"cwd": config.cwd or None, "tag": asked.tag, "isPty": bool(asked.pty)}
    # Variables too many for it go unlisted.
    notes = (json.dumps(each) for each in (note | {"envs": config.envs}, note, note | {"cwd": None}))
    command = CommandSpec(
        argv=argv,
        env=manifest.env | variables_of(inside.plane, inside.sandbox) | config.envs,
        cwd=inside.path(config.cwd) if config.cwd else manifest.cwd,
        user=inside.user,
        timeout_s=connect.timeout_s(request),
        stdin=asked.stdin,
        terminal=[asked.pty.size.cols, asked.pty.size.rows] if asked.pty else None,
        note=next(text for text in notes if len(text) <= MAX_NOTE_CHARS),
        spares_descendants=True,
        is_in_workdir=not (config.cwd or inside.named_user),
        accepts_any_shell=config.cmd == SHELL,
    )
    return connect.ConnectStream(
        request, _events(_target(inside, IdKind.SESSION.new(), command), 0, bool(asked.pty))
    )


@router.post("/Connect")
async def reconnect(inside: Within, request: Request) -> Response:
    info = await _find(inside, await connect.only_message(request, SelectorRequest))
    return connect.ConnectStream(
        request, _events(_target(inside, info.process_id), _FROM_NOW, Note.of(info).is_pty)
    )


@router.post("/List")
async def list_processes(inside: Within) -> Json:
    def view(info: ProcessInfo) -> Json:
        note, (cmd, *args) = Note.of(info), info.command or [""]
        config = {"cmd": cmd, "args": args, "envs": note.envs} | ({"cwd": note.cwd} if note.cwd else {})
        return {"pid": info.pid, "config": config} | ({"tag": note.tag} if note.tag else {})

    return {"processes": list(map(view, await _running(inside)))}


@router.post("/SendSignal")
async def send_signal(inside: Within, body: SignalRequest) -> Json:
    info = await _find(inside, body)
    try:
        await inside.agent.signal(info.process_id, _SIGNALS[body.signal])
    except Conflict as error:
        raise error if errors.is_gone(error) else NotFound(error.message) from None
    if body.signal == "SIGNAL_SIGKILL":  # So that the next list does not have it.
        async with inside.agent.attach(info.process_id, None, _FROM_NOW) as attachment:
            await while_connected(inside.request.receive, attachment.wait_exit())
    return {}


@router.post("/Update")
async def update(inside: Within, body: Update) -> Json:
    info = await _find(inside, body)
    if body.pty:
        await inside.agent.resize(info.process_id, body.pty.size.cols, body.pty.size.rows)
    return {}


@router.post("/SendInput")
async def send_input(inside: Within, body: SendInput) -> Json:
    info = await _find(inside, body)
    async with aclosing(InputForwarder(_target(inside, info.process_id))) as taker:
        await while_connected(inside.request.receive, _feed(taker, info, body.input))
    return {}


@router.post("/CloseStdin")
async def close_stdin(inside: Within, body: SelectorRequest) -> Json:
    if Note.of(info := await _find(inside, body)).is_pty:
        raise InvalidRequest("a terminal's input cannot be closed; send it Ctrl-D")
    async with aclosing(InputForwarder(_target(inside, info.process_id))) as taker:
        await while_connected(inside.request.receive, taker.write(b""))
    return {}


@router.post("/StreamInput")
async def stream_input(inside: Within, request: Request) -> Response:
    async with aclosing(connect.messages(request, InputEvent)) as events:
        if not (first := await anext(events, None)) or not first.start:
            raise InvalidRequest("the first message must name the process")
        info = await _find(inside, first.start)
        async with aclosing(InputForwarder(_target(inside, info.process_id))) as taker:
            async for event in events:
                if event.data:
                    await _feed(taker, info, event.data.input)
    return Response(errors.frame({}) + errors.frame({}, is_last=True), media_type=errors.STREAM_TYPE)


async def _feed(taker: InputForwarder, info: ProcessInfo, typed: Typed) -> None:
    is_pty = Note.of(info).is_pty
    if typed.stdin if is_pty else typed.pty:
        raise InvalidRequest(f"the process has {'a' if is_pty else 'no'} terminal, so it takes no such input")
    if data := typed.stdin or typed.pty:  # None would be the end.
        await taker.write(data)


async def _running(inside: EnvdRequest) -> list[ProcessInfo]:
    return [
        info for info in await inside.agent.processes("", MAX_RUNNING) if info.process_id != START_PROCESS_ID
    ]


async def _find(inside: EnvdRequest, asked: SelectorRequest) -> ProcessInfo:
    pid, tag = asked.process.pid, asked.process.tag
    for info in await _running(inside):
        if info.pid == pid or (tag and Note.of(info).tag == tag):
            return info
    raise NotFound(f"process with {'that tag' if tag else f'pid {pid or 0}'} not found")


def _target(inside: EnvdRequest, process_id: str, command: CommandSpec | None = None) -> AttachTarget:
    """Its session is not stored: the sandbox's token stands in for a session's own."""
    now = datetime.now(UTC)
    stored = asdict(command) if command else None
    session = SessionRecord(
        IdKind.SESSION.new(), inside.sandbox.id, SessionState.OPEN, stored, now, now, None, process_id, {}
    )
    return AttachTarget(inside.plane, inside.sandbox, session, has_input=True)


async def _events(target: AttachTarget, after_id: int, is_pty: bool) -> AsyncGenerator[Json]:
    held, has_started = {"stdout": b"", "stderr": b""}, False
    async with aclosing(target.follow(after_id)) as events:
        async for event in events:
            match event:
                case Attached(pid) if not has_started:
                    has_started = True
                    yield {"event": {"start": {"pid": pid}}}
                case OutputEvent(_, _, data) if is_pty:
                    yield _data("pty", data)
                case OutputEvent(stream, _, data):
                    whole, held[stream] = _cut_between_characters(held[stream] + data)
                    if whole:
                        yield _data(stream, whole)
                case Gap():
                    raise OperationFailed(
                        "some output was lost, since another reader was far ahead of this one"
                    )
                case KeepAlive() if target.sandbox.state in DORMANT:
                    raise errors.gone("it was paused")
                case KeepAlive():
                    yield {"event": {"keepalive": {}}}
                case ProcessExit():
                    for name, rest in held.items():
                        if rest:
                            yield _data(name, rest)
                    yield {"event": {"end": _ending(event)}}
                    return


def _data(stream: str, data: bytes) -> Json:
    return {"event": {"data": {stream: base64.b64encode(data).decode()}}}


def _cut_between_characters(data: bytes) -> tuple[bytes, bytes]:
    """The oldest SDK decodes each chunk by itself."""
    tail = data[-3:]
    end = len(data) - len(tail) + codecs.utf_8_decode(tail, "ignore", False)[1]
    return data[:end], data[end:]


def _ending(ended: ProcessExit) -> Json:
    if ended.status == "timed_out":
        raise connect.DeadlineExceeded
    if ended.signal:
        status = f"signal: {(signal.strsignal(ended.signal) or str(ended.signal)).lower()}"
        return {"exitCode": -1, "status": status, "error": status}
    status = f"exit status {ended.exit_code}"
    return {"exitCode": ended.exit_code, "exited": True, "status": status} | (
        {"error": status} if ended.exit_code else {}
    )
