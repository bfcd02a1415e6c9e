"""Answers the calls about the node as a whole: its description, its machines, its heartbeat and its lease."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from space.images.templates import TemplateStore
from space.model.errors import CapacityUnavailable
from space.rpc.worker import calls
from space.rpc.worker.messages import MAX_REPORTED_MIB, Heartbeat, MachineStatus, WorkerInfo
from space.worker.node import host_mounts
from space.worker.node.capacity import Capacity
from space.worker.node.environments import Runtimes
from space.worker.node.lease import NodeLease
from space.worker.node.watchdog import now_s
from space.worker.pool.warm_pools import WarmPools
from space.worker.sandboxes.registry import SandboxRegistry


@dataclass(frozen=True)
class NodeReporter:
    tags: dict[str, str]
    templates: TemplateStore
    runtimes: Runtimes
    capacity: Capacity
    lease: NodeLease
    sandboxes: SandboxRegistry
    pools: WarmPools
    is_stopping: Callable[[], bool]
    incarnation: str = field(default_factory=lambda: secrets.token_hex(8))

    async def describe(self) -> WorkerInfo:
        manifests = {digest: self.templates.manifest(digest) for digest in self.tags.values()}
        return WorkerInfo(
            self.runtimes.available, self.runtimes.statuses, self.tags, manifests, self.pools.describe()
        )

    async def list_machines(self) -> list[MachineStatus]:
        return [sandbox.status for sandbox in self.sandboxes]

    async def check_host_mounts(self, call: calls.CheckHostMounts) -> None:
        await host_mounts.check(self.runtimes.get(call.environment), call.mounts)

    async def memory_mib(self, call: calls.GetMemoryMib) -> int:
        return self.runtimes.get(call.environment).memory_mib(call.shape)

    async def check_resize(self, call: calls.CheckResize) -> bool:
        runtime = self.runtimes.get(call.environment)
        runtime.check_shape(call.shape)
        with suppress(CapacityUnavailable):  # There may be room by the time that it starts.
            self.capacity.check(call.shape, runtime.memory_mib(call.shape), 0)
        sandbox = self.sandboxes.find(call.sandbox_id)
        return bool(sandbox and sandbox.can_resize(call.shape))

    async def heartbeat(self) -> Heartbeat:
        return Heartbeat(
            incarnation=self.incarnation,
            at_s=now_s(),
            capacity_mib=min(self.capacity.total_mib, MAX_REPORTED_MIB),
            committed_mib=self.capacity.committed_mib,
            is_fenced=self.lease.is_expired,
            is_leaving=self.is_stopping(),
            used_mib=self.capacity.used_mib(),
        )

    async def extend_lease(self, call: calls.ExtendLease) -> None:
        purge = None if call.sandbox_ids is None else partial(self.sandboxes.keep_only, set(call.sandbox_ids))
        if await self.lease.extend(call.until_s, purge):
            self.sandboxes.correct_clocks()
            self.pools.refill()
