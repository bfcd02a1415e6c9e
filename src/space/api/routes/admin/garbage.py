"""An operator's route for collecting garbage without waiting for its turn."""

from pydantic import BaseModel, Field

from space.api.dependencies import Garbage
from space.api.middleware.auth import operator_router
from space.api.openapi import INCUBATING

router = operator_router("garbage")


class Collected(BaseModel):
    records: int = Field(description="Rows that had expired.")
    snapshots: int
    volumes: int
    templates: int
    chunks: int = Field(description="In the object store.")


@router.post("/garbage:collect", openapi_extra=INCUBATING)
async def collect_garbage(garbage: Garbage) -> Collected:
    """Collect garbage now, and count what was removed. The server also does this periodically."""
    return Collected(**await garbage.collect_everything())
