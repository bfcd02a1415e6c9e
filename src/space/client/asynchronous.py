"""The asyncio SDK. Each method is documented on its twin in `synchronous`."""

import builtins
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, Self, Unpack

from space.client import egress, lifecycle, sandboxes
from space.client.address import find_address
from space.client.code import AsyncCodeContexts, CodeContext, Execution, OnText, cell_of, execute
from space.client.commands import RunningCommand
from space.client.egress import BindOptions, EgressEvent, Policy, SecretInfo, SecretOptions, SecretScope
from space.client.events import EventReader, LifecycleEvent
from space.client.files import AsyncFiles
from space.client.http import Http
from space.client.lifecycle import SnapshotInfo
from space.client.nodes import AsyncNodes
from space.client.ports import AsyncPorts
from space.client.templates import AsyncTemplates
from space.client.transport import AsyncTransport
from space.client.values import (
    Argv,
    CommandOptions,
    Duration,
    Metadata,
    Output,
    ProcessInfo,
    Result,
    SandboxInfo,
    SandboxOptions,
)
from space.client.volumes import AsyncVolumes


class AsyncProcess:
    def __init__(self, command: RunningCommand) -> None:
        self.id = command.id
        self._command = command

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        if output := await self._command.read():
            return output
        raise StopAsyncIteration

    async def wait(self) -> Result:
        return await self._command.wait()

    async def signal(self, number: int) -> None:
        await self._command.signal(number)

    async def kill(self) -> None:
        await self._command.kill()

    async def write(self, data: str | bytes) -> None:
        await self._command.write(data)

    async def close_stdin(self) -> None:
        await self._command.close_stdin()

    async def resize(self, columns: int, rows: int) -> None:
        await self._command.resize(columns, rows)

    async def detach(self) -> None:
        await self._command.detach()


class AsyncEventStream:
    def __init__(self, reader: EventReader) -> None:
        self._reader = reader

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> LifecycleEvent:
        return await self._reader.next()

    async def close(self) -> None:
        await self._reader.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncSandbox:
    """`async with await AsyncSandbox.create() as sandbox:` deletes it on the way out."""

    def __init__(self, sandbox_id: str, client: "AsyncClient") -> None:
        self.id = sandbox_id
        self._client = client
        self._http = client._http
        self.files = AsyncFiles(self._http, sandbox_id)
        self.ports = AsyncPorts(self._http, sandbox_id)
        self.code_contexts = AsyncCodeContexts(self._http, sandbox_id)
        self._accepted: dict[str, Any] | None = None
        # Connections belong to one event loop, so there can be no default client for all to share.
        self._own_client: AsyncClient | None = None

    @staticmethod
    async def create(template: str | None = None, **options: Unpack[SandboxOptions]) -> "AsyncSandbox":
        client = AsyncClient()
        return await _owning(client, client.create(template, **options))

    @staticmethod
    async def connect(sandbox_id: str) -> "AsyncSandbox":
        client = AsyncClient()
        return await _owning(client, client.connect(sandbox_id))

    async def info(self) -> SandboxInfo:
        return await sandboxes.info(self._http, self.id)

    async def run(
        self,
        command: Argv,
        *,
        input: str | bytes | None = None,  # noqa: A002
        **options: Unpack[CommandOptions],
    ) -> Result:
        return await RunningCommand.run(self._http, self.id, command, options, input)

    async def stream(self, command: Argv, **options: Unpack[CommandOptions]) -> AsyncProcess:
        return AsyncProcess(await RunningCommand.start(self._http, self.id, command, options, attached=True))

    async def start(self, command: Argv, **options: Unpack[CommandOptions]) -> AsyncProcess:
        return AsyncProcess(await RunningCommand.start(self._http, self.id, command, options, attached=False))

    async def run_code(
        self,
        code: str,
        *,
        language: str | None = None,
        context: CodeContext | str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: Duration | None = None,  # noqa: ASYNC109
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
    ) -> Execution:
        cell = cell_of(code, language, context, env, timeout)
        return await execute(self._http, self.id, cell, on_stdout, on_stderr)

    def process(self, process_id: str) -> AsyncProcess:
        return AsyncProcess(RunningCommand(self._http, self.id, process_id))

    async def processes(self) -> list[ProcessInfo]:
        return await sandboxes.processes(self._http, self.id)

    async def pause(self) -> None:
        await lifecycle.act(self._http, self.id, "pause")

    async def suspend(self) -> None:
        await lifecycle.act(self._http, self.id, "suspend")

    async def wake(self) -> None:
        await lifecycle.act(self._http, self.id, "wake")

    async def start_from_disk(self, *, runtime: str | None = None) -> str:
        return await lifecycle.start_from_disk(self._http, self.id, runtime)

    async def fork(self, count: int = 1, *, metadata: Metadata | None = None) -> list["AsyncSandbox"]:
        ids = await lifecycle.fork(self._http, self.id, count, metadata)
        return [self._child(child_id) for child_id in ids]

    async def checkpoint(self, name: str | None = None, *, temporary: bool = False) -> SnapshotInfo:
        return await lifecycle.checkpoint(self._http, self.id, name, temporary)

    async def rollback(self, snapshot: str | SnapshotInfo) -> None:
        await lifecycle.rollback(self._http, self.id, snapshot)

    async def snapshots(self) -> list[SnapshotInfo]:
        return await lifecycle.snapshots(self._http, self.id)

    async def set_timeout(self, idle_timeout: Duration) -> None:
        await lifecycle.set_timeout(self._http, self.id, idle_timeout)

    async def wait_ready(self) -> Self:
        if self._accepted:
            await sandboxes.wait(self._http, self._accepted)
        return self

    async def events(self, *, after: int | None = None) -> AsyncEventStream:
        return AsyncEventStream(await EventReader(self._http, self.id, None, after).open())

    async def network_policy(self) -> dict[str, Any] | None:
        return await egress.get_policy(self._http, self.id)

    async def set_network_policy(self, policy: Policy | None) -> None:
        await egress.set_policy(self._http, self.id, policy)

    async def suggest_network_policy(self) -> dict[str, Any]:
        return await egress.suggest_policy(self._http, self.id)

    async def egress_events(
        self, *, decision: str | None = None, after: int = 0, limit: int | None = None
    ) -> list[EgressEvent]:
        return await egress.events(self._http, self.id, decision, after, limit)

    async def delete(self, *, missing_ok: bool = False) -> None:
        try:
            await sandboxes.delete(self._http, self.id, missing_ok=missing_ok)
        finally:
            if self._own_client:
                await self._own_client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.delete(missing_ok=True)

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.id}>"

    def _child(self, sandbox_id: str) -> "AsyncSandbox":
        own_client = self._own_client and AsyncClient()
        child = AsyncSandbox(sandbox_id, own_client or self._client)
        child._own_client = own_client
        return child


