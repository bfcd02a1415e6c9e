"""Finds or creates the sandbox that a session's state stands for."""

from contextlib import suppress
from dataclasses import dataclass, field

from space import AsyncClient, AsyncSandbox, NotFound
from space.client.options import SandboxOptions
from space.integrations.openai_agents.state import SpaceSandboxSessionState

SESSION_LABEL = "openai_agents_session"
_WITHOUT_PROCESSES = ("stopping", "stopped", "failed")


@dataclass(frozen=True)
class ClientSettings:
    url: str | None
    api_key: str | None = field(repr=False)
    env: dict[str, str] = field(repr=False)
    logins: dict[str, tuple[str, str]] = field(repr=False)

    def connect(self) -> AsyncClient:
        return AsyncClient(self.url, self.api_key)


async def find(client: AsyncClient, state: SpaceSandboxSessionState) -> tuple[AsyncSandbox, str] | None:
    """Returns the session's sandbox and its state, if it still exists. Any other failure is raised."""
    if not state.sandbox_id:
        return None
    try:
        sandbox = await client.connect(state.sandbox_id)
        found = (await sandbox.info()).state
    except NotFound:
        return None
    return None if found in ("deleting", "deleted") else (sandbox, found)


async def reattach(client: AsyncClient, state: SpaceSandboxSessionState) -> AsyncSandbox | None:
    """Returns the session's sandbox, running. One that has crashed has its files, and no processes."""
    match await find(client, state):
        case sandbox, found if found in _WITHOUT_PROCESSES:
            await sandbox.start_from_disk()
        case sandbox, _:
            await sandbox.wake()
        case None:
            return None
    return sandbox


async def release(client: AsyncClient, state: SpaceSandboxSessionState, *, is_kept: bool) -> None:
    """Suspends or deletes the session's sandbox, if it still exists."""
    match await find(client, state):
        case sandbox, _ if not is_kept:
            await sandbox.delete(missing_ok=True)
        case sandbox, found if found not in _WITHOUT_PROCESSES:
            await sandbox.suspend()


async def discard(settings: ClientSettings, state: SpaceSandboxSessionState) -> None:
    async with settings.connect() as client:
        await release(client, state, is_kept=False)
        if state.checkpoint_id:
            with suppress(NotFound):
                await client.delete_snapshot(state.checkpoint_id)


async def has_checkpoint(client: AsyncClient, state: SpaceSandboxSessionState) -> bool:
    return bool(state.checkpoint_id) and any(
        each.id == state.checkpoint_id for each in await client.snapshots()
    )


async def create(
    client: AsyncClient, settings: ClientSettings, state: SpaceSandboxSessionState
) -> AsyncSandbox:
    """Creates a sandbox from the session's checkpoint if it has one, and else as its options say."""
    options = state.options
    common: SandboxOptions = {
        "network_policy": options.network_policy,
        "metadata": {**options.metadata, SESSION_LABEL: str(state.session_id)},
        "idle_timeout": options.idle_timeout,
        "max_lifetime": options.max_lifetime,
        "queue_timeout": options.queue_timeout,
    }
    if state.checkpoint_id:
        common["snapshot"] = state.checkpoint_id
        return await client.create(**common)
    first: SandboxOptions = {
        "image": options.image,
        "logins": settings.logins if options.image else None,
        "snapshot": options.checkpoint,
        "runtime": options.runtime,
        "vcpu": options.vcpu,
        "memory_mib": options.memory_mib,
        "disk_mib": options.disk_mib,
        "volumes": options.volumes,
    }
    return await client.create(options.template, **(common | first))
