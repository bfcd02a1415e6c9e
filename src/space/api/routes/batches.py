"""Routes that create or delete many sandboxes at once."""

from typing import ClassVar

from pydantic import BaseModel, Field

from space.api.context import IdempotencyHeader, Managing, Prefer, RequestContext, management_router, wait_s
from space.api.openapi import INCUBATING
from space.api.schemas import responses
from space.api.schemas.fields import Body, Count, Metadata
from space.api.schemas.requests import CreateSandbox
from space.control.records.operations import OperationRecord
from space.control.records.sandboxes import metadata_as_text
from space.control.services import lifecycle
from space.model import limits

router = management_router("sandboxes")


class BatchCreate(CreateSandbox):
    count: Count


class BatchDelete(Body):
    synonyms: ClassVar = {"labels": "metadata"}
    # Ignoring a filter would delete more than was meant.
    unsupported = ("state", "name", "template", "sandbox_ids", "ids")

    metadata: Metadata = Field(min_length=1, description="All must match.")


class Batch(BaseModel):
    sandbox_ids: list[str]
    data: list[responses.Accepted] = Field(
        description="Each has an operation of its own, and can fail alone."
    )


@router.post("/sandboxes:batch_create", status_code=202, openapi_extra=INCUBATING)
async def create_sandboxes(
    context: Managing, body: BatchCreate, idempotency_key: IdempotencyHeader = None, prefer: Prefer = None
) -> Batch:
    """Create several sandboxes that are alike."""
    key = context.key(idempotency_key, body)
    return await _accepted(
        context,
        await context.create(body.parsed(context.plane.settings.default_registry), body.count, key),
        prefer,
    )


@router.post("/sandboxes:batch_delete", status_code=202, openapi_extra=INCUBATING)
async def delete_sandboxes(
    context: Managing, body: BatchDelete, idempotency_key: IdempotencyHeader = None, prefer: Prefer = None
) -> Batch:
    """Delete the sandboxes that have this metadata. A full batch may have left some, so repeat it then."""
    pairs = list(metadata_as_text(body.metadata).items())
    key = context.key(idempotency_key, body)
    return await _accepted(
        context, await lifecycle.delete_matching(context.plane, context.caller, pairs, key), prefer
    )


async def _accepted(context: RequestContext, batch: list[OperationRecord], prefer: str | None) -> Batch:
    batch = await context.plane.notifications.wait_all(batch, wait_s(prefer, limits.DEFAULT_WAIT_S))
    return Batch(
        sandbox_ids=[operation.sandbox_id for operation in batch],
        data=list(map(responses.Accepted.of, batch)),
    )
