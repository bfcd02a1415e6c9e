"""The asyncio SDK. `synchronous` has its blocking twin."""

import builtins
import warnings
from collections.abc import Awaitable, Mapping, Sequence
from datetime import datetime
from typing import Any, Self, Unpack

from space.client import commands, history, host_mounts, sandboxes
from space.client.address import ServerAddress, find_address
from space.client.code import AsyncCodeContexts, CodeContext, Execution, OnText, execute, id_of
from space.client.commands import AsyncProcess
from space.client.egress import (
    BindOptions,
    EgressEvent,
    Policy,
    SecretInfo,
    SecretOptions,
    SecretScope,
    with_lists,
)
from space.client.events import AsyncEventStream
from space.client.files import AsyncFiles
from space.client.history import BackgroundProcess, CommandInfo
from space.client.http import Http, once, segment
from space.client.nodes import AsyncNodes
from space.client.options import (
    Argv,
    CommandOptions,
    Duration,
    Metadata,
    SandboxOptions,
    duration,
    filters_of,
    given,
)
from space.client.ports import AsyncPorts
from space.client.results import ProcessInfo, Result
from space.client.sandbox_info import SandboxInfo, SnapshotInfo
from space.client.sandboxes import all_pages, path_of, snapshot_path
from space.client.shells import AsyncShell, ShellInfo, ShellOptions, list_shells, open_shell
from space.client.sync import sandbox as syncing
from space.client.sync.report import SyncReport
from space.client.templates import AsyncTemplates
from space.client.transport import Transport
from space.client.urls import query_of
from space.client.volumes import AsyncVolumes
from space.model.errors import NotFound


