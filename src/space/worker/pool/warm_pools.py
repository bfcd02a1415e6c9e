"""Warm pools: machines that are restored and reseeded before anyone asks."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from space.model.errors import CapacityUnavailable, ServiceUnavailable, SpaceError
from space.rpc.worker.messages import MachineSpec, PodRef, PoolState
from space.tasks import Tasks
from space.worker.machines import pod_slots
from space.worker.machines.machine import Machine
from space.worker.machines.manager import MachineManager
from space.worker.node.environments import Runtimes
from space.worker.pool import freezing
from space.worker.pool.base_snapshots import BaseSnapshots

T = TypeVar("T")

_REFILL_AFTER_S = 0.05
# Lets the request that took a machine, and its first command, finish before a refill takes the processor.
_REFILL_AFTER_CLAIM_S = 0.2
_RETRY_AFTER_S = 10

logger = logging.getLogger(__name__)


class WarmPools:
    def __init__(
        self,
        bases: BaseSnapshots,
        machines: MachineManager,
        runtimes: Runtimes,
        fetch_template: Callable[[str], Awaitable[None]],
        tasks: Tasks,
    ) -> None:
        self._bases = bases
        self._fetch_template = fetch_template
        self._machines = machines
        self._runtimes = runtimes
        self._sizes: dict[MachineSpec, int] = {}
        self._ready: defaultdict[MachineSpec, dict[Machine, freezing.Rouse]] = defaultdict(dict)
        self._tasks = tasks
        self._berthed: dict[PodRef, asyncio.Task[Machine]] = {}
        self._problems: dict[MachineSpec, str] = {}
        self._changed = asyncio.Event()
        self._was_claimed = False
        self._filling = asyncio.Lock()
        self._retry = asyncio.get_running_loop().call_soon(self._changed.set)
        machines.on_room = self._changed.set

    def resize(self, pools: list[PoolState]) -> None:
        self._sizes = {pool.spec: pool.size for pool in pools}
        self._changed.set()

    def refill(self) -> None:
        self._changed.set()

    def describe(self) -> list[PoolState]:
        return [
            PoolState(spec, size, len(self._ready[spec]), self._filling.locked(), self._problems.get(spec))
            for spec, size in self._sizes.items()
        ]

    async def warm(self, berth: PodRef, spec: MachineSpec) -> None:
        if not (warming := self._berthed.get(berth)):
            with pod_slots.using(berth):
                warming = self._berthed[berth] = self._tasks.start(self._warmed(spec), "warming a Pod")
            self._tasks.start(self._attend(berth, warming), "warm Pod")
        await asyncio.shield(warming)

    async def obtain(self, spec: MachineSpec, hostname: str) -> Machine:
        """From the pool if it has one, and then it has no hostname yet."""
        if berth := pod_slots.current():
            return await self._claim_berthed(berth, spec) or await self._bases.start(spec, hostname)

        async def claim_or_start() -> Machine:
            return await self._claim(spec) or await self._bases.start(spec, hostname)

        return await self.making_room(claim_or_start)

    async def making_room(self, start: Callable[[], Awaitable[T]]) -> T:
        """If the host is full, idle machines give way to `start`, one at a time."""
        with suppress(CapacityUnavailable):
            return await start()
        async with self._filling:
            while True:
                try:
                    return await start()
                except CapacityUnavailable as full:
                    idle_mib = sum(idle.record.memory_mib for ready in self._ready.values() for idle in ready)
                    if not 0 < int(full.details.get("short_mib", 0)) <= idle_mib:
                        raise
                    newest, _ = max(self._ready.values(), key=len).popitem()
                    await self._machines.destroy(newest)

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            await asyncio.sleep(_REFILL_AFTER_CLAIM_S if self._was_claimed else _REFILL_AFTER_S)
            self._was_claimed = False
            self._changed.clear()
            await self._trim()
            for spec in list(self._sizes):
                if len(self._ready[spec]) < self._sizes.get(spec, 0):
                    await self._try_to_add(spec)

    async def _claim(self, spec: MachineSpec) -> Machine | None:
        while machine := next((each for each in self._ready.get(spec, ()) if not each.record.ended), None):
            rouse = self._ready[spec].pop(machine)
            self._was_claimed = True
            self._changed.set()
            try:
                await rouse()
                return machine
            except (SpaceError, OSError) as error:
                logger.warning("cannot rouse machine %s of the pool: %r", machine.directory.name, error)
                await self._machines.destroy(machine)
        return None

    async def _claim_berthed(self, berth: PodRef, spec: MachineSpec) -> Machine | None:
        if warming := self._berthed.pop(berth, None):
            with suppress(SpaceError):
                machine = await warming
                if machine.record.spec == spec and not machine.record.ended:
                    return machine
                await self._machines.destroy(machine)
        return None

    async def _attend(self, berth: PodRef, warming: asyncio.Task[Machine]) -> None:
        """A machine ends with its Pod, and if nobody has claimed it, so do its files."""
        await asyncio.wait([warming])
        if machine := None if warming.exception() else warming.result():
            await machine.wait_ended()
        if self._berthed.get(berth) is warming:
            del self._berthed[berth]
            if machine:
                await self._machines.destroy(machine)

    async def _trim(self) -> None:
        for spec, ready in list(self._ready.items()):
            alive = [machine for machine in ready if not machine.record.ended][: self._sizes.get(spec, 0)]
            surplus = [machine for machine in ready if machine not in alive]
            for machine in surplus:  # All before the first wait, or one could be claimed meanwhile.
                del ready[machine]
            for machine in surplus:
                await self._machines.destroy(machine)

    async def _try_to_add(self, spec: MachineSpec) -> None:
        try:
            async with self._filling:
                machine = await self._warmed(spec)
                try:
                    rouse = await freezing.rest(machine, self._runtimes.get(spec.environment))
                except BaseException:
                    await self._machines.destroy(machine)
                    raise
                self._ready[spec][machine] = rouse
            self._problems.pop(spec, None)
            self._changed.set()
        except (CapacityUnavailable, ServiceUnavailable) as full:
            self._problems[spec] = full.message
            # Sooner if a machine ends; but other programs' memory and the disk free up unannounced.
            self._retry.cancel()
            self._retry = asyncio.get_running_loop().call_later(_RETRY_AFTER_S, self._changed.set)
        except Exception as error:
            self._problems[spec] = str(error) or type(error).__name__
            logger.exception("cannot fill the pool of %s", spec)
            await asyncio.sleep(_RETRY_AFTER_S)
            self._changed.set()

    async def _warmed(self, spec: MachineSpec) -> Machine:
        await self._fetch_template(spec.template)
        machine = await self._bases.start(spec, None)
        try:
            # A restored machine starts with cold page tables and, under emulation, no translated code.
            await self._bases.warm_up(machine)
        except BaseException:
            await self._machines.destroy(machine)
            raise
        return machine
