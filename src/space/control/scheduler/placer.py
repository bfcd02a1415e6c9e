"""Places a sandbox's machine on a node, and removes it. No sandbox ever has a machine running on two."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from space.control.db import node_assignments, snapshots
from space.control.db.database import Database
from space.control.fleet import ConnectedNode, Fleet
from space.control.records.leases import OperationLease
from space.control.records.snapshots import SnapshotRecord
from space.control.records.waiters import Needs
from space.control.scheduler.interface import Placement, PlacementRequest, Scheduler
from space.control.scheduler.queue import Queue
from space.model.errors import CapacityUnavailable, Conflict, FailedPrecondition, SpaceError
from space.model.lifecycle import State
from space.rpc.worker import calls

T = TypeVar("T")

_MAX_NODES_TRIED = 8


class Placer:
    def __init__(self, database: Database, fleet: Fleet, scheduler: Scheduler, queue: Queue) -> None:
        self.queue = queue
        self._database = database
        self._fleet = fleet
        self._scheduler = scheduler

    async def place(
        self, lease: OperationLease, request: PlacementRequest, start: Callable[[Placement], Awaitable[T]]
    ) -> T:
        """Picks a node and calls `start`. If none has room, it waits in the queue."""
        runtime_info, current = request.runtime_info, await self.current_node(lease)
        only = current.name if current and _is_bound(lease) else request.required_node
        needs = Needs(runtime_info.runtime, runtime_info.isolation, request.spec.shape.memory_mib, only)
        return await self.queue.admit(lease, needs, partial(self._place, lease, request, start))

    async def _place(
        self,
        lease: OperationLease,
        request: PlacementRequest,
        start: Callable[[Placement], Awaitable[T]],
        excluded_nodes: frozenset[str],
    ) -> T:
        """If a node refuses, another is tried."""
        location, node = lease.location, await self.current_node(lease)
        if node and _is_bound(lease):
            request = replace(request, required_node=node.name)
        # An earlier attempt may have got as far as starting it.
        stays = bool(node and (lease.is_retry or request.required_node == node.name))
        lost = location.node if not node and not location.pod else None
        refusals: dict[str, SpaceError] = {}
        while len(refusals) < _MAX_NODES_TRIED:
            try:
                wanted = replace(request, required_node=location.node) if stays else request
                placement = await self._scheduler.schedule(
                    lease.sandbox.id, wanted, location.pod if stays else None, {*refusals, *excluded_nodes}
                )
            except CapacityUnavailable as full:
                if stays and not request.required_node:
                    stays = False
                    continue
                refusals = refusals or {"": full}
                break
            await self._assign(lease, placement)
            try:
                return await start(placement)
            except (CapacityUnavailable, FailedPrecondition) as refusal:
                if request.required_node or self._fleet.single_node or not _is_node_specific(refusal):
                    raise
                refusals[placement.node.name], stays = refusal, False
            await self.unplace(lease)
        if lost and not location.node:  # So that its frozen machine still counts, if that node comes back.
            is_still_lost = await self._database.run(node_assignments.reassign_to_lost, lease.sandbox, lost)
            location.node = lost if is_still_lost else None
        raise max(refusals.values(), key=lambda refusal: refusal.retryable)

    async def current_node(self, lease: OperationLease) -> ConnectedNode | None:
        """Returns the node that the sandbox is on, or None if that is lost."""
        try:
            return await self._fleet.get(lease.location.node)
        except Conflict:
            if self._fleet.single_node:  # Nothing here can tell whether that node still runs it.
                raise
            return None

    async def unplace(self, lease: OperationLease) -> None:
        """Removes the sandbox's machine and disk; or, on a lost node, gives them up."""
        location, node = lease.location, await self.current_node(lease)
        if node:
            await node.worker.call(calls.RemoveSandbox(lease.sandbox.id, lease.sandbox.generation))
        if self._fleet.single_node or not (name := location.node):
            return
        pod = location.pod
        async with self._database.connection() as connection:
            if not node:
                await node_assignments.unassign_from_lost(connection, lease.sandbox, name)
            location.node = location.pod = None
            await node_assignments.assign(connection, lease.sandbox, None, None)
        if pod:
            await self._scheduler.release(pod)

    def any_node(self, preferred: list[str]) -> ConnectedNode:
        """Picks a node for work on stored data, which needs no capacity of its own."""
        reachable_nodes = self._fleet.reachable_nodes()
        usable = [node for node in reachable_nodes if node.record.is_schedulable] or reachable_nodes
        if not usable:
            raise CapacityUnavailable("no node is within reach")
        return random.choice([node for node in usable if node.name in preferred] or usable)

    async def record_copy(self, snapshot: SnapshotRecord, node: ConnectedNode) -> None:
        """Call it before the node gets the snapshot, so that no copy is missed when that is deleted."""
        known = snapshot.nodes if snapshot.digest else snapshot.nodes[-1:]
        if node.name not in known and not self._fleet.single_node:
            await self._database.run(snapshots.add_node, snapshot.id, node.name)

    async def _assign(self, lease: OperationLease, placement: Placement) -> None:
        """Assigns the sandbox to its new node. It leaves the previous one only now that it has somewhere to
        go.
        """
        location = lease.location
        if location.node not in (None, placement.node.name):
            await self.unplace(lease)
        # In a cluster even if nothing changes: that node may never hear that we have been overtaken.
        if not self._fleet.single_node or not location.node:
            await self._database.run(
                node_assignments.assign, lease.sandbox, placement.node.name, placement.pod
            )
            location.node, location.pod = placement.node.name, placement.pod


def _is_bound(lease: OperationLease) -> bool:
    """Whether the sandbox's machine or its disk is on its node."""
    return not (lease.from_state == State.CREATING or lease.was_stored or lease.sandbox.was_lost)


def _is_node_specific(refusal: SpaceError) -> bool:
    """Whether another node might succeed. The sandbox's own fault would fail on every node."""
    is_too_large = refusal.details.get("field", "").startswith("resources.")
    return isinstance(refusal, CapacityUnavailable) or is_too_large or "reason" in refusal.details
