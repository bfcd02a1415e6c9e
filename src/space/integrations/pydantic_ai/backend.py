"""One sandbox as a Pydantic AI workspace backend."""

import math
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Unpack

import anyio
from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceCommand,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from space import AsyncClient, AsyncSandbox, SpaceError
from space.client.commands import MAX_RESULT_BYTES
from space.client.options import SandboxOptions
from space.integrations.pydantic_ai.clients import default_client
from space.integrations.pydantic_ai.errors import require_alive, translated
from space.integrations.pydantic_ai.files import WorkspaceFiles

PROVIDER = "space"
_IDLE_TIMEOUT = "10m"


class SpaceSandboxBackend:
    """Creates a sandbox at its first use, or with `ref` attaches to one. It never deletes it.

    `template` and `options` are those of `Client.create`. `env` also applies to an attached sandbox.
    """

    def __init__(
        self,
        template: str | None = None,
        *,
        ref: WorkspaceRef | None = None,
        client: AsyncClient | None = None,
        working_dir: str | None = None,
        user: str | None = None,
        **options: Unpack[SandboxOptions],
    ) -> None:
        if ref and ref.provider != PROVIDER:
            raise ValueError(f"the workspace belongs to {ref.provider!r}, not to {PROVIDER!r}")
        if working_dir is not None and not posixpath.isabs(working_dir):
            raise ValueError(f"working_dir must be an absolute path, not {working_dir!r}")
        if options.get("idle_timeout") is None and options.get("auto_lifecycle") is None:
            options["idle_timeout"] = _IDLE_TIMEOUT  # So it sleeps between turns, and the next one wakes it.
        self._template = template
        self._options = options
        self._ref = ref
        self._client = client
        self._user = user
        self._wanted_dir = working_dir
        self._working_dir: str | None = None
        self._creating = anyio.Lock()

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    async def sandbox(self) -> AsyncSandbox:
        """Returns the sandbox, for the rest of the SDK: checkpoints, ports, policies."""
        client = self._client or default_client()
        if not self._ref:
            async with self._creating:
                self._ref = self._ref or await self._create(client)
        # Not `connect`, which also takes a name: a ref in a message history must not be guessable.
        return AsyncSandbox(self._ref.id, client)

    async def fork(self) -> "SpaceSandboxBackend":
        """Returns the backend of a copy with the same files, memory and running processes."""
        async with translated(sandbox := await self.sandbox()):
            [child] = await sandbox.fork(metadata=self._options.get("metadata"))
        return SpaceSandboxBackend(
            ref=WorkspaceRef(provider=PROVIDER, id=child.id),
            client=self._client,
            working_dir=self._wanted_dir,
            user=self._user,
            **self._options,
        )

    async def working_dir(self) -> str:
        if self._working_dir is None:
            files = WorkspaceFiles(await self.sandbox(), self._user)
            if self._wanted_dir:
                await files.make_directory(self._wanted_dir)
            self._working_dir = await files.realpath(self._wanted_dir or (await files.lstat(".")).path)
        return self._working_dir

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,  # noqa: ASYNC109
    ) -> CommandResult:
        return await self.run_in_directory(command, cwd=".", shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: WorkspaceCommand,
        *,
        cwd: str,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,  # noqa: ASYNC109
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("a string needs shell=True, and a list of arguments shell=False")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds or None, not {timeout!r}")
        cwd = str(PurePosixPath(await self.working_dir(), cwd))
        env = {**(self._options.get("env") or {}), **(env or {})}
        async with translated(sandbox := await self.sandbox()):
            result = await sandbox.run(command, cwd=cwd, env=env, user=self._user, timeout=timeout)
        stdout, stderr = result.stdout, result.stderr
        if result.status == "timed_out":
            message = f"the command timed out after {timeout} s"
            raise WorkspaceTimeoutError(message, stdout=stdout, stderr=stderr)
        if result.status == "signaled":  # Perhaps by the end of its sandbox.
            await require_alive(sandbox)
        if result.truncated:
            message = "the command's output was too long to keep whole; write it to a file"
            raise WorkspaceOutputLimitError(message, limit=MAX_RESULT_BYTES, stdout=stdout, stderr=stderr)
        return CommandResult(exit_code=result.exit_code, stdout=stdout, stderr=stderr)

    async def read_bytes(self, path: str) -> bytes:
        return await (await self._files()).read(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        await (await self._files()).write(path, data)

    async def stat(self, path: str) -> FileEntry:
        return await (await self._files()).stat(path)

    async def exists(self, path: str) -> bool:
        return await (await self._files()).exists(path)

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        return await (await self._files()).list_directory(path)

    async def make_dir(self, path: str) -> None:
        await (await self._files()).make_directory(path)

    async def move(self, src: str, dst: str) -> None:
        await (await self._files()).move(src, dst)

    async def realpath(self, path: str) -> str:
        return await (await self._files()).realpath(posixpath.join(await self.working_dir(), path))

    async def remove(self, path: str) -> None:
        # A link is removed itself, so only what leads to it is resolved.
        working_dir = PurePosixPath(await self.working_dir())
        target = working_dir / path
        real_path = posixpath.normpath(posixpath.join(await self.realpath(str(target.parent)), target.name))
        if working_dir.is_relative_to(real_path):
            raise ValueError(f"cannot remove {path!r}, which is or holds the working directory")
        await (await self._files()).remove(str(target))

    async def _files(self) -> WorkspaceFiles:
        await self.working_dir()  # The first call makes it.
        return WorkspaceFiles(await self.sandbox(), self._user)

    async def _create(self, client: AsyncClient) -> WorkspaceRef:
        """If this is cancelled, the SDK leaves no sandbox, so there is no ref to lose."""
        try:
            return WorkspaceRef(
                provider=PROVIDER, id=(await client.create(self._template, **self._options)).id
            )
        except SpaceError as error:
            if error.retryable:
                raise
            raise WorkspaceUnavailableError(f"cannot create a sandbox: {error.message}") from error