class AsyncSandbox:
    """`async with await AsyncSandbox.create() as sandbox:` deletes it on the way out."""

    def __init__(
        self, sandbox_id: str, client: "AsyncClient", accepted: dict[str, Any] | None = None
    ) -> None:
        """`accepted` is the reply to a create that may still be under way."""
        self.id = sandbox_id
        self._client = client
        self._http = client._http
        self._path = path_of(sandbox_id)
        self.files = AsyncFiles(self._http, sandbox_id)
        self.ports = AsyncPorts(self._http, sandbox_id)
        self.code_contexts = AsyncCodeContexts(self._http, sandbox_id)
        self._accepted = accepted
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
        return SandboxInfo.from_json(await self._http.call("GET", self._path))

    async def run(
        self,
        command: Argv,
        *,
        input: str | bytes | None = None,  # noqa: A002
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Runs a command to its end. A failing command is a result, not an exception: see `Result.check`."""
        await syncing.sync_and_warn(self._http, self.id)
        result = await commands.run(self._http, self.id, command, options, input)
        await syncing.sync_and_warn(self._http, self.id)
        return result

    async def stream(self, command: Argv, **options: Unpack[CommandOptions]) -> AsyncProcess:
        await syncing.sync_and_warn(self._http, self.id)
        return await commands.start(self._http, self.id, command, options, attached=True)

    async def spawn(self, command: Argv, **options: Unpack[CommandOptions]) -> AsyncProcess:
        await syncing.sync_and_warn(self._http, self.id)
        return await commands.start(self._http, self.id, command, options, attached=False)

    start = spawn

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
        """Runs a cell in a sandbox of `code-interpreter-v1`. A failure or a timeout is its `error`."""
        cell = {
            "code": code,
            "language": language,
            "context_id": None if context is None else id_of(context),
            "env": dict(env or {}),
            "timeout": None if timeout is None else duration(timeout),
        }
        return await execute(self._http, self.id, cell, on_stdout, on_stderr)

    async def open_shell(self, name: str | None = None, **options: Unpack[ShellOptions]) -> AsyncShell:
        """Opens a shell that keeps its directory, variables and functions between commands."""
        return await open_shell(self._http, self.id, name, **options)

    def shell(self, name: str) -> AsyncShell:
        """Returns a shell that any client has opened, or a fork's copy of its parent's."""
        return AsyncShell(self._http, self.id, name)

    async def shells(self) -> list[ShellInfo]:
        return await list_shells(self._http, self.id)

    def process(self, process_id: str) -> AsyncProcess:
        return AsyncProcess(self._http, self.id, process_id)

    async def processes(self) -> list[ProcessInfo]:
        return [
            ProcessInfo.from_json(each) for each in await all_pages(self._http, f"{self._path}/processes")
        ]

    async def history(
        self, *, running: bool = False, since: datetime | None = None, limit: int | None = None
    ) -> list[CommandInfo]:
        """Lists the commands that have run or are running, newest first. It does not wake the sandbox."""
        return await history.list_commands(self._http, self.id, running=running, since=since, limit=limit)

    async def background_processes(self) -> list[BackgroundProcess]:
        """Lists the processes that commands have left running after their own end, such as `server &`."""
        return await history.list_background(self._http, self.id, wake=True)

    async def kill_background(self, pid: int, *, signal: int | None = None) -> None:
        """Kills one of those and its descendants, and waits until they are gone; or only signals them."""
        await history.kill_background(self._http, self.id, pid, signal)

    async def rename(self, name: str | None) -> None:
        """Raises Conflict if another sandbox of the project has the name. None removes the name."""
        await sandboxes.rename(self._http, self.id, name)

    async def pause(self) -> None:
        """Freezes the sandbox in the host's memory. That is quick, and not durable."""
        await self._act("pause")

    async def suspend(self) -> None:
        """Stores the sandbox's memory and disk durably, and frees its room on the host."""
        await self._act("suspend")

    async def wake(self) -> None:
        """Undoes a pause or a suspend."""
        await self._act("wake")

    async def stop(self) -> None:
        """Ends the processes and stores the files durably. `start_from_disk` boots it again."""
        await self._act("stop")

    async def resize(self, *, vcpu: int | None = None, memory_mib: int | None = None) -> SandboxInfo:
        """Never ends a process. A size that cannot apply at once is in `pending_resources` until a start."""
        body = {"resources": {"vcpu": vcpu, "memory_mib": memory_mib}}
        await sandboxes.wait(self._http, await self._http.call("PATCH", self._path, body, once()))
        return await self.info()

    async def start_from_disk(self, *, runtime: str | None = None) -> str:
        """Boots the sandbox anew. Returns where its files came from: `own`, `snapshot` or `template`."""
        result = await self._act("start", {"runtime": runtime})
        return str(result["controller_response"].get("disk", "own"))

    async def fork(
        self, count: int = 1, *, name: str | None = None, metadata: Metadata | None = None
    ) -> list["AsyncSandbox"]:
        return [
            self._child(each) for each in await sandboxes.fork(self._http, self.id, count, metadata, name)
        ]

    async def checkpoint(self, name: str | None = None, *, temporary: bool = False) -> SnapshotInfo:
        """Stores a snapshot, which stays until it is deleted, or if `temporary` until the sandbox is."""
        result = await self._act("checkpoint", {"name": name, "temporary": temporary})
        path = snapshot_path(result["controller_response"]["snapshot_id"])
        return SnapshotInfo.from_json(await self._http.call("GET", path))

    async def rollback(self, snapshot: str | SnapshotInfo) -> None:
        """Restores one of the sandbox's snapshots, by name or id. All that it has done since is lost."""
        await self._act("rollback", {"snapshot_name": snapshot if isinstance(snapshot, str) else snapshot.id})

    async def snapshots(self) -> list[SnapshotInfo]:
        return await self._client.snapshots(self.id)

    async def set_timeout(self, idle_timeout: Duration) -> None:
        """Sets how long the sandbox may be idle, counting from now."""
        await self._http.call(
            "POST", f"{self._path}:set_timeout", {"timeout": duration(idle_timeout)}, once()
        )

    async def wait_ready(self) -> Self:
        if self._accepted:
            await sandboxes.wait(self._http, self._accepted)
        return self

    async def events(self, *, after: int | None = None) -> AsyncEventStream:
        return await AsyncEventStream(self._http, self.id, None, after).open()

    async def network_policy(self) -> dict[str, Any] | None:
        """Returns the sandbox's policy, or None if it has none, and so no network."""
        try:
            return dict(await self._http.call("GET", f"{self._path}/network-policy"))
        except NotFound as error:
            if error.details.get("reason") != "no_policy":
                raise
            return None

    async def set_network_policy(self, policy: Policy | None) -> None:
        """Replaces the policy, and cuts the connections that it forbids. None restores the template's."""
        change = (
            {"mode": "inherit_template_default"}
            if policy is None
            else {"mode": "set", "policy": dict(policy)}
        )
        accepted = await self._http.call("PATCH", self._path, {"network_policy": change}, once())
        await sandboxes.wait(self._http, accepted)

    async def suggest_network_policy(self) -> dict[str, Any]:
        """Returns the policy, plus what was denied for want of a rule. The guest chose those: review them."""
        return dict(await self._http.call("GET", f"{self._path}/network-policy/suggestion"))

    async def egress_events(
        self, *, decision: str | None = None, after: int = 0, limit: int | None = None
    ) -> list[EgressEvent]:
        """Lists the gateway's decisions, oldest first. `after` is an event's id."""
        return await self._client.egress_events(self.id, decision=decision, after=after, limit=limit)

    async def sync(self, *, thorough: bool = True) -> list[SyncReport]:
        """Syncs those of its `host_mounts` that are not live. `run` does so too, before and after.

        Without `thorough` it trusts files' times, which a write through a memory map may not change.
        """
        return await syncing.sync(self._http, self.id, is_thorough=thorough)

    async def delete(self, *, missing_ok: bool = False, sync: bool = True) -> None:
        """With `sync`, it first brings back the changes to synced directories, and fails if it cannot."""
        try:
            await syncing.delete(self._http, self.id, brings_back=sync)
        except NotFound:
            if not missing_ok:
                raise
        finally:
            if self._own_client:
                await self._own_client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with self._http.transport.shield():
            await self.delete(missing_ok=True)

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.id}>"

    async def _act(self, action: str, body: object = None) -> dict[str, Any]:
        """Runs a lifecycle action, and returns the operation's result."""
        accepted = await self._http.call("POST", f"{self._path}:{action}", body, once())
        return await sandboxes.wait(self._http, accepted)

    def _child(self, sandbox_id: str) -> "AsyncSandbox":
        own_client = self._own_client and AsyncClient()
        child = AsyncSandbox(sandbox_id, own_client or self._client)
        child._own_client = own_client
        return child


