"""The guest's calls for directories from outside: a live one of the host's, or a synced one of a client's."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from space.guest.protocol import FileOp
from space.rpc.agent.files import FilesClient
from space.rpc.agent.replies import Copied, Ok


@dataclass(frozen=True)
class SharingClient(FilesClient):
    is_privileged: bool = True

    async def mount_host_directory(self, index: int, path: str) -> None:
        await self._call(FileOp.MOUNT_HOST_DIRECTORY, Ok, index=index, path=path)

    @asynccontextmanager
    async def scan(
        self, path: str, scan_id: str, *, begins: bool, is_thorough: bool
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        async with self.open_call(
            FileOp.SYNC_SCAN, path=path, scan_id=scan_id, begins=begins, is_thorough=is_thorough
        ) as call:
            await call.wait_for(Ok)
            yield call.download()

    @asynccontextmanager
    async def send(self, path: str, wanted: list[tuple[str, str]]) -> AsyncIterator[AsyncIterator[bytes]]:
        """`wanted` has each copy's relative path and kind."""
        async with self.open_call(FileOp.SYNC_SEND, path=path, wanted=wanted) as call:
            await call.expect(Ok)
            yield call.download()

    async def receive(self, path: str, parts: AsyncIterable[bytes]) -> Copied:
        async with self.open_call(FileOp.SYNC_RECEIVE, path=path) as call:
            await call.expect(Ok)
            return await call.upload(parts, Copied)

    async def commit(self, path: str, scan_id: str, count: int) -> None:
        await self._call(FileOp.SYNC_COMMIT, Ok, path=path, scan_id=scan_id, count=count)
