"""The SDK's code interpreter. A cell's events come from the guest, so each is validated."""

import builtins
import inspect
import json
from base64 import b64decode
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from space.client.blocking import Blocking, blocking
from space.client.http import Http, segment
from space.client.sandboxes import path_of
from space.client.transport import Reply
from space.model.errors import ServiceUnavailable
from space.model.limits import MIB

OnText = Callable[[str], object]
"""Gets each piece of a stream as it comes. Under asyncio it may be a coroutine function."""

_MAX_LINE_BYTES = 16 * MIB
_MAX_KEPT_BYTES = 64 * MIB
# Small events cost more memory than their length says.
_EVENT_OVERHEAD_BYTES = 256


@dataclass(frozen=True)
class CodeContext:
    id: str
    language: str
    cwd: str


@dataclass(frozen=True)
class CodeError:
    name: str
    value: str
    traceback: str


@dataclass(frozen=True)
class CodeResult:
    """One thing that a cell displayed, in each form that it has."""

    text: str | None = None
    html: str | None = field(default=None, repr=False)
    markdown: str | None = field(default=None, repr=False)
    svg: str | None = field(default=None, repr=False)
    latex: str | None = field(default=None, repr=False)
    png: bytes | None = field(default=None, repr=False)
    jpeg: bytes | None = field(default=None, repr=False)
    pdf: bytes | None = field(default=None, repr=False)
    json: Any = field(default=None, repr=False)
    data: dict[str, Any] | None = field(default=None, repr=False)
    """A DataFrame's values, by column."""
    chart: dict[str, Any] | None = field(default=None, repr=False)
    """A figure's type, labels and points."""
    extra: dict[str, Any] | None = field(default=None, repr=False)
    """Other forms, by media type."""
    is_main_result: bool = False
    """Whether it is the value of the cell's last expression."""

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        forms: dict[str, Any] = {"json": body.get("json")}
        for name in body.keys() & {"text", "html", "markdown", "svg", "latex"}:
            forms[name] = _checked(body[name], str)
        for name in body.keys() & {"png", "jpeg", "pdf"}:
            forms[name] = b64decode(body[name])
        for name in body.keys() & {"data", "chart", "extra"}:
            forms[name] = _checked(body[name], dict)
        return cls(**forms, is_main_result=body.get("is_main_result") is True)


@dataclass(frozen=True)
class Execution:
    stdout: str = ""
    stderr: str = ""
    results: list[CodeResult] = field(default_factory=list)
    error: CodeError | None = None
    execution_count: int | None = None
    """None if it timed out before its turn."""
    truncated: bool = False
    """Whether output or results were left out for their size. The callbacks still got all the output."""

    @property
    def text(self) -> str | None:
        """The value of the cell's last expression, as text."""
        return next((result.text for result in self.results if result.is_main_result), None)


async def execute(
    http: Http, sandbox_id: str, cell: dict[str, Any], on_stdout: OnText | None, on_stderr: OnText | None
) -> Execution:
    # Never repeated: the cell may have run.
    reply = await http.open("POST", f"{http.address.url}{path_of(sandbox_id)}/code", cell, retry=False)
    lines, builder, listeners = _Lines(reply), _ExecutionBuilder(), {"stdout": on_stdout, "stderr": on_stderr}
    try:
        while not builder.has_ended:
            kind, text = builder.add(await lines.next())
            if (listener := listeners.get(kind)) and inspect.isawaitable(answer := listener(text)):
                await answer
    finally:
        await reply.close()  # If the cell still runs, this interrupts it.
    return builder.execution()


class _Lines:
    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._buffer = bytearray()

    async def next(self) -> bytearray:
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            if (searched := len(self._buffer)) > _MAX_LINE_BYTES:
                raise ServiceUnavailable(f"the interpreter sent an event of over {_MAX_LINE_BYTES} bytes")
            try:
                part = await self._reply.read()
            except ServiceUnavailable:
                part = b""
            if not part:
                raise ServiceUnavailable(
                    "the connection broke before the cell ended, which interrupts it; "
                    "the sandbox may have been paused, suspended or deleted"
                )
            self._buffer += part
        line = self._buffer[:end]
        del self._buffer[: end + 1]
        return line


class _ExecutionBuilder:
    def __init__(self) -> None:
        self.has_ended = False
        self._streams: dict[str, list[str]] = {"stdout": [], "stderr": []}
        self._results: list[CodeResult] = []
        self._error: CodeError | None = None
        self._count: int | None = None
        self._bytes_left = _MAX_KEPT_BYTES

    def add(self, line: bytearray) -> tuple[str, str]:
        """Records an event. Returns its type, and its text if it is output."""
        try:
            event, text = json.loads(line), ""
            match kind := _checked(event["type"], str):
                case "stdout" | "stderr":
                    text = _checked(event["text"], str)
                    if self._fits(line):
                        self._streams[kind].append(text)
                case "result" if self._fits(line):
                    self._results.append(CodeResult.from_json(event))
                case "error":
                    self._error = CodeError(
                        *(_checked(event[name], str) for name in ("name", "value", "traceback"))
                    )
                case "number_of_executions":
                    self._count = _checked(event["execution_count"], int)
                case "end_of_execution":
                    self.has_ended = True
        except (ValueError, LookupError, TypeError, RecursionError):
            raise _malformed_event() from None
        return kind, text

    def execution(self) -> Execution:
        stdout, stderr = map("".join, self._streams.values())
        return Execution(stdout, stderr, self._results, self._error, self._count, self._bytes_left < 0)

    def _fits(self, line: bytearray) -> bool:
        self._bytes_left -= len(line) + _EVENT_OVERHEAD_BYTES
        return self._bytes_left >= 0


class AsyncCodeContexts:
    def __init__(self, http: Http, sandbox_id: str) -> None:
        self._http = http
        self._path = f"{path_of(sandbox_id)}/code/contexts"

    async def create(self, language: str | None = None, *, cwd: str | None = None) -> CodeContext:
        """Starts a context, by default for Python and in the user's home."""
        body = {"language": language, "cwd": cwd}
        return _context_of(await self._http.call("POST", self._path, body, retry=False))

    async def list(self) -> builtins.list[CodeContext]:
        """Lists contexts, oldest first, with the default one of each language that has been used."""
        return [_context_of(each) for each in (await self._http.call("GET", self._path))["contexts"]]

    async def restart(self, context: CodeContext | str) -> None:
        """Ends its cell and its processes, and forgets its variables."""
        await self._http.call("POST", f"{self._path}/{segment(id_of(context))}:restart")

    async def delete(self, context: CodeContext | str) -> None:
        await self._http.delete(f"{self._path}/{segment(id_of(context))}")


class CodeContexts(Blocking[AsyncCodeContexts]):
    """A sandbox's code contexts. Each is a process with its own variables and working directory."""

    create = blocking(AsyncCodeContexts.create)
    list = blocking(AsyncCodeContexts.list)
    restart = blocking(AsyncCodeContexts.restart)
    delete = blocking(AsyncCodeContexts.delete)


def _context_of(body: dict[str, Any]) -> CodeContext:
    return CodeContext(body["id"], body["language"], body["cwd"])


def id_of(context: CodeContext | str) -> str:
    return context if isinstance(context, str) else context.id


def _checked(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError
    return value


def _malformed_event() -> ServiceUnavailable:
    return ServiceUnavailable("the sandbox's interpreter sent something that is not an event")
