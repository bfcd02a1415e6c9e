"""Compares the database with the machines that really run on each node, and repairs the differences."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from space.control.controllers import evacuation
from space.control.db import node_assignments
from space.control.db.database import Database
from space.control.egress.gateways import Gateways
from space.control.fleet import ConnectedNode, Fleet
from space.control.notifications import Notifications
from space.control.records.nodes import ExpectedMachine
from space.control.records.operations import OperationCause
from space.model.errors import ServiceUnavailable, SpaceError
from space.model.lifecycle import State
from space.rpc.worker import calls
from space.rpc.worker.messages import FencingToken, MachineStatus
from space.tasks import Tasks

# Workers announce what happens, so the rounds are only for what was missed. Their pace is bounded,
# which keeps an idle controller's load the same however many sandboxes there are.
_ROUND_AT_LEAST_S = 30
_SANDBOXES_PER_S = 30
_CHECK_DRAIN_EVERY_S = 2

logger = logging.getLogger(__name__)


@dataclass
class Observer:
    _database: Database
    _fleet: Fleet
    _gateways: Gateways
    _notifications: Notifications
    _drive: Callable[[str], None]
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._due: set[str] = set()
        self._busy: set[str] = set()
        self._sizes: dict[str, int] = {}
        self._fleet.on_change = self.schedule

    def schedule(self, name: str) -> None:
        self._due.add(name)
        if name not in self._busy:
            self._busy.add(name)
            self._tasks.start(self._observe_while_due(name), f"observing {name}")

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1)
            owned = list(self._fleet.owned_nodes)
            self._sizes = {name: self._sizes.get(name, 0) for name in owned}
            for name in owned:
                await asyncio.sleep(max(_ROUND_AT_LEAST_S / len(owned), self._sizes[name] / _SANDBOXES_PER_S))
                self.schedule(name)

    async def _observe_while_due(self, name: str) -> None:
        while name in self._due:
            self._due.remove(name)
            node, pause_s = self._fleet.nodes.get(name), 0.2  # One pass then covers a burst of endings.
            try:
                if node and not (node.record.is_lost or node.record.is_fenced):
                    await self._observe(node)
                    is_draining = node.record.is_evacuating and self._sizes.get(name)
                    if is_draining and name in self._fleet.owned_nodes:
                        self._due.add(name)
                        pause_s = _CHECK_DRAIN_EVERY_S
            except ServiceUnavailable:
                self._due.add(name)
                pause_s = 1
            except Exception:
                logger.exception("cannot observe the sandboxes of node %s", name)
            await asyncio.sleep(pause_s)
        self._busy.remove(name)

    async def _observe(self, node: ConnectedNode) -> None:
        # Read first: whatever is running by then was started before the worker makes its list.
        expected = await self._database.run(node_assignments.list_expected_machines, node.name)
        actual = {status.sandbox_id: status for status in await node.worker.call(calls.ListMachines())}
        self._sizes[node.name] = sum(not status.ended for status in actual.values())
        running = set()
        for machine in expected:
            status = actual.get(machine.id) or MachineStatus(
                machine.id, 0, "its host has lost its machine, and its memory is gone", was_stopped=True
            )
            if status.ended:
                await self._report_end(machine, status)
            elif machine.frozen_from:
                await self._unfreeze(node, machine)
            elif status.paused_because and machine.state == State.RUNNING:
                running.add(machine.id)
                await self._report_pause(machine, status)
            else:
                running.add(machine.id)
                await self._repair_pause(node, machine, status)
        if unexpected := list(actual.keys() - {machine.id for machine in expected}):
            orphans = await self._database.run(node_assignments.filter_orphans, node.name, unexpected)
            for sandbox_id in orphans:
                with suppress(SpaceError):  # It will still be an orphan next time.
                    await node.worker.call(calls.RemoveSandbox(sandbox_id, actual[sandbox_id].generation))
        if node.record.is_evacuating and running:
            for sandbox_id in await evacuation.request(self._database, list(running), OperationCause.DRAIN):
                self._drive(sandbox_id)
        await self._gateways.of(node).drop_ended(running)

    async def _repair_pause(
        self, node: ConnectedNode, machine: ExpectedMachine, status: MachineStatus
    ) -> None:
        """Repairs an operation that failed halfway. A later operation has a later generation, and wins."""
        if status.is_paused != (machine.state == State.PAUSED) and status.generation <= machine.generation:
            repair = calls.Resume if status.is_paused else calls.Pause
            with suppress(SpaceError):
                await node.worker.call(repair(FencingToken(machine.id, machine.generation)))

    async def _report_pause(self, machine: ExpectedMachine, status: MachineStatus) -> None:
        await self._database.run(
            node_assignments.update_state, machine, State.PAUSED, str(status.paused_because), was_lost=False
        )
        self._notifications.publish(machine.id)

    async def _report_end(self, machine: ExpectedMachine, status: MachineStatus) -> None:
        state, why = State.FAILED, str(status.ended)
        if status.was_stopped:
            files = (
                "its disk is kept" if status.has_disk else "so are the files written since its last snapshot"
            )
            state, why = State.STOPPED, f"{why}; {files}"
        was_lost = status.was_stopped and not status.has_disk and not self._fleet.single_node
        await self._database.run(node_assignments.update_state, machine, state, why, was_lost=was_lost)
        self._notifications.publish(machine.id)

    async def _unfreeze(self, node: ConnectedNode, machine: ExpectedMachine) -> None:
        sandbox = await self._database.run(node_assignments.unfreeze, machine)
        if sandbox:
            self._notifications.publish(machine.id)
            self._due.add(node.name)
            await self._gateways.of(node).grant(sandbox)
