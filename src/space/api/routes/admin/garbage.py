"""An operator's route for collecting garbage without waiting for its turn."""

from pydantic import BaseModel, Field

from space.api.context import Managing, operator_router
from space.api.openapi import INCUBATING
from space.control.controllers import expiry

router = operator_router("garbage")


class Collected(BaseModel):
    records: int = Field(description="Rows that had expired.")
    snapshots: int
    volumes: int
    templates: int
    chunks: int = Field(description="In the object store.")


@router.post("/garbage:collect", openapi_extra=INCUBATING)
async def collect_garbage(context: Managing) -> Collected:
    """Remove now what nothing needs any more, and count it. The server also does so by itself."""
    plane = context.plane
    assert plane.collector
    records = await expiry.prune(plane.database, plane.settings)
    return Collected(records=records, **await plane.collector.collect(), chunks=await plane.collector.sweep())
