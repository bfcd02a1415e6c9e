"""What a worker's heartbeat says, and what it does with the answer."""

import secrets
from collections.abc import Callable
from functools import partial

from space.rpc.messages import Pulse
from space.worker.capacity import Capacity
from space.worker.fence import Fence
from space.worker.pools import Pools
from space.worker.sandboxes import Sandboxes
from space.worker.warden import now_s


class Standing:
    """`space.rpc.worker` says what each call does."""

    def __init__(
        self,
        capacity: Capacity,
        fence: Fence,
        sandboxes: Sandboxes,
        pools: Pools,
        is_stopping: Callable[[], bool],
    ) -> None:
        self._incarnation = secrets.token_hex(8)
        self._capacity = capacity
        self._fence = fence
        self._sandboxes = sandboxes
        self._pools = pools
        self._is_stopping = is_stopping

    async def pulse(self) -> Pulse:
        memory_mib = (self._capacity.total_mib, self._capacity.committed_mib)
        return Pulse(self._incarnation, now_s(), *memory_mib, self._fence.is_closed, self._is_stopping())

    async def extend(self, until_s: float, keeps: list[str] | None) -> None:
        purge = None if keeps is None else partial(self._sandboxes.keep_only, set(keeps))
        if await self._fence.extend(until_s, purge):
            self._sandboxes.correct_clocks()
            self._pools.refill()
