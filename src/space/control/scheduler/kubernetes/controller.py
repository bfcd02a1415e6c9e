"""What one api does for all: it fills the pools, answers evictions, and deletes Pods that nothing needs."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from space.control.cluster.leader_tasks import LeaderTask
from space.control.controllers import evacuation
from space.control.db import nodes
from space.control.db.database import Database
from space.control.fleet import ConnectedNode, Fleet
from space.control.scheduler.interface import PlacementRequest
from space.control.scheduler.kubernetes.client import Kubernetes
from space.control.scheduler.kubernetes.informer import Informer
from space.control.scheduler.kubernetes.pod_requests import PodRequests
from space.control.scheduler.kubernetes.pods import POOL_LABEL, WARM_LABEL, Pod, pool_key
from space.control.scheduler.pools import WantedPool, wanted_pools
from space.model.errors import ServiceUnavailable, SpaceError
from space.model.object_keys import ObjectKeys
from space.rpc.worker.messages import MachineSpec
from space.settings import Settings
from space.tasks import Tasks

_EVERY_S = 2
# Lets the request that took a Pod finish before its replacement competes with it.
_SETTLE_S = 0.1
_CHECKED_AT_ONCE = 60
_UNSEEN_FOR_S = 30
_RETRY_AFTER_S = 10

logger = logging.getLogger(__name__)


def is_warm(pod: Pod, node: ConnectedNode) -> bool:
    is_sound = pod.berth and not pod.is_leaving and node.is_open
    return bool(is_sound and pod.labels.get(WARM_LABEL) == node.record.incarnation)


class PodController:
    def __init__(
        self,
        kubernetes: Kubernetes,
        informer: Informer,
        orders: PodRequests,
        database: Database,
        fleet: Fleet,
        settings: Settings,
        tasks: Tasks,
    ) -> None:
        self._kubernetes = kubernetes
        self._informer = informer
        self._orders = orders
        self._database = database
        self._fleet = fleet
        self._settings = settings
        self._tasks = tasks
        self._duty = LeaderTask(database, "pods")
        self._changed = asyncio.Event()
        self._leaving: set[str] = set()
        self._unowned: set[str] = set()
        self._unchecked: list[str] = []
        self._ordered: dict[str, tuple[str, float]] = {}
        """By name, the pool and the time of each that the informer has yet to show."""
        self._warming: set[str] = set()
        self._order_at = 0.0
        self._complaint = ""
        informer.on_change = self._heard

    async def run(self, drive: Callable[[str], None]) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_EVERY_S):
                    await self._changed.wait()
            await asyncio.sleep(_SETTLE_S)
            self._changed.clear()
            try:
                if self._informer.is_current and await self._duty.is_ours():
                    await self._answer_evictions(drive)
                    await self._delete_unneeded()
                    await self._adopt()
                    await self._keep_pools()
            except SpaceError as error:
                if self._complaint != error.message:
                    logger.warning("cannot keep the Pods: %s", error)
                self._complaint = error.message
            except Exception:
                logger.exception("cannot keep the Pods")

    def _heard(self, pod: Pod) -> None:
        self._ordered.pop(pod.name, None)
        if pod.is_leaving and pod.name in self._informer.pods:
            self._leaving.add(pod.name)
        else:
            self._leaving.discard(pod.name)
        if not pod.has_owner and pod.name in self._informer.pods:
            self._unowned.add(pod.name)
        else:
            self._unowned.discard(pod.name)
        self._orders.note(pod)
        self._changed.set()

    async def _adopt(self) -> None:
        """A Pod outlives upgrades, so it may be from a release that gave it no owner."""
        for pod in [self._informer.pods[name] for name in islice(self._unowned, _CHECKED_AT_ONCE)]:
            await self._kubernetes.adopt(pod)

    async def _answer_evictions(self, drive: Callable[[str], None]) -> None:
        if not self._leaving:
            return
        leaving = [self._informer.pods[name] for name in self._leaving]
        async with self._database.connection() as connection:
            rows = await connection.fetch(
                "SELECT id FROM sandboxes JOIN unnest($1::text[], $2::text[]) AS l (id, pod) USING (id, pod)",
                *([pod.sandbox_id for pod in leaving], [pod.name for pod in leaving]),
            )
        for sandbox_id in await evacuation.request(self._database, [row[0] for row in rows], "eviction"):
            drive(sandbox_id)

    async def _delete_unneeded(self) -> None:
        """Operations delete their own. This is for what a crash left, so it goes round a few at a time."""
        pods = self._informer.pods
        self._unchecked = self._unchecked or list(pods)
        names, self._unchecked = self._unchecked[:_CHECKED_AT_ONCE], self._unchecked[_CHECKED_AT_ONCE:]
        checked = [pods[name] for name in {*names, *self._leaving} if name in pods and not pods[name].pool]
        async with self._database.connection() as connection:
            spare = await connection.fetch(
                """
                WITH spare AS (
                    SELECT id, pod FROM sandboxes
                    WHERE pod IS NOT NULL AND state IN ('suspended', 'stopped', 'failed', 'deleted')
                      AND lease_expires_at IS NULL AND frozen_from IS NULL FOR NO KEY UPDATE SKIP LOCKED
                ) UPDATE sandboxes SET pod = NULL FROM spare WHERE sandboxes.id = spare.id RETURNING spare.pod
                """
            )
            stray = await connection.fetch(
                """
                SELECT listed.pod FROM unnest($1::text[], $2::text[]) AS listed (id, pod)
                LEFT JOIN sandboxes USING (id)
                WHERE sandboxes.pod IS DISTINCT FROM listed.pod AND lease_expires_at IS NULL
                """,
                *([pod.sandbox_id for pod in checked], [pod.name for pod in checked]),
            )
            await nodes.forget_long_lost(connection)
        for row in (*spare, *stray):
            await self._kubernetes.delete(row[0])

    async def _keep_pools(self) -> None:
        wanted = {
            pool_key(*pool.key): pool
            for pool in await wanted_pools(self._database, self._fleet, self._settings)
        }
        now = time.monotonic()
        self._ordered = {
            name: order for name, order in self._ordered.items() if now < order[1] + _UNSEEN_FOR_S
        }
        # While no node is open, its menu may be empty too, and that is no reason to empty the pools.
        for key in self._informer.pooled.keys() - wanted.keys() if self._fleet.menu.offers else ():
            await self._retire(list(self._informer.pooled.get(key, {}).values()))
        for key, pool in wanted.items():
            await self._keep_pool(key, pool)

    async def _keep_pool(self, key: str, pool: WantedPool) -> None:
        members = list(self._informer.pooled.get(key, {}).values())
        need = PlacementRequest(
            MachineSpec(pool.template, pool.offer.environment, pool.shape), pool.offer, is_fresh=True
        )
        usable = (pod for pod in members if self._is_sound(pod) and not self._orders.is_outdated(pod, need))
        sound = sorted(usable, key=lambda pod: WARM_LABEL not in pod.labels)[: pool.size]
        if any(pod.is_over for pod in members):  # The next would probably fail as fast.
            self._order_at = time.monotonic() + _RETRY_AFTER_S
        await self._retire([pod for pod in members if pod not in sound])
        for pod in sound:
            node = self._fleet.nodes.get(pod.node or "")
            if (
                pod.berth
                and node
                and node.is_open
                and not is_warm(pod, node)
                and pod.name not in self._warming
            ):
                self._warming.add(pod.name)
                self._tasks.start(self._warm(pod, node, need, pool.keys), f"warming {pod.name}")
        if time.monotonic() < self._order_at:
            return
        for _ in range(pool.size - len(sound) - sum(order[0] == key for order in self._ordered.values())):
            ordered = await self._orders.place({POOL_LABEL: key}, need, ())
            if ordered.name not in self._informer.pods:
                self._ordered[ordered.name] = (key, time.monotonic())

    def _is_sound(self, pod: Pod) -> bool:
        """A node whose worker is only restarting keeps its Pods."""
        record = node.record if (node := self._fleet.nodes.get(pod.node or "")) else None
        is_shut = record and (record.is_lost or record.is_cordoned or record.is_emptying or record.problem)
        return not (pod.is_leaving or pod.is_over or is_shut)

    async def _retire(self, pods: list[Pod]) -> None:
        for pod in pods:
            # Out of its pool first, in case a create is claiming it.
            if await self._kubernetes.relabel(pod, {POOL_LABEL: None, WARM_LABEL: None}):
                await self._kubernetes.delete(pod.name)

    async def _warm(
        self, pod: Pod, node: ConnectedNode, need: PlacementRequest, keys: ObjectKeys | None
    ) -> None:
        assert pod.berth
        incarnation, offer = node.record.incarnation, node.offer_like(need.offer) or need.offer
        try:
            await node.worker.warm(pod.berth, replace(need.spec, environment=offer.environment), keys)
            if (latest := self._informer.pods.get(pod.name)) and latest.pool:
                await self._kubernetes.relabel(latest, {WARM_LABEL: incarnation})
        except ServiceUnavailable:
            await asyncio.sleep(_SETTLE_S)
        except SpaceError as error:
            logger.warning("cannot warm Pod %s on node %s: %s", pod.name, node.name, error)
            await asyncio.sleep(_RETRY_AFTER_S)
        finally:
            self._warming.remove(pod.name)
