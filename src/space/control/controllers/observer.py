"""Squares the database with what really runs on each node."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from space.control.controllers import evacuation
from space.control.db import node_assignments
from space.control.db.database import Database
from space.control.db.node_assignments import AtRest
from space.control.egress.gateways import Gateways
from space.control.fleet import ConnectedNode, Fleet
from space.control.notifications import Notifications
from space.model.errors import ServiceUnavailable, SpaceError
from space.model.lifecycle import State
from space.rpc.worker.messages import FencingToken, MachineStatus
from space.tasks import Tasks

# Workers announce what happens, so the rounds are only for what was missed. Their pace is bounded,
# which keeps an idle controller's load the same however many sandboxes there are.
_ROUND_AT_LEAST_S = 30
_SANDBOXES_PER_S = 30
_LOOK_AT_DRAIN_EVERY_S = 2

logger = logging.getLogger(__name__)


class Observer:
    def __init__(
        self,
        database: Database,
        fleet: Fleet,
        gateways: Gateways,
        news: Notifications,
        drive: Callable[[str], None],
        tasks: Tasks,
    ) -> None:
        self._database = database
        self._fleet = fleet
        self._gateways = gateways
        self._news = news
        self._drive = drive
        self._tasks = tasks
        self._due: set[str] = set()
        self._busy: set[str] = set()
        self._sizes: dict[str, int] = {}
        fleet.on_change = self.look_at

    def look_at(self, name: str) -> None:
        self._due.add(name)
        if name not in self._busy:
            self._busy.add(name)
            self._tasks.start(self._attend(name), f"observing {name}")

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1)
            ours = list(self._fleet.ours)
            self._sizes = {name: self._sizes.get(name, 0) for name in ours}
            for name in ours:
                await asyncio.sleep(max(_ROUND_AT_LEAST_S / len(ours), self._sizes[name] / _SANDBOXES_PER_S))
                self.look_at(name)

    async def _attend(self, name: str) -> None:
        while name in self._due:
            self._due.remove(name)
            node, pause_s = self._fleet.nodes.get(name), 0.2  # One pass then covers a burst of endings.
            try:
                if node and not (node.record.is_lost or node.record.is_fenced):
                    await self._observe(node)
                    if node.record.is_emptying and self._sizes.get(name) and name in self._fleet.ours:
                        self._due.add(name)
                        pause_s = _LOOK_AT_DRAIN_EVERY_S
            except ServiceUnavailable:
                self._due.add(name)
                pause_s = 1
            except Exception:
                logger.exception("cannot observe the sandboxes of node %s", name)
            await asyncio.sleep(pause_s)
        self._busy.remove(name)

    async def _observe(self, node: ConnectedNode) -> None:
        # Read first: whatever is running by then was started before the worker makes its list.
        async with self._database.connection() as connection:
            expected = await node_assignments.at_rest(connection, node.name)
        actual = {status.sandbox_id: status for status in await node.worker.statuses()}
        self._sizes[node.name] = sum(not status.ended for status in actual.values())
        running = set()
        for seen in expected:
            status = actual.get(seen.id) or MachineStatus(
                seen.id, 0, "its host has lost its machine, and its memory is gone", was_stopped=True
            )
            if status.ended:
                await self._report_end(seen, status)
            elif seen.frozen_from:
                await self._revive(node, seen)
            elif status.paused_because and seen.state == State.RUNNING:
                running.add(seen.id)
                await self._report_pause(seen, status)
            else:
                running.add(seen.id)
                await self._mend_pause(node, seen, status)
        if unexpected := list(actual.keys() - {seen.id for seen in expected}):
            async with self._database.connection() as connection:
                orphans = await node_assignments.unwanted(connection, node.name, unexpected)
            for sandbox_id in orphans:
                with suppress(SpaceError):  # It will still be an orphan next time.
                    await node.worker.remove(sandbox_id, actual[sandbox_id].generation)
        if node.record.is_emptying and running:
            for sandbox_id in await evacuation.request(self._database, list(running), "drain"):
                self._drive(sandbox_id)
        await self._gateways.of(node).square(running)

    async def _mend_pause(self, node: ConnectedNode, seen: AtRest, status: MachineStatus) -> None:
        """After an operation that failed half way. A later one has a later generation, and overrules this."""
        if status.is_paused != (seen.state == State.PAUSED) and status.generation <= seen.generation:
            mend = node.worker.resume if status.is_paused else node.worker.pause
            with suppress(SpaceError):
                await mend(FencingToken(seen.id, seen.generation))

    async def _report_pause(self, seen: AtRest, status: MachineStatus) -> None:
        async with self._database.connection() as connection:
            await node_assignments.mark_state(
                connection, seen, State.PAUSED, str(status.paused_because), was_lost=False
            )
        self._news.tell(seen.id)

    async def _report_end(self, seen: AtRest, status: MachineStatus) -> None:
        state, why = State.FAILED, str(status.ended)
        if status.was_stopped:
            files = (
                "its disk is kept" if status.has_disk else "so are the files written since its last snapshot"
            )
            state, why = State.STOPPED, f"{why}; {files}"
        was_lost = status.was_stopped and not status.has_disk and not self._fleet.sole_node
        async with self._database.connection() as connection:
            await node_assignments.mark_state(connection, seen, state, why, was_lost=was_lost)
        self._news.tell(seen.id)

    async def _revive(self, node: ConnectedNode, seen: AtRest) -> None:
        async with self._database.connection() as connection:
            sandbox = await node_assignments.revive(connection, seen)
        if sandbox:
            self._news.tell(seen.id)
            self._due.add(node.name)
            await self._gateways.of(node).grant(sandbox)
