"""The client for a guest's files. `space.guest.fs` has the agent's side of each call."""

import asyncio
import dataclasses
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from space.guest import compat
from space.guest.protocol import (
    MAX_INLINE_BYTES,
    MAX_LISTED_FILES,
    MAX_POLLED_BYTES,
    FileOp,
    Message,
    Op,
    StepMount,
    encode_inline,
)
from space.model.limits import MIB
from space.model.shape import Shape
from space.rpc.agent.calls import BUSY_TIMEOUT_S, CallConnection, CallStream, unexpected_reply
from space.rpc.agent.client import AgentClient
from space.rpc.agent.replies import (
    ContentHeader,
    FileChange,
    FileEntry,
    KeepAlive,
    MoreEntries,
    Ok,
    Shadowed,
    VolumeDigest,
    VolumeState,
)
from space.tasks import as_stream

T = TypeVar("T")

_MAX_POLLED_CHANGES = MAX_POLLED_BYTES // 32  # No change takes fewer bytes.


class ListedPage(NamedTuple):
    entries: list[FileEntry]
    after: str | None
    """What to pass for the next page, if there is one."""


@dataclass(frozen=True)
class FilesClient:
    """Makes file calls as `user`. Relative paths start in `cwd`, or else in that user's home."""

    agent: AgentClient
    user: str = "root"
    cwd: str | None = None
    is_privileged: bool = False
    """Calls run as root, as in E2B's envd, and `user` owns what they create."""
    with_details: bool = False
    """Every entry is a `DetailedEntry`, and `make_directory` and `rename` return one too."""
    root: str | None = None
    """A directory that a privileged call is confined to, by chroot."""
    find_home: Callable[[], str | None] = lambda: None
    """Returns what `~` stands for, if that is not the user's own home. A privileged call has no `~`."""

    async def stat(self, path: str) -> FileEntry:
        async with self.open_call(FileOp.STAT, path=path) as call:
            return await call.expect(FileEntry)

    async def list_directory(
        self, path: str, depth: int, after: str | None = None, limit: int = MAX_LISTED_FILES
    ) -> ListedPage:
        """An agent before version 3 has no pages. It lists everything, or refuses to."""
        async with self.open_call(FileOp.LIST, path=path, depth=depth, after=after, limit=limit) as call:
            replies = await call.gather(object, MAX_LISTED_FILES + 1)
        entries = [reply for reply in replies[:MAX_LISTED_FILES] if isinstance(reply, FileEntry)]
        if len(entries) == len(replies):
            return ListedPage(entries, None)
        if not (entries and len(entries) == len(replies) - 1 and isinstance(replies[-1], MoreEntries)):
            raise unexpected_reply()
        return ListedPage(entries, replies[-1].after)

    @asynccontextmanager
    async def read(
        self, path: str, offset: int = 0, length: int | None = None
    ) -> AsyncIterator[tuple[ContentHeader, AsyncIterator[bytes]]]:
        """A negative offset counts from the end. Yields exactly as much data as announced, or raises."""

        async def parts(left: int) -> AsyncIterator[bytes]:
            async for part in call.download():
                if (left := left - len(part)) < 0:
                    break
                yield part
            if left:
                raise unexpected_reply()

        async with self.open_call(FileOp.READ, path=path, offset=offset, length=length) as call:
            content = await call.expect(ContentHeader)
            if length is not None and content.length > length:
                raise unexpected_reply()
            yield content, parts(content.length)

    async def write(
        self,
        path: str,
        content: bytes | AsyncIterable[bytes],
        *,
        append: bool = False,
        parents: bool = False,
        only_new: bool = False,
        mode: int | None = None,
        attribute_prefix: str = "",
        attributes: Mapping[str, str] | None = None,
    ) -> FileEntry:
        """`attributes` replace all of the file's extended attributes that have the prefix.

        Up to MAX_INLINE_BYTES as `bytes` go with the request, which saves a round trip.
        """
        inline = (
            encode_inline(content)
            if isinstance(content, bytes) and len(content) <= MAX_INLINE_BYTES
            else None
        )
        async with self.open_call(
            FileOp.WRITE,
            path=path,
            content=inline,
            append=append,
            parents=parents,
            only_new=only_new,
            mode=mode,
            attribute_prefix=attribute_prefix,
            attributes=attributes or {},
        ) as call:
            if inline is None:
                await call.expect(Ok)
            elif isinstance(reply := await call.receive(BUSY_TIMEOUT_S), FileEntry):
                return reply
            elif not isinstance(reply, Ok):  # With which a version 1 agent asks for the data.
                raise unexpected_reply()
            return await call.upload(as_stream(content) if isinstance(content, bytes) else content, FileEntry)

    async def make_directory(
        self, path: str, parents: bool = True, owner: str | None = None, mode: int | None = None
    ) -> FileEntry | None:
        """With `parents`, an unprivileged call accepts a directory that exists, and leaves it unchanged."""
        return await self._change(FileOp.MAKE_DIRECTORY, path=path, parents=parents, owner=owner, mode=mode)

    async def remove(self, path: str, recursive: bool) -> None:
        await self._call(FileOp.REMOVE, Ok, path=path, recursive=recursive)

    async def rename(self, path: str, new_path: str, *, only_new: bool = False) -> FileEntry | None:
        """A privileged call also creates the missing parents of `new_path`."""
        return await self._change(FileOp.RENAME, path=path, new_path=new_path, only_new=only_new)

    async def set_permissions(
        self, path: str, uid: int | None = None, gid: int | None = None, mode: int | None = None
    ) -> FileEntry:
        return await self._call(FileOp.SET_PERMISSIONS, FileEntry, path=path, uid=uid, gid=gid, mode=mode)

    @asynccontextmanager
    async def pack(
        self,
        path: str,
        *,
        as_template: bool = False,
        is_exact: bool = False,
        exclude: Sequence[str] = (),
        gitignore: bool = False,
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Yields a tar. With `is_exact`, a version 2 agent adds devices, sockets and every attribute."""
        async with self.open_call(
            FileOp.PACK,
            path=path,
            as_template=as_template,
            is_exact=is_exact,
            exclude=exclude,
            gitignore=gitignore,
        ) as call:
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
        is_layer: bool = False,
    ) -> None:
        """Unpacks a tar into a directory, which is created if need be. `name` renames its only member.

        With `is_layer` it follows no symbolic link, and replaces whatever is in its way.
        """
        async with self.open_call(
            FileOp.UNPACK,
            path=path,
            keeps_owners=keeps_owners,
            restamps=restamps,
            owner=owner,
            parents_mode=parents_mode,
            name=name,
            is_exact=is_exact,
            is_layer=is_layer,
        ) as call:
            await call.expect(Ok)
            await call.upload(parts, Ok)

    @asynccontextmanager
    async def watch(
        self, path: str, recursive: bool, with_entries: bool = False
    ) -> AsyncIterator[AsyncIterator[FileChange | KeepAlive]]:
        """Yields the changes, which end when the watched path is removed."""

        async def changes() -> AsyncIterator[FileChange | KeepAlive]:
            while not isinstance(reply := await call.receive(), Ok):
                if not isinstance(reply, FileChange | KeepAlive):
                    raise unexpected_reply()
                yield reply
                await asyncio.sleep(0.01 if isinstance(reply, KeepAlive) else 0)

        async with self.open_call(
            FileOp.WATCH, path=path, recursive=recursive, with_entries=with_entries
        ) as call:
            await call.wait_for(Ok)
            yield changes()

    async def create_watcher(self, name: str, path: str, recursive: bool, with_entries: bool) -> None:
        """Starts a watch that keeps its changes in the guest until they are polled."""
        watch = {"name": name, "path": path, "recursive": recursive, "with_entries": with_entries}
        await self._call_watcher(Op.CREATE_WATCHER, lambda call: call.wait_for(Ok), **watch)

    async def poll_watcher(self, name: str) -> list[FileChange]:
        return await self._call_watcher(
            Op.POLL_WATCHER, lambda call: call.gather(FileChange, _MAX_POLLED_CHANGES), name=name
        )

    async def remove_watcher(self, name: str) -> None:
        await self._call_watcher(Op.REMOVE_WATCHER, lambda call: call.wait_for(Ok), name=name)

    async def prepare_volume(self, shape: Shape, index: int, *, empties: bool = False) -> bool:
        """Mounts the working copy's filesystem, and returns whether it has been filled."""
        span = {"offset_bytes": shape.offset_mib(index) * MIB, "size_bytes": shape.volumes_mib[index] * MIB}
        state = await self._call(FileOp.PREPARE_VOLUME, VolumeState, index=index, empties=empties, **span)
        return state.is_filled

    async def digest_volume(self, index: int) -> str:
        """Syncs the working copy to the guest's disk, and returns a digest that changes with it."""
        return (await self._call(FileOp.DIGEST_VOLUME, VolumeDigest, index=index)).digest

    async def mount(self, index: int, path: str, is_read_only: bool, owner: str) -> str | None:
        """Returns the name of a process that still uses the files which the mount hides, if there is one."""
        reply = await self._call(
            FileOp.MOUNT_VOLUME, Ok, index=index, path=path, is_read_only=is_read_only, owner=owner
        )
        return reply.process if isinstance(reply, Shadowed) else None

    async def open_build_storage(self) -> None:
        """Creates `BUILD_DISK` and `BUILD_MEMORY`, which are no part of a template."""
        await self._call(FileOp.OPEN_BUILD_STORAGE, Ok)

    async def mount_for_step(self, mounts: list[StepMount]) -> None:
        await self._call(FileOp.MOUNT_FOR_STEP, Ok, mounts=[dataclasses.asdict(mount) for mount in mounts])

    async def unmount_after_step(self) -> None:
        """Also removes the mount points that were created, and the step's own files."""
        await self._call(FileOp.UNMOUNT_AFTER_STEP, Ok)

    async def _change(self, op: FileOp, /, **arguments: object) -> FileEntry | None:
        if self.with_details:
            return await self._call(op, FileEntry, **arguments)
        await self._call(op, Ok, **arguments)
        return None

    async def _call(self, op: FileOp, reply: type[T], /, **arguments: object) -> T:
        async with self.open_call(op, **arguments) as call:
            return await call.wait_for(reply)

    async def _call_watcher(
        self, op: Op, read: Callable[[CallConnection], Awaitable[T]], /, **arguments: object
    ) -> T:
        return await self.agent.call_with_retry(op, read, **self._options(), **arguments)

    def open_call(self, op: FileOp, /, **arguments: object) -> AbstractAsyncContextManager[CallStream]:
        request = self._options() | arguments
        if compat.names_home(request):
            request["home"] = self.find_home()
        return self.agent.open_resumable(compat.file_request(op, request))

    def _options(self) -> Message:
        return {
            "user": self.user,
            "cwd": self.cwd,
            "is_privileged": self.is_privileged,
            "with_details": self.with_details,
            "root": self.root,
        }
