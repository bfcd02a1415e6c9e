"""Warm pools: machines that are restored and reseeded before anyone asks."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from space.model.errors import CapacityUnavailable, ServiceUnavailable, SpaceError
from space.rpc.agent.files import FilesClient
from space.rpc.worker import calls
from space.rpc.worker.messages import MachineSpec, PodRef, PoolState
from space.tasks import Tasks
from space.worker.machines import pod_slots
from space.worker.machines.machine import Machine
from space.worker.node.environments import Runtimes
from space.worker.node.machine_manager import MachineManager
from space.worker.pool import freezing
from space.worker.pool.base_snapshots import BaseSnapshots
from space.worker.storage import object_keys, pins
from space.worker.storage.object_storage import ObjectStorage
from space.worker.storage.volume_images import VolumeImage

T = TypeVar("T")

_REFILL_DELAY_S = 0.05
# Lets the request that took a machine, and its first command, finish before a refill takes the processor.
_REFILL_DELAY_AFTER_CLAIM_S = 0.2
_RETRY_DELAY_S = 10
_PLACEHOLDER_HOSTNAME = "sandbox"

logger = logging.getLogger(__name__)


@dataclass
class WarmPools:
    _bases: BaseSnapshots
    _machines: MachineManager
    _runtimes: Runtimes
    _storage: ObjectStorage
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._sizes: dict[MachineSpec, int] = {}
        self._ready: defaultdict[MachineSpec, dict[Machine, freezing.Thaw]] = defaultdict(dict)
        self._in_pods: dict[PodRef, asyncio.Task[Machine]] = {}
        self._problems: dict[MachineSpec, str] = {}
        self._changed = asyncio.Event()
        self._was_claimed = False
        self._filling = asyncio.Lock()
        self._retry = asyncio.get_running_loop().call_soon(self._changed.set)
        self._machines.on_capacity_freed = self._changed.set

    async def resize(self, call: calls.SetPools) -> None:
        self._storage.pool_keys = call.keys or {}
        self._sizes = {pool.spec: pool.size for pool in call.pools}
        self._changed.set()

    def refill(self) -> None:
        self._changed.set()

    def describe(self) -> list[PoolState]:
        return [
            PoolState(spec, size, len(self._ready[spec]), self._filling.locked(), self._problems.get(spec))
            for spec, size in self._sizes.items()
        ]

    async def warm_pod(self, call: calls.WarmPod) -> None:
        pod, spec = call.pod, call.spec
        if not (warming := self._in_pods.get(pod)):
            with pod_slots.using(pod), object_keys.using(call.keys):
                warming = self._in_pods[pod] = self._tasks.start(self._start_warm(spec), "warming a Pod")
            self._tasks.start(self._clean_up_pod(pod, warming), "warm Pod")
        await asyncio.shield(warming)

    async def acquire(self, spec: MachineSpec, hostname: str, volumes: Sequence[VolumeImage] = ()) -> Machine:
        """Claims a pooled machine, which has yet to get its hostname, or else starts one.

        No pool has a shape with volumes.
        """
        if pod := pod_slots.current():
            return await self._claim_in_pod(pod, spec) or await self._bases.start(spec, hostname, volumes)

        async def claim_or_start() -> Machine:
            return await self._claim(spec) or await self._bases.start(spec, hostname, volumes)

        return await self.with_eviction(claim_or_start)

    async def with_eviction(self, start: Callable[[], Awaitable[T]]) -> T:
        """Runs `start`. If the host is full, it evicts pooled machines, one at a time, and tries again."""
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

    async def empty(self) -> None:
        """Ends every pooled machine. The pools fill again when the host has room."""
        while ready := next(filter(None, self._ready.values()), None):
            await self._machines.destroy(ready.popitem()[0])

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            await asyncio.sleep(_REFILL_DELAY_AFTER_CLAIM_S if self._was_claimed else _REFILL_DELAY_S)
            self._was_claimed = False
            self._changed.clear()
            await self._trim()
            for spec in list(self._sizes):
                if len(self._ready[spec]) < self._sizes.get(spec, 0):
                    with pins.scope():
                        await self._try_to_add(spec)

    async def _claim(self, spec: MachineSpec) -> Machine | None:
        while machine := next((each for each in self._ready.get(spec, ()) if not each.record.ended), None):
            thaw = self._ready[spec].pop(machine)
            self._was_claimed = True
            self._changed.set()
            try:
                await thaw()
                return machine
            except (SpaceError, OSError) as error:
                logger.warning("cannot thaw machine %s of the pool: %r", machine.directory.name, error)
                await self._machines.destroy(machine)
        return None

    async def _claim_in_pod(self, pod: PodRef, spec: MachineSpec) -> Machine | None:
        if warming := self._in_pods.pop(pod, None):
            with suppress(SpaceError):
                machine = await warming
                if machine.record.spec == spec and not machine.record.ended:
                    return machine
                await self._machines.destroy(machine)
        return None

    async def _clean_up_pod(self, pod: PodRef, warming: asyncio.Task[Machine]) -> None:
        """Removes the files of a machine that ended with its Pod before anyone claimed it."""
        await asyncio.wait([warming])
        if machine := None if warming.exception() else warming.result():
            await machine.wait_ended()
        if self._in_pods.get(pod) is warming:
            del self._in_pods[pod]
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
                machine = await self._start_warm(spec)
                try:
                    thaw = await freezing.freeze(machine, self._runtimes.get(spec.environment))
                except BaseException:
                    await self._machines.destroy(machine)
                    raise
                self._ready[spec][machine] = thaw
            self._problems.pop(spec, None)
            self._changed.set()
        except (CapacityUnavailable, ServiceUnavailable) as full:
            self._problems[spec] = full.message
            # Sooner if a machine ends; but other programs' memory and the disk free up unannounced.
            self._retry.cancel()
            self._retry = asyncio.get_running_loop().call_later(_RETRY_DELAY_S, self._changed.set)
        except Exception as error:
            self._problems[spec] = str(error) or type(error).__name__
            logger.exception("cannot fill the pool of %s", spec)
            await asyncio.sleep(_RETRY_DELAY_S)
            self._changed.set()

    async def _start_warm(self, spec: MachineSpec) -> Machine:
        await self._storage.fetch_template(spec.template)
        # The first hostname takes far longer to set than the next, since the files that hold it must be
        # created, or copied from the template and synced.
        machine = await self._bases.start(spec, _PLACEHOLDER_HOSTNAME, is_for_pool=True)
        machine.record.has_identity = False
        try:
            # It leaves a helper for the first file call. It comes first, since a fork slows the next command.
            await machine.unless_ended(FilesClient(machine.agent).stat("/"))
            # A restored machine starts with cold page tables and, under emulation, no translated code.
            await self._bases.warm_up(machine)
        except BaseException:
            await self._machines.destroy(machine)
            raise
        return machine
