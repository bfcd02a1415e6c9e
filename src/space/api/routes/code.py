"""Routes for the code interpreter: cells and their contexts."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Annotated, ClassVar

from fastapi import Path, Response
from pydantic import BaseModel, Field, TypeAdapter

from space.api import interpreter_client
from space.api.dependencies import CurrentCaller, Guests, Sandboxes, construct
from space.api.interpreter_client import InterpreterReply
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.schemas import responses
from space.api.schemas.fields import Body, Duration, Env, text_up_to
from space.control.records.sandboxes import SandboxRecord
from space.dataplane.transfers import DownloadResponse, Opened
from space.model import limits
from space.model.durations import parse_duration
from space.model.errors import GuestError
from space.model.idle import ActivitySource
from space.model.tenancy import Role

router = management_router("code", reads=Role.MEMBER)

_CONTEXTS = "/sandboxes/{sandbox_id}/code/contexts"
_CONTEXT_ID = "^[A-Za-z0-9_-]{1,64}$"
_MEDIA_TYPE = "application/x-ndjson"
_HEADERS = {"content-type": _MEDIA_TYPE, "x-content-type-options": "nosniff", "x-accel-buffering": "no"}
# The guest enforces a timeout, and needs some seconds to kill a cell that ignores it.
_GRACE_S = 30

ContextId = Annotated[str, Path(pattern=_CONTEXT_ID)]
Language = Annotated[str, text_up_to(64), Field(examples=["python"])]


class RunCode(Body):
    synonyms: ClassVar = {"context": "context_id", "env_vars": "env"}

    code: Annotated[str, text_up_to(limits.MIB)]
    language: Language | None = Field(None, description="Runs it in that language's default context.")
    context_id: str | None = Field(None, pattern=_CONTEXT_ID)
    env: Env | None = Field(None, description="For this cell only, over the sandbox's.")
    timeout: Duration | None = Field(None, description="It includes the wait for earlier cells.")


class CreateCodeContext(Body):
    language: Language | None = None
    cwd: Annotated[str, text_up_to(limits.MAX_PATH_BYTES)] | None = None


class CodeContext(BaseModel):
    id: str = Field(pattern=_CONTEXT_ID)
    language: str = Field(max_length=64)
    cwd: str = Field(max_length=2 * limits.MAX_PATH_BYTES)


class CodeContexts(BaseModel):
    contexts: list[CodeContext]


_ONE, _MANY = TypeAdapter(CodeContext), TypeAdapter(list[CodeContext])


@asynccontextmanager
async def _cell_events(
    request: AbstractAsyncContextManager[InterpreterReply], timeout_s: float | None
) -> AsyncIterator[Opened]:
    """Passes the guest's lines on unread, so that a huge one costs the server no memory."""
    try:
        async with asyncio.timeout(timeout_s and timeout_s + _GRACE_S), request as reply:
            yield 200, {}, reply.parts()
    except TimeoutError:
        raise GuestError("the sandbox's code interpreter ignored the timeout") from None


@dataclass
class SandboxInterpreter:
    sandboxes: Sandboxes
    guests: Guests
    caller: CurrentCaller

    async def get_sandbox(self, sandbox_id: str, source: ActivitySource) -> SandboxRecord:
        sandbox = await self.sandboxes.get(self.caller, sandbox_id)
        return await interpreter_client.require_interpreter(self.guests, sandbox, source)

    @asynccontextmanager
    async def contexts(
        self, sandbox_id: str, method: str, path: str, body: object = None
    ) -> AsyncIterator[InterpreterReply]:
        """Sends a request to the interpreter's routes for contexts."""
        sandbox = await self.get_sandbox(sandbox_id, ActivitySource.ACCESS)
        async with interpreter_client.request(
            self.guests, sandbox, method, f"/contexts{path}", body
        ) as reply:
            yield reply


Interpreter = Annotated[SandboxInterpreter, construct(SandboxInterpreter)]


@router.post(
    "/sandboxes/{sandbox_id}/code",
    response_class=Response,
    responses={200: {"description": "The cell's events, one a line", "content": {_MEDIA_TYPE: {}}}},
    openapi_extra=INCUBATING,
)
async def run_code(interpreter: Interpreter, guests: Guests, sandbox_id: str, body: RunCode) -> Response:
    """Run a cell in a `code-interpreter-v1` sandbox. Closing the connection interrupts it."""
    sandbox = await interpreter.get_sandbox(sandbox_id, ActivitySource.COMMAND)
    timeout_s = parse_duration(body.timeout) if body.timeout else None
    cell = body.model_dump(include={"code", "language", "context_id"}) | {
        # The kernel is older than the sandbox.
        "env_vars": guests.variables(sandbox) | (body.env or {}),
        "timeout_s": timeout_s,
    }
    request = interpreter_client.request(guests, sandbox, "POST", "/execute", cell)
    return DownloadResponse(_cell_events(request, timeout_s), nullcontext(), _HEADERS)


@router.post(_CONTEXTS, status_code=201, openapi_extra=INCUBATING)
async def create_code_context(
    interpreter: Interpreter, sandbox_id: str, body: CreateCodeContext | None = None
) -> CodeContext:
    async with interpreter.contexts(sandbox_id, "POST", "", body and body.model_dump()) as reply:
        return await reply.parse(_ONE)


@router.get(_CONTEXTS, openapi_extra=INCUBATING)
async def list_code_contexts(interpreter: Interpreter, sandbox_id: str) -> CodeContexts:
    async with interpreter.contexts(sandbox_id, "GET", "") as reply:
        return CodeContexts(contexts=await reply.parse(_MANY))


@router.post(f"{_CONTEXTS}/{{context_id}}:restart", openapi_extra=INCUBATING)
async def restart_code_context(
    interpreter: Interpreter, sandbox_id: str, context_id: ContextId
) -> responses.Ok:
    """Restart a context. This ends its running cell and its processes, and clears its variables."""
    async with interpreter.contexts(sandbox_id, "POST", f"/{context_id}/restart"):
        return responses.Ok()


@router.delete(f"{_CONTEXTS}/{{context_id}}", openapi_extra=INCUBATING)
async def delete_code_context(
    interpreter: Interpreter, sandbox_id: str, context_id: ContextId
) -> responses.Ok:
    async with interpreter.contexts(sandbox_id, "DELETE", f"/{context_id}"):
        return responses.Ok()
