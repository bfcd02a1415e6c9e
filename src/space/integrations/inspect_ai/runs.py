"""What one run of Inspect has built and started."""

import asyncio
import secrets
from collections.abc import Coroutine, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import anyio
from inspect_ai.util import SandboxEnvironmentConfigType

from space import AsyncClient, Forward, OperationFailed
from space.integrations.environments import Prepared, Running, prepare
from space.integrations.environments.shared_calls import shared
from space.integrations.inspect_ai.config import default_service, load

T = TypeVar("T")

LABEL = {"framework": "inspect"}
RUN_KEY, SAMPLE_KEY = "inspect_run", "inspect_sample"
_MAX_LABEL_CHARS = 200


@dataclass(eq=False)
class Sample:
    run: "Run"
    id: str
    running: Running
    default: str
    forwards: dict[str, dict[int, Forward]] = field(default_factory=dict)
    """By service and port."""
    listeners: AsyncExitStack = field(default_factory=AsyncExitStack)


class Run:
    def __init__(self) -> None:
        self.id = secrets.token_hex(8)
        self.client = AsyncClient()
        self.samples: list[Sample] = []
        self.is_unused = True
        self.is_over = False
        self._prepared: dict[str, Prepared] = {}

    async def prepare(
        self, config: SandboxEnvironmentConfigType | None, metadata: Mapping[str, Any]
    ) -> Prepared:
        """A run builds an image once, even if the logs that it writes are in the build's context."""
        project, options = await asyncio.to_thread(load, config, metadata)
        builds = [
            (name, each.image, each.build, each.platform, each.cpus, each.memory_bytes)
            for name, each in project.services.items()
        ]
        key = repr((builds, project.needs_docker, options))
        if key not in self._prepared:
            self._prepared[key] = await shared(self.id + key, lambda: prepare(self.client, project, options))
        return replace(self._prepared[key], project=project)

    async def start(
        self, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: Mapping[str, Any]
    ) -> Sample:
        prepared, sample_id = await self.prepare(config, metadata), str(metadata.get("__sample_id__", ""))
        labels = LABEL | {
            RUN_KEY: self.id,
            SAMPLE_KEY: secrets.token_hex(8),
            "task": task_name[:_MAX_LABEL_CHARS],
            "sample_id": sample_id[:_MAX_LABEL_CHARS],
        }
        running = await prepared.start(self.client, metadata=labels)
        self.samples.append(sample := Sample(self, sample_id, running, default_service(prepared.project)))
        try:
            if sample.default not in running.services:
                raise OperationFailed(f"the service {sample.default} has ended; give it a command that stays")
            for name, service in running.services.items():
                sample.forwards[name] = {
                    port: await sample.listeners.enter_async_context(service.sandbox.ports.forward(outer))
                    for port, outer in service.ports.items()
                }
        except BaseException:
            await self.delete(sample)
            raise
        return sample

    async def delete(self, sample: Sample) -> None:
        await sample.listeners.aclose()
        await sample.running.delete()
        if sample in self.samples:
            self.samples.remove(sample)

    async def end(self, *, deletes: bool) -> list[Sample]:
        """Returns the samples that stay. Deleting by label also finds those of interrupted calls."""
        samples, self.samples, self.is_over = self.samples, [], True
        async with self.client:
            for sample in samples:
                await sample.listeners.aclose()
            if deletes:
                await self.client.delete_many(metadata={RUN_KEY: self.id})
        return [] if deletes else samples


async def in_own_task(work: Coroutine[Any, Any, T]) -> T:
    """Cancels `work` once, and waits for it. anyio would cancel each step of its clean-up too."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        task.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(task, return_exceptions=True)
        raise
