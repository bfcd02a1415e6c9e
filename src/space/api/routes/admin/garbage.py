"""An operator's routes for seeing what takes the disk, and for collecting garbage now."""

from dataclasses import asdict
from typing import Annotated

from fastapi import Query
from pydantic import BaseModel, Field

from space.api.dependencies import Garbage
from space.api.middleware.auth import operator_router
from space.api.openapi import INCUBATING
from space.api.schemas.responses import Page

router = operator_router("garbage")


class Collected(BaseModel):
    records: int = Field(description="Rows that had expired.")
    snapshots: int
    volumes: int
    templates: int
    chunks: int = Field(description="In the object store.")
    cache_bytes: int = Field(description="From the nodes' disk caches.")


class FilesOfKind(BaseModel):
    count: int
    size_bytes: int = Field(description="A block that several entries share counts for each.")
    unused_bytes: int = Field(description="What a collection could remove now.")


class NodeDisk(BaseModel):
    node: str
    free_bytes: int
    budget_bytes: int = Field(description="The size that the disk cache is kept to.")
    cached_bytes: int = Field(description="What counts against the budget.")
    kinds: dict[str, FilesOfKind]


@router.get("/disks", openapi_extra=INCUBATING)
async def list_disks(garbage: Garbage) -> Page[NodeDisk]:
    """List what takes the disk of each node that answers, all on one page."""
    by_node = await garbage.disk_usage()
    return Page(
        data=[NodeDisk(node=node, **asdict(disk)) for node, disk in by_node.items()], next_cursor=None
    )


@router.post("/garbage:collect", openapi_extra=INCUBATING)
async def collect_garbage(
    garbage: Garbage,
    empty_caches: Annotated[bool, Query(description="Remove every unused file of the disk caches.")] = False,
) -> Collected:
    """Collect garbage now, and count what was removed. The server also does this periodically."""
    return Collected(**await garbage.collect_everything(empty_caches=empty_caches))
