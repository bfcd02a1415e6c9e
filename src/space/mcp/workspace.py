"""The sandboxes and checkpoints of one server.

The model knows them by names that mean something only here. No id that it gives ever reaches the
API, so it can touch nothing else that the key could.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import Self

from space.client import AsyncClient, AsyncSandbox
from space.client.options import SandboxOptions
from space.client.sandboxes import ON_QUEUED
from space.client.sync import sandbox as syncing
from space.mcp import orphans
from space.mcp.config import ServerConfig
from space.model.errors import (
    CapacityUnavailable,
    FailedPrecondition,
    InvalidRequest,
    NotFound,
    NotReady,
    SpaceError,
)
from space.model.text import printable
from space.tasks import Tasks, in_background

MAIN = "main"

_MADE_BY = {"made_by": "space mcp"}
_CLOSE_TIMEOUT_S = 60

logger = logging.getLogger(__name__)


class Workspace:
    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.preparing: str | None = None
        """What the first sandbox is waiting for, while it is."""
        self.shell_name = f"mcp-{secrets.token_hex(4)}"
        """In each sandbox. It is this process's own, since another may share the sandbox as another user."""
        self._client: AsyncClient | None = None
        self._sandboxes: dict[str, AsyncSandbox] = {}
        self._snapshot_ids: dict[tuple[str, str], str] = {}
        self._fork_numbers = count(1)
        self._opening: asyncio.Task[SpaceError | None] | None = None
        self._lock = asyncio.Lock()
        self._is_closed = False
        self._tasks = Tasks()

    async def sync(self) -> None:
        """Syncs the main sandbox's directories. A failure is a warning, and the next call tries again."""
        if main := self._sandboxes.get(MAIN):
            try:
                for report in await main.sync(thorough=False):
                    syncing.warn_of(report)
            except SpaceError as error:
                syncing.warn(f"the mounted directories are not synced: {error.message}")

    async def sandbox(self, name: str) -> AsyncSandbox:
        self._require_open()
        if name == MAIN and MAIN not in self._sandboxes:
            await self._wait_opened()
        if name not in self._sandboxes:
            known = _listed({MAIN: None} | self._sandboxes)
            raise InvalidRequest(f"there is no sandbox {printable(name, 80)!r}; the sandboxes are: {known}")
        return self._sandboxes[name]

    async def checkpoint(self, name: str, checkpoint: str) -> None:
        sandbox = await self.sandbox(name)
        async with self._lock:
            self._require_open()
            if (name, checkpoint) in self._snapshot_ids:
                raise InvalidRequest(f"{name} has a checkpoint {checkpoint!r}; discard it, or use a new name")
            if len(self._snapshot_ids) >= self.config.max_checkpoints:
                held = _listed(f"{each} (of {owner})" for owner, each in self._snapshot_ids)
                raise InvalidRequest(
                    f"the limit is {self.config.max_checkpoints} checkpoints; discard one of: {held}"
                )
            snapshot = await sandbox.checkpoint(
                orphans.snapshot_name(checkpoint), temporary=not self.config.keep
            )
            self._snapshot_ids[name, checkpoint] = snapshot.id
            if self.config.keep:
                logger.info("The checkpoint %s of %s is %s.", checkpoint, name, snapshot.id)

    async def rollback(self, name: str, checkpoint: str) -> None:
        sandbox = await self.sandbox(name)
        await sandbox.rollback(self._snapshot_id(name, checkpoint))

    async def fork(self, name: str, copies: int) -> list[str]:
        sandbox = await self.sandbox(name)
        async with self._lock:
            self._require_open()
            forks = [each for each in self._sandboxes if each != MAIN]
            if len(forks) + copies > self.config.max_forks:
                raise InvalidRequest(
                    f"the limit is {self.config.max_forks} forks; those to discard are: {_listed(forks)}"
                )
            metadata = {**_MADE_BY, **(await sandbox.info()).metadata}
            async with self._limiting_wait_for_room():
                children = await sandbox.fork(copies, metadata=metadata)
            return [self._add(f"fork-{next(self._fork_numbers)}", child) for child in children]

    async def discard_checkpoint(self, name: str, checkpoint: str) -> None:
        async with self._lock:
            self._snapshot_id(name, checkpoint)
            await self._delete_checkpoint(name, checkpoint)

    async def discard_fork(self, name: str) -> None:
        # A new one would have the first policy again, though the operator may have narrowed it since.
        if name == MAIN:
            raise InvalidRequest(f"{MAIN} cannot be discarded; name a fork, or a checkpoint")
        async with self._lock:
            await self.sandbox(name)
            await self._delete(name)

    async def recover(self, name: str) -> str | None:
        """After a failed call, restarts a sandbox that has ended, and returns what happened to it."""
        async with self._lock:
            if self._is_closed or not (sandbox := self._sandboxes.get(name)):
                return None
            try:
                info = await sandbox.info()
            except NotFound:
                info = None
            if not info or info.state in ("deleting", "deleted"):
                if sandbox.id == self.config.sandbox_id:
                    return f"{name} has been deleted from outside."
                await self._delete(name, keep_checkpoints=self.config.keep)
                then = " The next call starts an empty one." if name == MAIN else ""
                return f"{name} has been deleted from outside, with its files and checkpoints.{then}"
            if info.state not in ("failed", "stopped"):
                return None
            ended = f"{name} had {info.state} ({printable(info.failure or 'on request')})."
            try:
                async with self._limiting_wait_for_room():
                    source = await sandbox.start_from_disk()
            except CapacityUnavailable as full:
                return (
                    f"{ended} Its processes are gone, and it has not started yet: {printable(full.message)}"
                )
            files = {"own": "its files", "snapshot": "the files it had when last saved"}.get(source)
            return (
                f"{ended} It has been started again with no processes, and {files or 'none of your files'}."
            )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_closed = True
        try:
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await self._tasks.aclose()
                async with self._lock:  # A fork under way must be known before it can be deleted.
                    await self._clean_up()
        except TimeoutError:
            logger.warning("Space did not answer, so these may remain: %s", self._ids())
        if self._client:
            await self._client.close()

    @asynccontextmanager
    async def _limiting_wait_for_room(self) -> AsyncIterator[None]:
        """For a holder of the lock, which keeps the model from discarding a fork to make room."""
        messages = []

        def on_queued(message: str) -> None:
            messages.append(message)
            limit.reschedule(asyncio.get_running_loop().time() + self.config.startup_wait_s)

        token = ON_QUEUED.set(on_queued)
        try:
            async with asyncio.timeout(None) as limit:
                yield
        except TimeoutError:
            raise CapacityUnavailable(f"it took too long {messages[0]}") from None
        finally:
            ON_QUEUED.reset(token)

    async def _clean_up(self) -> None:
        if not self.config.keep:
            deletions = (_attempt(self._delete(name), f"delete {name}") for name in list(self._sandboxes))
            await asyncio.gather(*deletions)
        elif self._sandboxes:
            logger.info("Kept: %s", self._ids())

    async def _wait_opened(self) -> None:
        """Waits for the first sandbox. Its start goes on if the caller gives up, so no build is repeated."""
        opening = self._opening = self._opening or self._tasks.start(self._open(), "open")
        if not (await asyncio.wait([opening], timeout=self.config.startup_wait_s))[0]:
            raise NotReady(
                "the sandbox is still being prepared, which takes a few minutes the first time. "
                f"Nothing was done: repeat this call. Now at: {self.preparing}"
            )
        if self._opening is opening:  # A failure is told once, and the next call tries again.
            self._opening = None
        if error := opening.result():
            raise FailedPrecondition(
                f"no sandbox could be had: {error.message} {error.details.get('hint', '')}"
            )

    async def _open(self) -> SpaceError | None:
        try:
            self.preparing = "starting Space"
            await asyncio.wrap_future(in_background(self.config.ensure_server))
            if not self._client:
                self._client = AsyncClient()
                if not self.config.keep and not self.config.sandbox_id:
                    self._tasks.start(self._renew(), "renew")
            self.preparing = "starting the sandbox"
            ON_QUEUED.set(self._on_queued)
            self._add(MAIN, await self._create_or_connect(self._client))
            self._opening = None
        except SpaceError as error:
            logger.warning("No sandbox could be had: %s", printable(error.message))
            return error
        except OSError as error:
            return SpaceError(str(error))
        finally:
            self.preparing = None
        return None

    async def _create_or_connect(self, client: AsyncClient) -> AsyncSandbox:
        if self.config.sandbox_id:
            sandbox = await client.connect(self.config.sandbox_id)
            if (await sandbox.info()).state in ("paused", "suspended"):
                await sandbox.wake()
            return sandbox
        options: SandboxOptions = {
            **self.config.options,
            **orphans.idle_options(self.config),
            "metadata": {**_MADE_BY, **(self.config.options.get("metadata") or {})},
            "on_build_log": self._on_build_log,
        }
        return await client.create(self.config.template, **options)

    def _on_queued(self, message: str) -> None:
        self.preparing = printable(message, 200)
        logger.info("%s", printable(message))

    def _on_build_log(self, line: str) -> None:
        self.preparing = f"building its template: {printable(line, 200)}"
        logger.info("%s", printable(line))

    async def _renew(self) -> None:
        lease_s = orphans.lease_s(self.config)
        while True:
            await asyncio.sleep(lease_s / 4)
            for sandbox in list(self._sandboxes.values()):
                with suppress(SpaceError):  # The next round tries again.
                    await sandbox.set_timeout(lease_s)

    def _add(self, name: str, sandbox: AsyncSandbox) -> str:
        self._sandboxes[name] = sandbox
        logger.info("%s is %s.", name, sandbox.id)
        return name

    async def _delete(self, name: str, *, keep_checkpoints: bool = False) -> None:
        if keep_checkpoints:
            self._snapshot_ids = {key: each for key, each in self._snapshot_ids.items() if key[0] != name}
        checkpoints = [each for owner, each in self._snapshot_ids if owner == name]
        await asyncio.gather(*(self._delete_checkpoint(name, each) for each in checkpoints))
        if self._sandboxes[name].id != self.config.sandbox_id:
            await self._sandboxes[name].delete(missing_ok=True)
        else:
            with suppress(SpaceError):  # It may never have been opened.
                await self._sandboxes[name].shell(self.shell_name).close()
        del self._sandboxes[name]

    async def _delete_checkpoint(self, name: str, checkpoint: str) -> None:
        assert self._client
        with suppress(NotFound):
            await self._client.delete_snapshot(self._snapshot_ids[name, checkpoint])
        del self._snapshot_ids[name, checkpoint]

    def _snapshot_id(self, name: str, checkpoint: str) -> str:
        if (name, checkpoint) not in self._snapshot_ids:
            known = _listed(each for owner, each in self._snapshot_ids if owner == name)
            raise InvalidRequest(
                f"{printable(name, 80)} has no checkpoint {checkpoint!r}; its own checkpoints are: {known}"
            )
        return self._snapshot_ids[name, checkpoint]

    def _require_open(self) -> None:
        if self._is_closed:
            raise FailedPrecondition("this server is shutting down")

    def _ids(self) -> str:
        return _listed(sandbox.id for sandbox in self._sandboxes.values())


async def _attempt(work: Awaitable[None], what: str) -> None:
    try:
        await work
    except SpaceError as error:
        logger.warning("Could not %s: %s", what, printable(error.message))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"
