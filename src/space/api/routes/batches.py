"""Routes that create or delete many sandboxes at once."""

from typing import ClassVar, Self

from pydantic import BaseModel, Field

from space.api.abandonment import Abandonment
from space.api.dependencies import CurrentCaller, Idempotency, Lifecycle, Prefer
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.routes.sandboxes import Creator
from space.api.schemas import responses
from space.api.schemas.fields import Body, Count, Metadata
from space.api.schemas.requests import CreateSandbox
from space.control.records.operations import OperationRecord
from space.control.records.sandboxes import metadata_as_text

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

    @classmethod
    def of(cls, batch: list[OperationRecord]) -> Self:
        ids = [operation.sandbox_id for operation in batch]
        return cls(sandbox_ids=ids, data=list(map(responses.Accepted.of, batch)))


@router.post("/sandboxes:batch_create", status_code=202, openapi_extra=INCUBATING)
async def create_sandboxes(
    creator: Creator, body: BatchCreate, idempotency: Idempotency, prefer: Prefer, abandonment: Abandonment
) -> Batch:
    """Create several sandboxes with the same settings."""
    batch = await creator.create(body, body.count, key := idempotency.key(body))
    return Batch.of(await abandonment.watch(key, batch, prefer.wait_all(batch)))


@router.post("/sandboxes:batch_delete", status_code=202, openapi_extra=INCUBATING)
async def delete_sandboxes(
    lifecycle: Lifecycle, caller: CurrentCaller, body: BatchDelete, idempotency: Idempotency, prefer: Prefer
) -> Batch:
    """Delete the sandboxes that have this metadata. If the batch is full, repeat the call for the rest."""
    pairs = list(metadata_as_text(body.metadata).items())
    batch = await lifecycle.delete_matching(caller, pairs, idempotency.key(body))
    return Batch.of(await prefer.wait_all(batch))
