"""Puts a sandbox's machine on a node, and takes it off. No sandbox ever has one running on two."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from space.control import residence, snapshots
from space.control.database import Database
from space.control.fleet import Fleet, Node
from space.control.leases import Claim
from space.control.snapshots import Snapshot
from space.control.substrates.interface import Need, Seat, Substrate
from space.model.errors import CapacityUnavailable, Conflict, FailedPrecondition, SpaceError
from space.model.lifecycle import State

T = TypeVar("T")

_MAX_NODES_TRIED = 8


class Placement:
    def __init__(self, database: Database, fleet: Fleet, substrate: Substrate) -> None:
        self._database = database
        self._fleet = fleet
        self._substrate = substrate

    async def put(self, held: Claim, need: Need, start: Callable[[Seat], Awaitable[T]]) -> T:
        """If a node turns it down, another is tried."""
        place, node = held.place, await self.home(held)
        if node and held.from_state not in (State.CREATING, State.SUSPENDED) and not held.sandbox.was_lost:
            need = replace(need, only_on=node.name)  # Its machine or its disk is there.
        elif node and not (held.is_retry or node.is_open or self._fleet.sole_node):
            await self.vacate(held)
        refusals: dict[str, SpaceError] = {}
        while True:
            try:
                wanted = replace(need, only_on=place.node or need.only_on)
                seat = await self._substrate.seat(held.sandbox.id, wanted, place.pod, refusals)
            except CapacityUnavailable as full:
                raise _most_hopeful([*refusals.values()] or [full]) from None
            if (seat.node.name, seat.pod) != (place.node, place.pod):
                async with self._database.connection() as connection:
                    await residence.settle(connection, held.sandbox, seat.node.name, seat.pod)
                place.node, place.pod = seat.node.name, seat.pod
            try:
                return await start(seat)
            except (CapacityUnavailable, FailedPrecondition) as refusal:
                if need.only_on or self._fleet.sole_node or not _is_the_nodes(refusal):
                    raise
                refusals[seat.node.name] = refusal
            await self.vacate(held)
            if len(refusals) == _MAX_NODES_TRIED:
                raise _most_hopeful([*refusals.values()])

    async def home(self, held: Claim) -> Node | None:
        """The node that it is on. If that is lost, it is on none from now on."""
        if not (name := held.place.node):
            return None
        try:
            return await self._fleet.get(name)
        except Conflict:
            if self._fleet.sole_node:  # Nothing here can tell whether that node still runs it.
                raise
            async with self._database.connection() as connection:
                await residence.abandon(connection, held.sandbox, name)
            await self._forget(held)
            return None

    async def vacate(self, held: Claim) -> None:
        """Removes its machine and its disk."""
        if node := await self.home(held):
            await node.worker.remove(held.sandbox.id, held.sandbox.generation)
            if not self._fleet.sole_node:
                await self._forget(held)
                async with self._database.connection() as connection:
                    await residence.settle(connection, held.sandbox, None, None)

    def any_node(self, better: list[str]) -> Node:
        """For work on a snapshot that needs no room of its own."""
        within_reach = self._fleet.within_reach()
        usable = [node for node in within_reach if node.record.is_open] or within_reach
        if not usable:
            raise CapacityUnavailable("no node is within reach")
        return random.choice([node for node in usable if node.name in better] or usable)

    async def note_copy(self, snapshot: Snapshot, node: Node) -> None:
        """Before the node has it, so that no copy is overlooked when the snapshot is deleted."""
        if node.name not in (snapshot.nodes if snapshot.digest else snapshot.nodes[-1:]):
            async with self._database.connection() as connection:
                await snapshots.add_node(connection, snapshot.id, node.name)

    async def _forget(self, held: Claim) -> None:
        pod, held.place.node, held.place.pod = held.place.pod, None, None
        if pod:
            await self._substrate.release(pod)


def _is_the_nodes(refusal: SpaceError) -> bool:
    """And not the sandbox's own fault, which every node would take as long to find."""
    is_too_large = refusal.details.get("field", "").startswith("resources.")
    return isinstance(refusal, CapacityUnavailable) or is_too_large or "reason" in refusal.details


def _most_hopeful(refusals: list[SpaceError]) -> SpaceError:
    return max(refusals, key=lambda refusal: refusal.retryable)
