"""The SDK's volumes."""

import builtins
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from space.client.blocking import Blocking, blocking
from space.client.http import Http, fields_of, once, segment
from space.client.sandboxes import all_pages


@dataclass(frozen=True)
class VolumeInfo:
    id: str
    name: str
    size_mib: int
    writer_id: str | None
    stored_bytes: int | None
    saved_at: datetime | None
    failure: str | None
    """Why its last writer's changes were not saved."""
    created_at: datetime

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        return cls(**fields_of(cls, body, "saved_at", "created_at"))


class AsyncVolumes:
    def __init__(self, http: Http) -> None:
        self._http = http

    async def create(self, name: str, *, size_mib: int | None = None) -> VolumeInfo:
        """Creates an empty volume, by default of 10 GiB."""
        return VolumeInfo.from_json(
            await self._http.call("POST", "/v1/volumes", {"name": name, "size_mib": size_mib}, once())
        )

    async def get(self, name: str) -> VolumeInfo:
        return VolumeInfo.from_json(await self._http.call("GET", f"/v1/volumes/{segment(name)}"))

    async def list(self) -> builtins.list[VolumeInfo]:
        return [VolumeInfo.from_json(each) for each in await all_pages(self._http, "/v1/volumes")]

    async def grow(self, name: str, *, size_mib: int) -> VolumeInfo:
        return VolumeInfo.from_json(
            await self._http.call("PATCH", f"/v1/volumes/{segment(name)}", {"size_mib": size_mib})
        )

    async def release(self, name: str) -> VolumeInfo:
        """Takes a volume from its writer, and keeps its last save. Deleting the writer saves the rest."""
        return VolumeInfo.from_json(await self._http.call("POST", f"/v1/volumes/{segment(name)}:release"))

    async def delete(self, name: str) -> None:
        await self._http.delete(f"/v1/volumes/{segment(name)}")


class Volumes(Blocking[AsyncVolumes]):
    """Named disks that outlive sandboxes. `create(volumes={"/data": NAME})` mounts one."""

    create = blocking(AsyncVolumes.create)
    get = blocking(AsyncVolumes.get)
    list = blocking(AsyncVolumes.list)
    grow = blocking(AsyncVolumes.grow)
    release = blocking(AsyncVolumes.release)
    delete = blocking(AsyncVolumes.delete)
