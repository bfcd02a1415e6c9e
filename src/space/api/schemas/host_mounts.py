"""A directory of the server's host, in a create and in a sandbox's description."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field

from space.api.schemas.fields import UserName, text_up_to
from space.model import host_mounts, limits
from space.model.egress.destinations import StrictModel


class NewHostMount(StrictModel):
    host_path: Annotated[
        str, text_up_to(limits.MAX_PATH_BYTES - 1), AfterValidator(host_mounts.normalize_host_path)
    ] = Field(description="On the server's host, within `mount_roots`, with no link.", examples=["/srv/app"])
    mount: Annotated[str, text_up_to(limits.MAX_PATH_BYTES // 4)]
    permissions: Literal["rw", "ro"] = "rw"
    user: UserName | None = Field(None, description="Who appears to own it. By default, the template's user.")
    directory_id: Annotated[str, text_up_to(256)] | None = Field(
        None, description="`BOOT_ID:DEVICE:INODE` as the client sees them. Any other directory is refused."
    )

    def parsed(self, point: str) -> host_mounts.HostMountRequest:
        mount = host_mounts.HostMount(self.host_path, point, self.permissions == "ro", self.user)
        return host_mounts.HostMountRequest(mount, self.directory_id)


class HostMount(BaseModel):
    host_path: str
    mount: str
    permissions: Literal["rw", "ro"]

    @classmethod
    def of(cls, mount: host_mounts.HostMount) -> Self:
        return cls(
            host_path=mount.host_path, mount=mount.path, permissions="ro" if mount.is_read_only else "rw"
        )
