"""A cluster's nodes as this process knows them: the database's list, and a connection to each."""

import asyncio
import json
import logging
from dataclasses import replace

from pydantic import TypeAdapter

from space.control.db import node_assignments, nodes, notify
from space.control.db.database import Database
from space.control.fleet import ConnectedNode, Fleet, not_running
from space.control.loops import logging_failure, wait_set
from space.control.records.nodes import NodeRecord
from space.model.errors import ServiceUnavailable, SpaceError
from space.model.nodes import HostPort, Peer, PeerRole
from space.model.runtimes import AvailableRuntimes, RuntimeInfo
from space.rpc.cluster.identity import ClusterIdentity
from space.rpc.worker.messages import WorkerInfo
from space.rpc.worker.remote import RemoteWorker
from space.tasks import Tasks, first_of

# Changes of state are announced. This is for how full each node is, and for a notification that was missed.
_REREAD_EVERY_S = 5
_AT_MOST_EVERY_S = 0.1
_REDIAL_AFTER_S = 0.5

DESCRIPTION = TypeAdapter(WorkerInfo)

logger = logging.getLogger(__name__)


class NodeRegistry(Fleet):
    def __init__(self, database: Database, identity: ClusterIdentity, tasks: Tasks) -> None:
        super().__init__(database)
        self._identity = identity
        self._tasks = tasks
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._reading = asyncio.Lock()
        self._reads = 0
        self._is_stale = asyncio.Event()

    async def run(self) -> None:
        await first_of(
            self._database.listen(notify.NODES_CHANGED, lambda _: self._is_stale.set()), self._follow()
        )

    async def get(self, name: str | None) -> ConnectedNode:
        if not name:
            raise not_running("the sandbox is not running: it has no machine")
        if name not in self.nodes or self.nodes[name].record.is_lost:
            await self.refresh()
        if name not in self.nodes or self.nodes[name].record.is_lost:
            raise not_running(f"the sandbox is not running: its node, {name}, is lost")
        return self.nodes[name]

    async def node_of(self, sandbox_id: str) -> ConnectedNode:
        return await self.get(await self._database.run(node_assignments.find_node, sandbox_id))

    async def records(self) -> list[NodeRecord]:
        await self.refresh()
        return [record for record, _ in await self._database.run(nodes.list_all, self._incarnations())]

    async def refresh(self) -> None:
        """Rereads the nodes. Afterwards the registry has all that was committed before the call."""
        before = self._reads
        async with self._reading:
            if self._reads > before + 1:  # One has begun and ended while we waited.
                return
            rows = await self._database.run(nodes.list_all, self._incarnations())
            joined = {record.name: (record, description) for record, description in rows if record.address}
            gone = self.nodes.keys() - joined.keys()
            for name in gone:
                self._disconnect(self.nodes.pop(name))
            for record, description in joined.values():
                self._update(record, description)
            if gone or any(description for _, description in rows):
                self._merge_runtimes()
            self._reads += 1

    def _incarnations(self) -> list[str]:
        return [str(node.record.incarnation) for node in self.nodes.values()]

    async def _follow(self) -> None:
        while True:
            self._is_stale.clear()
            with logging_failure("cannot read the nodes"):
                await self.refresh()
            await asyncio.sleep(_AT_MOST_EVERY_S)
            await wait_set(self._is_stale, _REREAD_EVERY_S)

    def _update(self, record: NodeRecord, stored: object) -> None:
        node = self.nodes.get(record.name)
        if node and not stored:
            description = node.description
        else:
            description = DESCRIPTION.validate_json(json.dumps(stored))
        if not node or (node.record.address, node.record.ticket) != (record.address, record.ticket):
            peer = Peer(PeerRole.WORKER, record.name, record.ticket)
            worker = RemoteWorker(self._identity, peer, HostPort.parse(str(record.address)), self._tasks)
            if node:
                self._disconnect(node)
                node.worker, node.open_gateway = worker, worker.open_gateway
            else:
                node = self.nodes[record.name] = ConnectedNode(
                    record, description, worker, worker.open_gateway
                )
        before, node.record, node.description = node.record, record, description
        if record.is_lost:
            self._disconnect(node)
        elif record.name not in self._watchers:
            self._watchers[record.name] = self._tasks.start(self._keep_watching(node), f"node {record.name}")
        if before != replace(
            record, heard_at=before.heard_at, committed_mib=before.committed_mib, used_mib=before.used_mib
        ):
            self._changed(node)

    def _disconnect(self, node: ConnectedNode) -> None:
        if watcher := self._watchers.pop(node.name, None):
            watcher.cancel()
            assert isinstance(node.worker, RemoteWorker)
            node.worker.hang_up()
            _abort_calls(node)

    async def _keep_watching(self, node: ConnectedNode) -> None:
        while True:
            try:
                await self._watch(node)
            except SpaceError as error:
                logger.warning("cannot watch node %s: %s", node.name, error)
            except Exception:
                logger.exception("cannot watch node %s", node.name)
            # A pause would go unannounced now, and its streams would hang.
            _abort_calls(node)
            await asyncio.sleep(_REDIAL_AFTER_S)

    def _merge_runtimes(self) -> None:
        """Lists each runtime at the weakest isolation that any node has for it. A sandbox gets at least
        that.
        """
        descriptions = [node.description for node in self.nodes.values()]
        weakest: dict[str, RuntimeInfo] = {}
        for info in (info for each in descriptions for info in each.runtimes.usable):
            if not info.isolation.is_at_least(weakest.setdefault(info.runtime, info).isolation):
                weakest[info.runtime] = info
        reasons = {name: why for each in descriptions for name, why in each.runtimes.unavailable.items()}
        self.runtimes = AvailableRuntimes(
            list(weakest.values()),
            {name: reasons[name] for name in reasons.keys() - weakest.keys()},
            is_default_named=any(each.runtimes.is_default_named for each in descriptions[:1]),
        )
        by_digest = {status.digest: status for each in descriptions for status in each.environments}
        self.environments = list(by_digest.values())


def _abort_calls(node: ConnectedNode) -> None:
    for agent in node.agents.values():
        agent.abort(ServiceUnavailable(f"node {node.name} is not answering"))
