"""What a worker's heartbeat says, and what it does with the answer."""

import secrets
from collections.abc import Callable
from functools import partial

from space.rpc.worker.messages import Heartbeat
from space.worker.node.capacity import Capacity
from space.worker.node.lease import NodeLease
from space.worker.node.watchdog import now_s
from space.worker.pool.warm_pools import WarmPools
from space.worker.sandboxes.registry import SandboxRegistry


class NodeStatus:
    """`space.rpc.worker.client` says what each call does."""

    def __init__(
        self,
        capacity: Capacity,
        fence: NodeLease,
        sandboxes: SandboxRegistry,
        pools: WarmPools,
        is_stopping: Callable[[], bool],
    ) -> None:
        self._incarnation = secrets.token_hex(8)
        self._capacity = capacity
        self._fence = fence
        self._sandboxes = sandboxes
        self._pools = pools
        self._is_stopping = is_stopping

    async def pulse(self) -> Heartbeat:
        memory_mib = (self._capacity.total_mib, self._capacity.committed_mib)
        return Heartbeat(self._incarnation, now_s(), *memory_mib, self._fence.is_closed, self._is_stopping())

    async def extend(self, until_s: float, keeps: list[str] | None) -> None:
        purge = None if keeps is None else partial(self._sandboxes.keep_only, set(keeps))
        if await self._fence.extend(until_s, purge):
            self._sandboxes.correct_clocks()
            self._pools.refill()
