"""The nodes that this process can reach, and the connections to each sandbox's agent."""

import asyncio
import logging
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from space.control.db import sandboxes, templates
from space.control.db.database import Database
from space.control.records.nodes import NodeRecord
from space.control.records.sandboxes import SandboxRecord
from space.model.errors import CapacityUnavailable, Conflict, ServiceUnavailable, SpaceError
from space.model.lifecycle import State
from space.model.nodes import LOCAL
from space.model.runtimes import AvailableRuntimes, RuntimeInfo
from space.rpc.agent.calls import Interrupted
from space.rpc.agent.client import PAUSED, AgentClient
from space.rpc.agent.pool import ConnectionPool
from space.rpc.gateway import GatewayClient, LocalGatewayClient
from space.rpc.worker import calls
from space.rpc.worker.client import BaseWorkerClient, WorkerClient
from space.rpc.worker.messages import EnvironmentStatus, MachineStatus, WorkerInfo
from space.settings import Settings
from space.telemetry import tracing

T = TypeVar("T")

_RECONNECT_AFTER_S = 0.5

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class ConnectedNode:
    record: NodeRecord
    description: WorkerInfo
    worker: BaseWorkerClient
    open_gateway: Callable[[str], Awaitable[GatewayClient]]
    is_reachable: bool = False
    agents: WeakValueDictionary[str, AgentClient] = field(default_factory=WeakValueDictionary)
    """The agents that this process has a connection to, in use or idle."""

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def is_schedulable(self) -> bool:
        """Whether the node takes more sandboxes."""
        return self.is_reachable and self.record.is_schedulable

    def find_runtime(self, wanted: RuntimeInfo) -> RuntimeInfo | None:
        """Returns the node's own version of a runtime, whose environment differs if it was set up apart."""
        for info in self.description.runtimes.usable:
            if info.runtime == wanted.runtime and info.isolation.is_at_least(wanted.isolation):
                return info
        return None


class Fleet(ABC):
    single_node: str | None = None
    """The node's name, if this is a single host and no cluster."""

    def __init__(self, database: Database) -> None:
        self.nodes: dict[str, ConnectedNode] = {}
        self.owned_nodes: set[str] = set()
        """The nodes that this process observes and keeps up to date."""
        self.on_change: Callable[[str], None] = lambda _: None
        """Called for a node whose `statuses` may have changed."""
        self.wake_for_call: Callable[[SandboxRecord], Awaitable[None]]
        """Wakes a sandbox that was suspended for memory while a call waited. `Services` sets it."""
        self.runtimes = AvailableRuntimes([], {})
        self.environments: list[EnvironmentStatus] = []
        self._database = database
        self._agents: WeakValueDictionary[str, AgentClient] = WeakValueDictionary()
        self._pool = ConnectionPool()

    @abstractmethod
    async def run(self) -> None:
        """Keeps the list of nodes current until it is cancelled."""

    @abstractmethod
    async def get(self, name: str | None) -> ConnectedNode:
        """Returns the node that a sandbox's row names. Raises Conflict if there is none, or it is lost."""

    @abstractmethod
    async def node_of(self, sandbox_id: str) -> ConnectedNode: ...

    @abstractmethod
    async def records(self) -> list[NodeRecord]:
        """Returns the nodes' current records, including those that have yet to join."""

    def choose_runtime(self, name: str | None, aliases: dict[str, str]) -> RuntimeInfo:
        if not self.runtimes.usable:
            raise CapacityUnavailable("no node has joined the cluster yet")
        return self.runtimes.choose(name, aliases)

    def reachable_nodes(self) -> list[ConnectedNode]:
        return [node for node in self.nodes.values() if node.is_reachable and not node.record.is_lost]

    async def ask_all(self, call: calls.WorkerCall[T], within_s: float | None = None) -> dict[str, T]:
        """Returns each reachable node's reply, by name. A node that fails or is late is left out."""
        replies = {}

        async def ask(node: ConnectedNode) -> None:
            with suppress(SpaceError, TimeoutError):
                async with asyncio.timeout(within_s):
                    replies[node.name] = await node.worker.call(call)

        await asyncio.gather(*map(ask, self.reachable_nodes()))
        return dict(sorted(replies.items()))

    def agent(self, sandbox_id: str) -> AgentClient:
        tracing.add_ids(sandbox_id=sandbox_id)
        if not (agent := self._agents.get(sandbox_id)):
            connect, is_running = partial(self._connect, sandbox_id), partial(self._is_running, sandbox_id)
            agent = self._agents[sandbox_id] = AgentClient(connect, is_running, self._pool)
        return agent

    async def _is_running(self, sandbox_id: str) -> bool:
        """A sandbox counts as running all through a checkpoint, a fork or a suspension for memory."""
        sandbox = await self._database.run(sandboxes.find, sandbox_id)
        return bool(sandbox and (sandbox.state == State.RUNNING or sandbox.is_away_for_memory))

    async def _connect(self, sandbox_id: str) -> socket.socket:
        try:
            return await self._connect_to_machine(sandbox_id)
        except Conflict:
            sandbox = await self._database.run(sandboxes.find, sandbox_id)
            if sandbox and sandbox.state == State.RUNNING:  # Its wake may have ended just now.
                return await self._connect_to_machine(sandbox_id)
            if not (sandbox and sandbox.is_away_for_memory):
                raise
        await self.wake_for_call(sandbox)
        await asyncio.sleep(_RECONNECT_AFTER_S)
        raise ServiceUnavailable("the sandbox waits for memory on its host", reason=PAUSED)

    async def _connect_to_machine(self, sandbox_id: str) -> socket.socket:
        node = await self.node_of(sandbox_id)
        agent = node.agents[sandbox_id] = self._agents[sandbox_id]
        agent.set_keeps_connections(node.is_reachable)
        return await node.worker.connect(sandbox_id)

    async def _watch(self, node: ConnectedNode) -> None:
        """Follows the worker's machine statuses until the worker goes away."""

        def on_connected() -> None:
            node.is_reachable = True
            self._changed(node)

        try:
            with suppress(ServiceUnavailable):
                await node.worker.watch(on_connected, partial(self._on_status, node))
        finally:
            node.is_reachable = False
            # A machine's end would go unannounced now, and a kept connection to it would look sound.
            for agent in node.agents.values():
                agent.set_keeps_connections(False)

    def _changed(self, node: ConnectedNode) -> None:
        if node.name in self.owned_nodes:
            self.on_change(node.name)

    def _on_status(self, node: ConnectedNode, status: MachineStatus) -> None:
        failure: SpaceError = Interrupted("the sandbox was paused, saved or rolled back meanwhile")
        if status.ended:
            failure = not_running(f"the sandbox has ended: {status.ended}")
        if status.ended or status.paused_because:
            self._changed(node)
        if agent := node.agents.get(status.sandbox_id):
            if status.waits_for_memory:
                agent.note_frozen()
            else:
                agent.abort(failure)


