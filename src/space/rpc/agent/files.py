"""A guest's files, through its agent."""

import asyncio
import dataclasses
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass

from space.guest.protocol import MAX_LISTED_FILES
from space.model.limits import MIB
from space.model.shape import Shape
from space.rpc.agent.calls import BaseCall, out_of_turn
from space.rpc.agent.client import AgentClient
from space.rpc.agent.replies import (
    ContentHeader,
    FileChange,
    FileEntry,
    KeepAlive,
    Ok,
    VolumeDigest,
    VolumeState,
)


@dataclass(frozen=True)
class StepMount:
    """One mount of a build's RUN."""

    target: str
    source: str | None
    """A path in the guest, or None for a new tmpfs."""
    is_read_only: bool
    size_bytes: int = 0
    access: tuple[int, int, int] | None = None
    """A mode, uid and gid to give the source."""


@dataclass(frozen=True)
class FilesClient:
    """As one user sees them. Relative paths start in `cwd`, or else in that user's home."""

    agent: AgentClient
    user: str = "root"
    cwd: str | None = None

    async def stat(self, path: str) -> FileEntry:
        async with self._calling("describe", path=path) as call:
            return await call.expect(FileEntry)

    async def entries(self, path: str, depth: int) -> list[FileEntry]:
        async with self._calling("list_directory", path=path, depth=depth) as call:
            return await call.gather(FileEntry, MAX_LISTED_FILES)

    @asynccontextmanager
    async def reading(
        self, path: str, offset: int = 0, length: int | None = None
    ) -> AsyncIterator[tuple[ContentHeader, AsyncIterator[bytes]]]:
        """A negative offset counts from the end. There is exactly as much data as announced, or an error."""

        async def parts(left: int) -> AsyncIterator[bytes]:
            async for part in call.download():
                if (left := left - len(part)) < 0:
                    break
                yield part
            if left:
                raise out_of_turn()

        async with self._calling("read", path=path, offset=offset, length=length) as call:
            content = await call.expect(ContentHeader)
            if length is not None and content.length > length:
                raise out_of_turn()
            yield content, parts(content.length)

    async def write(
        self,
        path: str,
        parts: AsyncIterable[bytes],
        *,
        append: bool = False,
        parents: bool = False,
        mode: int | None = None,
    ) -> FileEntry:
        async with self._calling("write", path=path, append=append, parents=parents, mode=mode) as call:
            await call.expect(Ok)
            return await call.upload(parts, FileEntry)

    async def make_directory(self, path: str, parents: bool = True, owner: str | None = None) -> None:
        await self._do("make_directory", path=path, parents=parents, owner=owner)

    async def remove(self, path: str, recursive: bool) -> None:
        await self._do("remove", path=path, recursive=recursive)

    async def rename(self, path: str, new_path: str) -> None:
        await self._do("rename", path=path, new_path=new_path)

    @asynccontextmanager
    async def packing(
        self, path: str, *, as_template: bool = False, is_exact: bool = False
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """With `is_exact`, an agent that can also sends devices, sockets and every attribute."""
        async with self._calling("pack", path=path, as_template=as_template, is_exact=is_exact) as call:
            await call.expect(Ok)
            yield call.download()

    async def unpack(
        self,
        path: str,
        parts: AsyncIterable[bytes],
        *,
        keeps_owners: bool = False,
        restamps: bool = False,
        owner: str | None = None,
        parents_mode: int | None = None,
        name: str | None = None,
        is_exact: bool = False,
    ) -> None:
        """Into a directory, which is made if need be. `name` renames the archive's only member."""
        async with self._calling(
            "unpack",
            version=2 if parents_mode else 1,
            path=path,
            keeps_owners=keeps_owners,
            restamps=restamps,
            owner=owner,
            mode=None,  # Version 1 reads it.
            parents_mode=parents_mode,
            name=name,
            is_exact=is_exact,
        ) as call:
            await call.expect(Ok)
            await call.upload(parts, Ok)

    @asynccontextmanager
    async def watching(
        self, path: str, recursive: bool, with_entries: bool = False
    ) -> AsyncIterator[AsyncIterator[FileChange | KeepAlive]]:
        """They end when what is watched is removed."""

        async def changes() -> AsyncIterator[FileChange | KeepAlive]:
            while not isinstance(reply := await call.receive(), Ok):
                if not isinstance(reply, FileChange | KeepAlive):
                    raise out_of_turn()
                yield reply
                await asyncio.sleep(0.01 if isinstance(reply, KeepAlive) else 0)

        async with self._calling("watch", path=path, recursive=recursive, with_entries=with_entries) as call:
            await call.wait_for(Ok)
            yield changes()

    async def has_volume(self, shape: Shape, index: int, *, empties: bool = False) -> bool:
        """Makes the working copy's filesystem ready, and says whether it has been filled."""
        place = {"offset_bytes": shape.offset_mib(index) * MIB, "size_bytes": shape.volumes_mib[index] * MIB}
        async with self._calling("volume", index=index, empties=empties, **place) as call:
            return (await call.wait_for(VolumeState)).is_filled

    async def digest_volume(self, index: int) -> str:
        """It changes with the working copy, which is then on the guest's disk."""
        async with self._calling("digest_volume", index=index) as call:
            return (await call.wait_for(VolumeDigest)).digest

    async def mount(self, index: int, path: str, is_read_only: bool, owner: str) -> None:
        await self._do("mount", index=index, path=path, is_read_only=is_read_only, owner=owner)

    async def open_build_storage(self) -> None:
        """Makes `BUILD_DISK` and `BUILD_MEMORY`, which are no part of a template."""
        await self._do("open_build_storage")

    async def mount_for_step(self, mounts: list[StepMount]) -> None:
        await self._do("mount_for_step", mounts=[dataclasses.asdict(mount) for mount in mounts])

    async def unmount_after_step(self) -> None:
        """Also removes the mount points that were made, and whatever was there for this step alone."""
        await self._do("unmount_after_step")

    async def _do(self, name: str, /, **arguments: object) -> None:
        async with self._calling(name, **arguments) as call:
            await call.wait_for(Ok)

    def _calling(self, name: str, /, **arguments: object) -> AbstractAsyncContextManager[BaseCall]:
        return self.agent.calling_resumably(name, user=self.user, cwd=self.cwd, **arguments)
