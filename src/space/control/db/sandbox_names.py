"""Queries for sandboxes' names. A sandbox holds its name in its project until its deletion is requested."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from uuid import UUID

import asyncpg

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.sandboxes import SANDBOX
from space.control.records.sandboxes import SandboxRecord
from space.model.errors import Conflict, NotFound
from space.model.sandbox_names import NAME_TAKEN, NO_SUCH_NAME, check_name

_INDEX = "sandboxes_named"
_HOLDS_NAME = "desired_state <> 'deleted' AND state <> 'deleted'"


async def get(connection: Connection, project_id: UUID, name: str) -> SandboxRecord:
    """If no sandbox holds the name, it finds one whose deletion has failed, so that can be tried again."""
    query = f"""
        SELECT {SANDBOX.columns} FROM sandboxes
        WHERE project_id = $project_id AND name = $name AND state <> 'deleted'
          AND (desired_state <> 'deleted' OR state = 'failed')
        ORDER BY desired_state = 'deleted', id DESC LIMIT 1
    """
    if not (sandbox := await SANDBOX.fetch_optional(connection, query, project_id=project_id, name=name)):
        raise NotFound("the key's project has no sandbox with that name", reason=NO_SUCH_NAME)
    return sandbox


async def require_free(connection: Connection, project_id: UUID, names: Sequence[str | None]) -> None:
    """This only gives an error that names the holder. The index decides a race: see `refusing_duplicates`."""
    if not any(names):
        return
    query = f"""
        SELECT id, name, state FROM sandboxes
        WHERE project_id = $project_id AND name = ANY ($names) AND {_HOLDS_NAME} ORDER BY id LIMIT 1
    """
    if holder := await sql.fetch_row(connection, query, project_id=project_id, names=names):
        raise Conflict(
            f"the name {holder['name']!r} is taken by {holder['id']}, which is {holder['state']}; "
            "delete or rename that sandbox, or choose another name",
            reason=NAME_TAKEN,
            field="name",
            sandbox_id=holder["id"],
        )


@contextmanager
def refusing_duplicates(name: str | None) -> Iterator[None]:
    try:
        yield
    except asyncpg.UniqueViolationError as error:
        if error.constraint_name != _INDEX:
            raise
        raise Conflict(
            f"the name {name!r} has just been taken by another sandbox", reason=NAME_TAKEN, field="name"
        ) from None


async def rename(connection: Connection, sandbox: SandboxRecord, name: str) -> None:
    """An empty name removes it. The caller has locked the sandbox."""
    if name == (sandbox.name or ""):
        return
    check_name(name)
    await require_free(connection, sandbox.project_id, [name])
    with refusing_duplicates(name):
        query = "UPDATE sandboxes SET name = nullif($name, '') WHERE id = $id"
        await sql.execute(connection, query, id=sandbox.id, name=name)


async def restore(connection: Connection, sandbox_id: str) -> None:
    """Undoes a request for deletion. If the name has been taken since, the end of the id is added to it."""
    suffix = ""
    query = "UPDATE sandboxes SET desired_state = 'running', name = name || $suffix WHERE id = $id"
    while True:
        try:
            async with connection.transaction():
                await sql.execute(connection, query, id=sandbox_id, suffix=suffix)
            return
        except asyncpg.UniqueViolationError:
            suffix += f"-{sandbox_id[-12:]}"