class OneHost(Fleet):
    """The worker and the gateway are behind Unix sockets, and cannot be lost."""

    single_node = LOCAL

    def __init__(self, database: Database, settings: Settings) -> None:
        super().__init__(database)
        self.owned_nodes.add(LOCAL)
        self._worker = WorkerClient(settings.installation.worker_socket)
        self._gateway_socket = settings.installation.gateway_socket

    async def wait_worker(self) -> None:
        """Waits until the worker answers, and registers its runtimes and templates."""
        while True:
            with suppress(ServiceUnavailable):
                return await self._register_worker()
            await asyncio.sleep(0.1)

    async def run(self) -> None:
        while True:
            try:
                await self._watch(self.nodes[LOCAL])
                await self.wait_worker()
            except Exception:
                logger.exception("cannot follow the worker")
                await asyncio.sleep(5)

    async def get(self, name: str | None) -> ConnectedNode:
        if name not in (LOCAL, None):
            raise not_running(f"the sandbox is on node {name}, and this server is no longer a cluster's")
        return self.nodes[LOCAL]

    async def node_of(self, sandbox_id: str) -> ConnectedNode:
        return self.nodes[LOCAL]

    async def records(self) -> list[NodeRecord]:
        heartbeat = await self._worker.call(calls.GetHeartbeat())
        memory = {name: getattr(heartbeat, name) for name in ("capacity_mib", "committed_mib", "used_mib")}
        return [replace(self.nodes[LOCAL].record, heard_at=datetime.now(UTC), **memory)]

    def reachable_nodes(self) -> list[ConnectedNode]:
        return [self.nodes[LOCAL]]  # Its calls say so if it is restarting.

    async def _register_worker(self) -> None:
        incarnation = (await self._worker.call(calls.GetHeartbeat())).incarnation
        description = await self._worker.call(calls.Describe())
        async with self._database.transaction() as connection:
            await templates.register(connection, description.tags, description.templates)
        record = NodeRecord(LOCAL, incarnation=incarnation)
        open_gateway = partial(LocalGatewayClient.open, self._gateway_socket, listen=self._worker.listen)
        node = self.nodes.setdefault(LOCAL, ConnectedNode(record, description, self._worker, open_gateway))
        node.record, node.description = record, description
        self.runtimes, self.environments = description.runtimes, description.environments


def not_running(message: str) -> Conflict:
    return Conflict(message, reason="sandbox_not_running")
