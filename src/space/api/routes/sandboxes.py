"""Routes for sandboxes and their operations."""

from typing import Annotated

from fastapi import Query

from space.api.context import IdempotencyHeader, Managing, Prefer, management_router, wait_s
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas import responses
from space.api.schemas.fields import MetadataFilter, pairs_of, refuse_near_misses, text_up_to
from space.api.schemas.requests import CreateSandbox, UpdateSandbox
from space.control.db import operations, sandboxes
from space.model import limits
from space.model.errors import InvalidRequest
from space.model.ids import IdKind
from space.model.lifecycle import OperationKind, State

router = management_router("sandboxes")


@router.post("/sandboxes", status_code=202)
async def create_sandbox(
    context: Managing, body: CreateSandbox, idempotency_key: IdempotencyHeader = None, prefer: Prefer = None
) -> responses.Accepted:
    """Create a sandbox, waiting up to 10 seconds for it to run."""
    key = context.key(idempotency_key, body)
    [operation] = await context.create(body.parsed(context.plane.settings.default_registry), None, key)
    return await context.accepted(operation, prefer)


@router.get("/sandboxes")
async def list_sandboxes(
    context: Managing,
    limit: Limit = 0,
    cursor: Cursor = None,
    state: Annotated[
        list[str] | None, Query(description="Any of these, repeated or separated by commas.")
    ] = None,
    metadata: MetadataFilter = None,
    name: Annotated[Annotated[str, text_up_to(limits.MAX_NAME_BYTES)] | None, Query()] = None,
) -> responses.Page[responses.Sandbox]:
    """List the project's sandboxes, or for an admin the organization's, newest first."""
    # A misspelt filter would list everything, and the caller may be about to delete what it gets.
    refuse_near_misses(
        context.request.query_params, ("limit", "cursor", "state", "metadata", "name"), {"status": "state"}
    )
    paging = Paging("sandboxes", limit, cursor)
    async with context.plane.database.connection() as connection:
        rows = await sandboxes.list_page(
            connection,
            context.caller,
            before=paging.last_id,
            limit=paging.to_fetch,
            states=_states(state or []),
            name=name,
            metadata=pairs_of(metadata or []),
        )
    return paging.page([responses.Sandbox.of(row) for row in rows], lambda sandbox: sandbox.id)


@router.get("/sandboxes/{sandbox_id}")
async def get_sandbox(context: Managing, sandbox_id: str) -> responses.Sandbox:
    return responses.Sandbox.of(await context.sandbox(sandbox_id))


@router.patch("/sandboxes/{sandbox_id}", status_code=202, openapi_extra=INCUBATING)
async def update_sandbox(
    context: Managing,
    sandbox_id: str,
    body: UpdateSandbox,
    idempotency_key: IdempotencyHeader = None,
    prefer: Prefer = None,
) -> responses.Accepted:
    """Change a sandbox. Once the operation has succeeded, connections that a new policy forbids are cut."""
    operation = await context.lifecycle_request(sandbox_id, idempotency_key, body).update(body.parsed())
    return await context.accepted(operation, prefer)


@router.delete("/sandboxes/{sandbox_id}", status_code=202)
async def delete_sandbox(
    context: Managing, sandbox_id: str, idempotency_key: IdempotencyHeader = None, prefer: Prefer = None
) -> responses.Accepted:
    """End a sandbox and remove its disk. Its named snapshots stay."""
    operation = await context.lifecycle_request(sandbox_id, idempotency_key).submit(OperationKind.DELETE)
    return await context.accepted(operation, prefer)


@router.post("/sandboxes/{sandbox_id}:{action}", include_in_schema=False)
async def unknown_action() -> None:
    raise InvalidRequest("this server has no such action for a sandbox", field="action")


@router.get("/operations/{operation_id}")
async def get_operation(context: Managing, operation_id: str, prefer: Prefer = None) -> responses.Operation:
    """Read an operation; with `Prefer: wait=SECONDS`, once it has ended."""
    operation_id = IdKind.OPERATION.parse(operation_id, "operation_id")
    async with context.plane.database.connection() as connection:
        operation = await operations.get(connection, context.caller, operation_id)
    return responses.Operation.of(await context.plane.notifications.wait(operation, wait_s(prefer, 0)))


def _states(filters: list[str]) -> list[State]:
    try:
        return [State(name.strip().lower()) for names in filters for name in names.split(",")]
    except ValueError:
        raise InvalidRequest(f"state must be one of {', '.join(State)}", field="state") from None
