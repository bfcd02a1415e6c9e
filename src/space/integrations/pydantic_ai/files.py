"""File calls with the meaning that Pydantic AI gives them. Paths are absolute."""

import errno
import os
import posixpath

from pydantic_ai.workspaces import FileEntry

from space import AsyncSandbox, FileInfo
from space.integrations.pydantic_ai.errors import translated

_MAX_LINKS = 40  # As in Linux.


class WorkspaceFiles:
    def __init__(self, sandbox: AsyncSandbox, user: str | None) -> None:
        self._sandbox = sandbox
        self._files = sandbox.files.as_user(user)

    async def read(self, path: str) -> bytes:
        async with translated(self._sandbox, path):
            return await self._files.read(path)

    async def write(self, path: str, data: bytes) -> None:
        try:
            async with translated(self._sandbox, path):
                await self._files.write(path, data)
        except FileExistsError as error:  # It could not make the parent, which is a file.
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path) from error

    async def lstat(self, path: str) -> FileInfo:
        async with translated(self._sandbox, path):
            return await self._files.stat(path)

    async def stat(self, path: str) -> FileEntry:
        if (info := await self.lstat(path)).type == "symlink":
            info = await self.lstat(await self.realpath(path))
        return _entry(path, info)

    async def exists(self, path: str) -> bool:
        try:
            await self.stat(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            return False
        return True

    async def list_directory(self, path: str) -> list[FileEntry]:
        async with translated(self._sandbox, path):
            return [_entry(posixpath.join(path, each.name), each) for each in await self._files.list(path)]

    async def make_directory(self, path: str) -> None:
        async with translated(self._sandbox, path):
            await self._files.mkdir(path)

    async def remove(self, path: str) -> None:
        async with translated(self._sandbox, path):
            await self._files.remove(path, recursive=True)

    async def move(self, source: str, destination: str) -> None:
        await self.make_directory(posixpath.dirname(destination))
        async with translated(self._sandbox, source):
            await self._files.move(source, destination)

    async def realpath(self, path: str) -> str:
        """As `os.path.realpath` in the sandbox, except that a loop of links is an error."""
        resolved, pending, links = "/", path.split("/")[::-1], 0
        while pending:
            if (name := pending.pop()) in ("", "."):
                continue
            if name == "..":
                resolved = posixpath.dirname(resolved)
            elif (target := await self._read_link(child := posixpath.join(resolved, name))) is None:
                resolved = child
            elif (links := links + 1) > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            else:
                resolved = "/" if target.startswith("/") else resolved
                pending += target.split("/")[::-1]
        return resolved

    async def _read_link(self, path: str) -> str | None:
        try:
            return (await self.lstat(path)).symlink_target
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None


def _entry(path: str, info: FileInfo) -> FileEntry:
    size = info.size_bytes if info.type == "file" else None
    return FileEntry(name=posixpath.basename(path), path=path, is_dir=info.is_directory, size=size)
