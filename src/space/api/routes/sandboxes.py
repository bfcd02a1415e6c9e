"""Routes for sandboxes and their operations."""

from dataclasses import dataclass, replace
from typing import Annotated

from fastapi import Query, Request

from space.api.abandonment import Abandonment
from space.api.dependencies import (
    CurrentCaller,
    CurrentSettings,
    Idempotency,
    Lifecycle,
    Operations,
    Prefer,
    Sandboxes,
    Subject,
    TemplateBuilder,
    construct,
    wait_s,
)
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas import responses
from space.api.schemas.fields import MetadataFilter, parse_pairs, reject_misspelt_query, text_up_to
from space.api.schemas.requests import CreateSandbox, UpdateSandbox
from space.control.records.callers import IdempotencyKey
from space.control.records.operations import OperationRecord
from space.control.records.sandboxes import SandboxFilter
from space.model import limits
from space.model.errors import InvalidRequest
from space.model.lifecycle import State

router = management_router("sandboxes")

# Space makes a duplicate name unique by adding to it, which can take it past the limit.
_StoredName = Annotated[str, text_up_to(2 * limits.MAX_NAME_BYTES)]


@dataclass
class SandboxCreator:
    """Handles a single create and a batch alike."""

    sandboxes: Sandboxes
    builder: TemplateBuilder
    settings: CurrentSettings
    caller: CurrentCaller
    subject: Subject

    async def create(
        self, body: CreateSandbox, count: int | None, key: IdempotencyKey | None, *, waits: bool = False
    ) -> list[OperationRecord]:
        request = replace(body.parsed(self.settings.default_registry), caller_waits=waits)
        create = self.builder.create if request.may_need_build else self.sandboxes.create
        created = await create(self.caller, request, count, key)
        self.subject.set(created[0].batch_id or created[0].sandbox_id)
        return created


Creator = Annotated[SandboxCreator, construct(SandboxCreator)]


@router.post("/sandboxes", status_code=202)
async def create_sandbox(
    creator: Creator, body: CreateSandbox, idempotency: Idempotency, prefer: Prefer, abandonment: Abandonment
) -> responses.Accepted:
    """Create a sandbox, waiting up to 10 seconds for it to run."""
    waits = wait_s(prefer.prefer, limits.DEFAULT_WAIT_S) > 0
    [operation] = await creator.create(body, None, key := idempotency.key(body), waits=waits)
    return await abandonment.watch(key, [operation], prefer.accepted(operation))


@router.get("/sandboxes")
async def list_sandboxes(
    request: Request,
    sandboxes: Sandboxes,
    operations: Operations,
    caller: CurrentCaller,
    limit: Limit = 0,
    cursor: Cursor = None,
    state: Annotated[
        list[str] | None, Query(description="Any of these, repeated or separated by commas.")
    ] = None,
    metadata: MetadataFilter = None,
    name: Annotated[_StoredName | None, Query()] = None,
) -> responses.Page[responses.Sandbox]:
    """List the project's sandboxes, or for an admin the organization's, newest first."""
    reject_misspelt_query(request, "limit", "cursor", "state", "metadata", "name", status="state")
    paging = Paging("sandboxes", limit, cursor)
    wanted = SandboxFilter(_states(state or []), parse_pairs(metadata or []), name)
    rows = await sandboxes.list_page(caller, paging, wanted)
    waits = await operations.explain_waits(rows)
    listed = [responses.Sandbox.of(row, waits.get(row.id)) for row in rows]
    return paging.page(listed, lambda sandbox: sandbox.id)


@router.get("/sandboxes:find", openapi_extra=INCUBATING)
async def find_sandbox(
    sandboxes: Sandboxes, operations: Operations, caller: CurrentCaller, name: Annotated[_StoredName, Query()]
) -> responses.Sandbox:
    """Get the sandbox that has this name in the key's project."""
    sandbox = await sandboxes.get_by_name(caller, name)
    return responses.Sandbox.of(sandbox, (await operations.explain_waits([sandbox])).get(sandbox.id))


@router.get("/sandboxes/{sandbox_id}")
async def get_sandbox(
    sandboxes: Sandboxes, operations: Operations, caller: CurrentCaller, sandbox_id: str
) -> responses.Sandbox:
    sandbox = await sandboxes.get(caller, sandbox_id)
    return responses.Sandbox.of(sandbox, (await operations.explain_waits([sandbox])).get(sandbox.id))


@router.patch("/sandboxes/{sandbox_id}", status_code=202, openapi_extra=INCUBATING)
async def update_sandbox(
    lifecycle: Lifecycle,
    caller: CurrentCaller,
    sandbox_id: str,
    body: UpdateSandbox,
    idempotency: Idempotency,
    prefer: Prefer,
) -> responses.Accepted:
    """Update a sandbox. When the operation succeeds, connections that a new policy forbids are closed."""
    key = idempotency.key(body)
    return await prefer.accepted(await lifecycle.update(caller, sandbox_id, body.parsed(), key))


@router.delete("/sandboxes/{sandbox_id}", status_code=202)
async def delete_sandbox(
    lifecycle: Lifecycle, caller: CurrentCaller, sandbox_id: str, idempotency: Idempotency, prefer: Prefer
) -> responses.Accepted:
    """Delete a sandbox and its disk. Its named snapshots are kept."""
    return await prefer.accepted(await lifecycle.delete(caller, sandbox_id, idempotency.key()))


@router.post("/sandboxes/{sandbox_id}:{action}", include_in_schema=False)
async def unknown_action() -> None:
    raise InvalidRequest("this server has no such action for a sandbox", field="action")


@router.get("/operations/{operation_id}")
async def get_operation(
    operations: Operations, caller: CurrentCaller, operation_id: str, prefer: Prefer
) -> responses.Operation:
    """Get an operation. With `Prefer: wait=SECONDS`, wait for it to end first."""
    operation = await prefer.wait(await operations.get(caller, operation_id), 0)
    return responses.Operation.of(operation, await operations.explain_wait(operation))


def _states(filters: list[str]) -> list[State]:
    try:
        return [State(name.strip().lower()) for names in filters for name in names.split(",")]
    except ValueError:
        raise InvalidRequest(f"state must be one of {', '.join(State)}", field="state") from None
