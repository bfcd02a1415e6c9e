"""Puts a sandbox's machine on a node, and takes it off. No sandbox ever has one running on two."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from space.control.db import node_assignments, snapshots
from space.control.db.database import Database
from space.control.db.leases import OperationLease
from space.control.db.snapshots import SnapshotRecord
from space.control.fleet import ConnectedNode, Fleet
from space.control.scheduler.interface import Placement, PlacementRequest, Scheduler
from space.model.errors import CapacityUnavailable, Conflict, FailedPrecondition, SpaceError
from space.model.lifecycle import State

T = TypeVar("T")

_MAX_NODES_TRIED = 8


class Placer:
    def __init__(self, database: Database, fleet: Fleet, substrate: Scheduler) -> None:
        self._database = database
        self._fleet = fleet
        self._substrate = substrate

    async def put(
        self, held: OperationLease, need: PlacementRequest, start: Callable[[Placement], Awaitable[T]]
    ) -> T:
        """If a node turns it down, another is tried."""
        place, node = held.place, await self.home(held)
        if node and held.from_state not in (State.CREATING, State.SUSPENDED) and not held.sandbox.was_lost:
            need = replace(need, only_on=node.name)  # Its machine or its disk is there.
        # An earlier attempt may have got as far as starting it.
        stays = bool(node and (held.is_retry or need.only_on == node.name))
        lost = place.node if not node and not place.pod else None
        refusals: dict[str, SpaceError] = {}
        while len(refusals) < _MAX_NODES_TRIED:
            try:
                wanted = replace(need, only_on=place.node) if stays else need
                seat = await self._substrate.seat(
                    held.sandbox.id, wanted, place.pod if stays else None, refusals
                )
            except CapacityUnavailable as full:
                if stays and not need.only_on:
                    stays = False
                    continue
                refusals = refusals or {"": full}
                break
            await self._take(held, seat)
            try:
                return await start(seat)
            except (CapacityUnavailable, FailedPrecondition) as refusal:
                if need.only_on or self._fleet.sole_node or not _is_the_nodes(refusal):
                    raise
                refusals[seat.node.name], stays = refusal, False
            await self.vacate(held)
        if lost and not place.node:  # So that its frozen machine still counts, if that node comes back.
            async with self._database.connection() as connection:
                place.node = (
                    lost if await node_assignments.return_to(connection, held.sandbox, lost) else None
                )
        raise max(refusals.values(), key=lambda refusal: refusal.retryable)

    async def home(self, held: OperationLease) -> ConnectedNode | None:
        """The node that it is on, unless that is lost."""
        try:
            return await self._fleet.get(held.place.node)
        except Conflict:
            if self._fleet.sole_node:  # Nothing here can tell whether that node still runs it.
                raise
            return None

    async def vacate(self, held: OperationLease) -> None:
        """Removes its machine and its disk; or, on a lost node, gives them up."""
        place, node = held.place, await self.home(held)
        if node:
            await node.worker.remove(held.sandbox.id, held.sandbox.generation)
        if self._fleet.sole_node or not (name := place.node):
            return
        pod = place.pod
        async with self._database.connection() as connection:
            if not node:
                await node_assignments.abandon(connection, held.sandbox, name)
            place.node = place.pod = None
            await node_assignments.settle(connection, held.sandbox, None, None)
        if pod:
            await self._substrate.release(pod)

    def any_node(self, better: list[str]) -> ConnectedNode:
        """For work on a snapshot that needs no room of its own."""
        within_reach = self._fleet.within_reach()
        usable = [node for node in within_reach if node.record.is_open] or within_reach
        if not usable:
            raise CapacityUnavailable("no node is within reach")
        return random.choice([node for node in usable if node.name in better] or usable)

    async def note_copy(self, snapshot: SnapshotRecord, node: ConnectedNode) -> None:
        """Before the node has it, so that no copy is overlooked when the snapshot is deleted."""
        known = snapshot.nodes if snapshot.digest else snapshot.nodes[-1:]
        if node.name not in known and not self._fleet.sole_node:
            async with self._database.connection() as connection:
                await snapshots.add_node(connection, snapshot.id, node.name)

    async def _take(self, held: OperationLease, seat: Placement) -> None:
        """Only now that it has somewhere to go does it leave where it was."""
        place = held.place
        if place.node not in (None, seat.node.name):
            await self.vacate(held)
        # In a cluster even if nothing changes: that node may never hear that we have been overtaken.
        if not self._fleet.sole_node or not place.node:
            async with self._database.connection() as connection:
                await node_assignments.settle(connection, held.sandbox, seat.node.name, seat.pod)
            place.node, place.pod = seat.node.name, seat.pod


def _is_the_nodes(refusal: SpaceError) -> bool:
    """And not the sandbox's own fault, which every node would take as long to find."""
    is_too_large = refusal.details.get("field", "").startswith("resources.")
    return isinstance(refusal, CapacityUnavailable) or is_too_large or "reason" in refusal.details
