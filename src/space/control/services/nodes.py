"""The nodes that run sandboxes, their environments, and a cluster's membership."""

from dataclasses import dataclass
from typing import Literal

from space.control.cluster.membership import Membership
from space.control.db import certificates, node_assignments, nodes
from space.control.fleet import Fleet
from space.control.records.nodes import NodeRecord
from space.control.services.base import Service, query
from space.model.errors import FailedPrecondition, NotFound
from space.model.runtimes import AvailableRuntimes, RuntimeInfo
from space.rpc.worker.messages import EnvironmentStatus

NodeState = Literal[
    "invited", "ready", "cordoned", "draining", "drained", "frozen", "unreachable", "unfit", "lost"
]


@dataclass(frozen=True)
class NodeStatus:
    record: NodeRecord
    state: NodeState
    runtimes: list[RuntimeInfo]
    sandboxes: int


@dataclass
class NodeService(Service):
    _fleet: Fleet
    _membership: Membership | None

    list_certificates = query(certificates.list_unexpired)

    def require_cluster(self) -> Membership:
        if not self._membership:
            raise FailedPrecondition(
                "this server is one host; start it with --controller to make it a cluster"
            )
        return self._membership

    @property
    def runtimes(self) -> AvailableRuntimes:
        return self._fleet.runtimes

    @property
    def environments(self) -> list[EnvironmentStatus]:
        return self._fleet.environments

    async def list_statuses(self) -> list[NodeStatus]:
        records = await self._fleet.records()
        counts = await self._database.run(node_assignments.count_machines)
        statuses = []
        for record in records:
            node, (count, waiting) = self._fleet.nodes.get(record.name), counts.get(record.name, (0, 0))
            state = _state(record, count, is_reachable=node in self._fleet.reachable_nodes())
            runtimes = node.description.runtimes.usable if node else []
            statuses.append(NodeStatus(record, state, runtimes, count - waiting))
        return statuses

    async def set_scheduling(self, name: str, *, is_cordoned: bool, is_draining: bool) -> NodeStatus:
        self.require_cluster()
        await self._database.run(
            nodes.update_scheduling, name, is_cordoned=is_cordoned, is_draining=is_draining
        )
        for status in await self.list_statuses():
            if status.record.name == name:
                return status
        raise NotFound(f"there is no node {name}")


def _state(record: NodeRecord, sandboxes: int, *, is_reachable: bool) -> NodeState:
    """Returns the first state that applies."""
    states: list[tuple[object, NodeState]] = [
        (record.is_lost, "lost"),
        (not record.heard_at, "invited"),
        (not is_reachable, "unreachable"),
        (record.is_fenced, "frozen"),
        (record.is_evacuating, "draining" if sandboxes else "drained"),
        (record.problem, "unfit"),
        (record.is_cordoned, "cordoned"),
    ]
    return next((state for applies, state in states if applies), "ready")