class AsyncClient:
    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        address = find_address(url, api_key)
        self._http = Http(address, AsyncTransport(address))
        self.templates = AsyncTemplates(self._http)
        self.volumes = AsyncVolumes(self._http)
        self.nodes = AsyncNodes(self._http)

    async def create(self, template: str | None = None, **options: Unpack[SandboxOptions]) -> AsyncSandbox:
        return AsyncSandbox(await sandboxes.create(self._http, template, options), self)

    async def connect(self, sandbox_id: str) -> AsyncSandbox:
        return AsyncSandbox((await sandboxes.info(self._http, sandbox_id)).id, self)

    async def list(
        self, *, state: str | Sequence[str] | None = None, metadata: Metadata | None = None
    ) -> builtins.list[SandboxInfo]:
        return await sandboxes.matching(self._http, state, metadata)

    async def create_many(
        self,
        count: int,
        template: str | None = None,
        *,
        wait: bool = True,
        **options: Unpack[SandboxOptions],
    ) -> builtins.list[AsyncSandbox]:
        batch = await lifecycle.create_many(self._http, count, template, options, waiting=wait)
        made = [AsyncSandbox(accepted["sandbox_id"], self) for accepted in batch]
        for sandbox, accepted in zip(made, batch, strict=True):
            sandbox._accepted = accepted
        return made

    async def delete_many(self, *, metadata: Metadata) -> builtins.list[str]:
        return await lifecycle.delete_many(self._http, metadata)

    async def events(self, *, metadata: Metadata | None = None, after: int | None = None) -> AsyncEventStream:
        return AsyncEventStream(await EventReader(self._http, None, metadata, after).open())

    async def snapshots(self, sandbox_id: str | None = None) -> builtins.list[SnapshotInfo]:
        return await lifecycle.snapshots(self._http, sandbox_id)

    async def delete_snapshot(self, snapshot: str | SnapshotInfo) -> None:
        await lifecycle.delete_snapshot(self._http, snapshot)

    async def store_template(self, template: str) -> str:
        return await lifecycle.store_template(self._http, template)

    async def register_template(self, template: str, *, bucket: str, digest: str) -> None:
        await lifecycle.register_template(self._http, template, digest, bucket)

    async def set_secret(self, name: str, value: str, **options: Unpack[SecretOptions]) -> SecretInfo:
        return await egress.set_secret(self._http, name, value, options)

    async def bind_secret(
        self, name: str, hosts: str | Sequence[str], **options: Unpack[BindOptions]
    ) -> SecretInfo:
        return await egress.bind_secret(self._http, name, hosts, options)

    async def delete_secret(self, name: str, **options: Unpack[SecretScope]) -> None:
        await egress.delete_secret(self._http, name, options)

    async def secrets(self) -> builtins.list[SecretInfo]:
        return await egress.secrets(self._http)

    async def egress_events(
        self,
        sandbox_id: str | None = None,
        *,
        decision: str | None = None,
        after: int = 0,
        limit: int | None = None,
    ) -> builtins.list[EgressEvent]:
        return await egress.events(self._http, sandbox_id, decision, after, limit)

    async def egress_profiles(self) -> dict[str, builtins.list[dict[str, Any]]]:
        return await egress.profiles(self._http)

    async def close(self) -> None:
        await self._http.transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _owning(client: AsyncClient, opening: Awaitable[AsyncSandbox]) -> AsyncSandbox:
    try:
        sandbox = await opening
    except BaseException:
        await client.close()
        raise
    sandbox._own_client = client
    return sandbox
