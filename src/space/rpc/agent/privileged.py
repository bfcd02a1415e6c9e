"""A guest's files with root's powers, on behalf of a user who gets what is made."""

import posixpath
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TypeVar

from space.guest.protocol import MAX_COLLECTED_BYTES, MAX_LISTED_FILES
from space.rpc.agent.calls import BaseCall, Call
from space.rpc.agent.files import FilesClient
from space.rpc.agent.replies import DetailedEntry, FileChange, Ok

T = TypeVar("T")

# No change is described in fewer bytes.
_MAX_CHANGES = MAX_COLLECTED_BYTES // 32


@dataclass(frozen=True)
class PrivilegedFiles(FilesClient):
    root: str | None = None
    """A directory that stands for `/`, and that nothing leads out of."""

    async def inspect(self, path: str) -> DetailedEntry:
        return await self._entry("inspect", path=path)

    async def inspect_all(self, path: str, depth: int) -> list[DetailedEntry]:
        async with self._calling("inspect_all", path=path, depth=depth) as call:
            return await call.gather(DetailedEntry, MAX_LISTED_FILES)

    async def put(
        self,
        path: str,
        parts: AsyncIterable[bytes],
        *,
        parents: bool = True,
        only_new: bool = False,
        mode: int | None = None,
        attribute_prefix: str = "",
        attributes: Mapping[str, str] | None = None,
    ) -> DetailedEntry:
        """The attributes replace all extended ones that have the prefix."""
        async with self._calling(
            "put",
            path=path,
            parents=parents,
            # Version 1 reads it, and would replace even the kernel's files.
            is_atomic=bool(self.root) or not _is_kernels(posixpath.join(self.cwd or "", path)),
            only_new=only_new,
            mode=mode,
            attribute_prefix=attribute_prefix,
            attributes=attributes or {},
        ) as call:
            await call.expect(Ok)
            return await call.upload(parts, DetailedEntry)

    async def put_directory(self, path: str, parents: bool = True, mode: int | None = None) -> DetailedEntry:
        return await self._entry("put_directory", path=path, parents=parents, mode=mode)

    async def move(self, path: str, new_path: str) -> DetailedEntry:
        return await self._entry("move", path=path, new_path=new_path)

    async def permit(self, path: str, uid: int | None, gid: int | None, mode: int | None) -> DetailedEntry:
        return await self._entry("permit", path=path, uid=uid, gid=gid, mode=mode)

    async def open_collector(self, name: str, path: str, recursive: bool, with_entries: bool) -> None:
        asked = {"name": name, "path": path, "recursive": recursive, "with_entries": with_entries}
        await self._of_collector(lambda call: call.wait_for(Ok), "open_collector", **asked)

    async def take_collected(self, name: str) -> list[FileChange]:
        return await self._of_collector(
            lambda call: call.gather(FileChange, _MAX_CHANGES), "take_collected", name=name
        )

    async def close_collector(self, name: str) -> None:
        await self._of_collector(lambda call: call.wait_for(Ok), "close_collector", name=name)

    async def _of_collector(
        self, read: Callable[[Call], Awaitable[T]], name: str, /, **arguments: object
    ) -> T:
        """The agent answers these itself."""
        caller = {"user": self.user, "cwd": self.cwd, "is_privileged": True, "root": self.root}
        return await self.agent.repeating(read, name, **caller, **arguments)

    async def _entry(self, name: str, /, **arguments: object) -> DetailedEntry:
        async with self._calling(name, **arguments) as call:
            return await call.wait_for(DetailedEntry)

    def _calling(self, name: str, /, **arguments: object) -> AbstractAsyncContextManager[BaseCall]:
        return super()._calling(name, is_privileged=True, root=self.root, **arguments)


def _is_kernels(path: str) -> bool:
    return path.startswith("/") and posixpath.normpath(path).lstrip("/").startswith(("proc/", "sys/"))