class AsyncClient:
    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        address = find_address(url, api_key)
        self._http = Http(address, self._make_transport(address))
        self.templates = AsyncTemplates(self._http)
        self.volumes = AsyncVolumes(self._http)
        self.nodes = AsyncNodes(self._http)

    async def create(self, template: str | None = None, **options: Unpack[SandboxOptions]) -> AsyncSandbox:
        return AsyncSandbox(await host_mounts.create(self._http, template, options), self)

    async def connect(self, sandbox_id: str) -> AsyncSandbox:
        return AsyncSandbox(await sandboxes.find_id(self._http, sandbox_id), self)

    async def list(
        self, *, state: str | Sequence[str] | None = None, metadata: Metadata | None = None
    ) -> builtins.list[SandboxInfo]:
        """Lists sandboxes, newest first."""
        query = [("state", name) for name in ([state] if isinstance(state, str) else state or ())]
        query += filters_of(metadata)
        return [SandboxInfo.from_json(each) for each in await all_pages(self._http, "/v1/sandboxes", query)]

    async def create_many(
        self,
        count: int,
        template: str | None = None,
        *,
        wait: bool = True,
        **options: Unpack[SandboxOptions],
    ) -> builtins.list[AsyncSandbox]:
        batch = await host_mounts.create_many(self._http, count, template, options, waiting=wait)
        return [AsyncSandbox(accepted["sandbox_id"], self, accepted) for accepted in batch]

    async def delete_many(self, *, metadata: Metadata) -> builtins.list[str]:
        """Deletes the sandboxes that have all this metadata, and returns their ids."""
        return await syncing.delete_many(self._http, metadata)

    async def events(self, *, metadata: Metadata | None = None, after: int | None = None) -> AsyncEventStream:
        return await AsyncEventStream(self._http, None, metadata, after).open()

    async def snapshots(self, sandbox_id: str | None = None) -> builtins.list[SnapshotInfo]:
        """Lists snapshots, newest first, including those of deleted sandboxes."""
        query = [] if sandbox_id is None else [("sandbox_id", sandbox_id)]
        return [SnapshotInfo.from_json(each) for each in await all_pages(self._http, "/v1/snapshots", query)]

    async def delete_snapshot(self, snapshot: str | SnapshotInfo) -> None:
        await self._http.delete(snapshot_path(snapshot if isinstance(snapshot, str) else snapshot.id))

    async def store_template(self, template: str) -> str:
        """Puts a template in the object store, and returns its digest."""
        return str((await self._http.call("POST", "/v1/templates:store", {"template": template}))["digest"])

    async def register_template(self, template: str, *, bucket: str, digest: str) -> None:
        """Copies a template from a bucket that the operator trusts, and names it for this organization."""
        body = {"template": template, "digest": digest, "bucket": bucket}
        await self._http.call("POST", "/v1/templates:register", body)

    async def set_secret(self, name: str, value: str, **options: Unpack[SecretOptions]) -> SecretInfo:
        """Stores a secret for its `hosts`, or gives it a new value. By default it is the project's."""
        body = with_lists({"value": value, **given(options, SecretOptions.__optional_keys__)})
        retry = body.get("replace", True)  # Or a repeat would find what the first attempt stored.
        stored = await self._http.call("PUT", f"/v1/secrets/{segment(name)}", body, retry=retry)
        if warning := stored.get("warning"):
            warnings.warn(warning, RuntimeWarning, stacklevel=1)
        return SecretInfo.from_json(stored)

    async def limit_secret(
        self, name: str, per_minute: int | None, **options: Unpack[SecretScope]
    ) -> SecretInfo:
        """Changes a secret's rate limit, and keeps its value. None is no limit."""
        body = {"rate_limit_per_minute": per_minute, **given(options, SecretScope.__optional_keys__)}
        limited = await self._http.call("PUT", f"/v1/secrets/{segment(name)}/rate-limit", body)
        return SecretInfo.from_json(limited)

    async def bind_secret(
        self, name: str, hosts: str | Sequence[str], **options: Unpack[BindOptions]
    ) -> SecretInfo:
        """Replaces the hosts that a secret may be sent to. It needs an admin's key."""
        body = with_lists({"hosts": hosts, **given(options, BindOptions.__optional_keys__)})
        return SecretInfo.from_json(await self._http.call("PATCH", f"/v1/secrets/{segment(name)}", body))

    async def delete_secret(self, name: str, **options: Unpack[SecretScope]) -> None:
        """Revokes a secret, also for running sandboxes."""
        query = query_of(given(options, SecretScope.__optional_keys__).items())
        await self._http.delete(f"/v1/secrets/{segment(name)}?{query}")

    async def secrets(self) -> builtins.list[SecretInfo]:
        return [SecretInfo.from_json(each) for each in await all_pages(self._http, "/v1/secrets")]

    async def egress_events(
        self,
        sandbox_id: str | None = None,
        *,
        decision: str | None = None,
        after: int = 0,
        limit: int | None = None,
    ) -> builtins.list[EgressEvent]:
        """Lists the gateway's decisions for one sandbox, even a deleted one, or for all; oldest first."""
        wanted = {"sandbox_id": sandbox_id, "decision": decision, "after": after}
        query = [(name, str(value)) for name, value in wanted.items() if value is not None]
        events = await all_pages(self._http, "/v1/egress-events", query, limit)
        return [EgressEvent.from_json(each) for each in events]

    async def egress_profiles(self) -> dict[str, builtins.list[dict[str, Any]]]:
        return {each["name"]: each["allow"] for each in await all_pages(self._http, "/v1/egress-profiles")}

    async def close(self) -> None:
        await self._http.transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _make_transport(self, address: ServerAddress) -> Transport:
        from space.client.httpx_transports import AsyncTransport  # Here, so that only asyncio users pay.

        return AsyncTransport(address)


async def _owning(client: AsyncClient, opening: Awaitable[AsyncSandbox]) -> AsyncSandbox:
    try:
        sandbox = await opening
    except BaseException:
        await client.close()
        raise
    sandbox._own_client = client
    return sandbox
