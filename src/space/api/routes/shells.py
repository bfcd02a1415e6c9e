"""Routes for persistent shells. A command runs in one through the commands route."""

import secrets
from datetime import UTC, datetime
from typing import Annotated, ClassVar, Literal, Self

from fastapi import Path
from pydantic import BaseModel, Field

from space.api.dependencies import Guests, Idempotency, PathSandbox, Sessions
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging, id_of_name
from space.api.routes.commands import Agents
from space.api.schemas import responses
from space.api.schemas.fields import ShellName
from space.api.schemas.requests import ProcessEnvironment
from space.control.records.sessions import CommandRequest
from space.model.digests import hex_of
from space.model.idle import ActivitySource
from space.model.tenancy import Role
from space.rpc.agent.replies import ShellEntry
from space.rpc.agent.shells import ShellsClient

router = management_router("shells", reads=Role.MEMBER, reads_sandbox=True)

_SHELLS = "/sandboxes/{sandbox_id}/shells"

PathName = Annotated[ShellName, Path()]


class OpenShell(ProcessEnvironment):
    synonyms: ClassVar = ProcessEnvironment.synonyms | {"shell": "name"}

    name: ShellName | None = Field(
        None, description="Unique among the sandbox's open shells. By default, a new one."
    )


class Shell(BaseModel):
    name: str
    state: Literal["idle", "busy", "ended"]
    end_reason: str | None = Field(description="Why it has ended.")
    pid: int
    user: str
    is_bash: bool = Field(description="False in an image that has no bash.")
    opened_at: datetime

    @classmethod
    def of(cls, entry: ShellEntry) -> Self:
        return cls(
            name=entry.name,
            state="ended" if entry.ending else "busy" if entry.is_busy else "idle",
            end_reason=entry.ending,
            pid=entry.pid,
            user=entry.user,
            is_bash=entry.is_bash,
            opened_at=datetime.fromtimestamp(entry.opened_at, UTC),
        )


@router.post(_SHELLS, status_code=201, openapi_extra=INCUBATING)
async def open_shell(
    sandboxes: PathSandbox,
    guests: Guests,
    sessions: Sessions,
    sandbox_id: str,
    idempotency: Idempotency,
    body: OpenShell | None = None,
) -> Shell:
    """Open a shell that keeps its directory, variables and functions between commands."""
    body = body or OpenShell.model_validate({})
    once = hex_of(key.digest) if (key := idempotency.key(body)) else secrets.token_hex(16)
    sandbox = await guests.wait_running(await sandboxes.get(sandbox_id), ActivitySource.COMMAND)
    options = await sessions.resolve(sandbox, CommandRequest([], body.env, body.cwd, body.user, None))
    shells = ShellsClient(guests.agent(sandbox.id))
    return Shell.of(await shells.open(body.name or f"shell-{once[:12]}", options, once))


@router.get(_SHELLS, openapi_extra=INCUBATING)
async def list_shells(
    agents: Agents, sandbox_id: str, limit: Limit = 0, cursor: Cursor = None
) -> responses.Page[Shell]:
    """List the open shells, and the last that have ended, by name."""
    paging = Paging("shells", limit, cursor)
    listed = sorted(await ShellsClient(await agents.get(sandbox_id)).list(), key=lambda entry: entry.name)
    later = [Shell.of(entry) for entry in listed if entry.name > paging.last_name]
    return paging.page(later, lambda shell: id_of_name(shell.name))


@router.get(f"{_SHELLS}/{{name}}", openapi_extra=INCUBATING)
async def get_shell(agents: Agents, sandbox_id: str, name: PathName) -> Shell:
    return Shell.of(await ShellsClient(await agents.get(sandbox_id)).get(name))


@router.delete(f"{_SHELLS}/{{name}}", openapi_extra=INCUBATING)
async def close_shell(agents: Agents, sandbox_id: str, name: PathName) -> responses.Ok:
    """Kill a shell's unfinished commands, and end it. Its background jobs keep running."""
    await ShellsClient(await agents.get(sandbox_id)).close(name)
    return responses.Ok()
