"""Serves the nodes' calls. The api that gets a node's heartbeats owns it, so replicas share the nodes."""

import asyncio
import logging
import socket
import time
from collections import Counter
from datetime import timedelta
from typing import Any

from space.control.cluster.membership import Membership
from space.control.cluster.node_registry import DESCRIPTION, NodeRegistry
from space.control.db import node_assignments, nodes, templates
from space.control.db.database import Database
from space.control.egress.gateways import Gateways
from space.control.fleet import ConnectedNode
from space.control.notifications import Notifications
from space.control.records.nodes import NodeRecord
from space.model.errors import Forbidden, InvalidRequest, ServiceUnavailable, SpaceError
from space.model.nodes import LOCAL, HostPort, Peer
from space.model.text import printable
from space.rpc.call import Request
from space.rpc.cluster import tls
from space.rpc.cluster.controller import (
    ControllerCall,
    Enrol,
    GetTrust,
    RegisterNode,
    RenewCertificate,
    SendHeartbeat,
)
from space.rpc.worker import calls
from space.rpc.worker.messages import Heartbeat, Lease, NodeRegistration
from space.settings import Settings
from space.tasks import Tasks

_CHECK_EVERY_S = 2

logger = logging.getLogger(__name__)


class HeartbeatHandler:
    def __init__(
        self,
        database: Database,
        registry: NodeRegistry,
        membership: Membership,
        gateways: Gateways,
        notifications: Notifications,
        settings: Settings,
    ) -> None:
        self._database = database
        self._registry = registry
        self._membership = membership
        self._gateways = gateways
        self._notifications = notifications
        self._shared = settings.shared
        self._is_one_image = bool(settings.kubernetes_namespace)
        self._lease_s = settings.node_lease_s
        # Room for the node's lease watchdog to act, and for clocks that run at different rates.
        self._lost_after = timedelta(seconds=1.1 * settings.node_lease_s + 2)
        self._sessions: Counter[str] = Counter()

    async def run(self, listener: socket.socket) -> None:
        async with tls.serving(self._membership.identity, listener, self._serve):
            await self._detect_lost_nodes()

    async def _detect_lost_nodes(self) -> None:
        """After a database outage, every node first gets a full lease period to send a heartbeat."""
        healthy_since = time.monotonic()
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            try:
                async with self._database.connection() as connection:
                    if time.monotonic() > healthy_since + self._lease_s:
                        for name in await nodes.mark_lost(connection):
                            logger.warning("node %s is lost", name)
                    if stopped := await node_assignments.stop_all_on_lost_nodes(connection):
                        self._notifications.publish(*stopped)
            except ServiceUnavailable:
                healthy_since = time.monotonic()
            except Exception:
                logger.exception("cannot look for lost nodes")

    async def _serve(self, link: tls.TlsConnection) -> None:
        peer, tasks, node, is_admitted = link.peer, Tasks(), None, False
        try:
            while True:
                async with asyncio.timeout(self._lease_s):
                    request = await Request.receive(link)
                call: ControllerCall[Any] = ControllerCall.decode_from(peer.role, request)
                # A node registers once on each connection, before its first heartbeat.
                if isinstance(call, RegisterNode if node else SendHeartbeat):
                    raise Forbidden(f"the role {peer.role} may not make that call at this point")
                if not is_admitted:
                    await self._membership.admit(link)
                    is_admitted = True
                if isinstance(call, RegisterNode):
                    node = await self._register(peer, call.registration)
                    self._adopt(node, tasks)
                    await link.send({"result": None})
                else:
                    await link.send({"result": await self._call(link, call)})
        except (ValueError, LookupError):  # Such as an address that does not parse.
            await link.send({"error": InvalidRequest("the call is malformed").to_json()})
        except SpaceError as error:
            await link.send({"error": error.to_json()})
        finally:
            if node:
                self._sessions -= Counter([node.name])
                self._registry.owned_nodes.intersection_update(self._sessions)
            await tasks.aclose()

    async def _call(self, link: tls.TlsConnection, call: ControllerCall[Any]) -> object:
        match call:
            case SendHeartbeat(heartbeat):
                return call.encode_reply(await self._renew_lease(link.peer, heartbeat))
            case GetTrust(known_version):
                return call.encode_reply(await self._membership.trust(link, known_version))
            case RenewCertificate(public_key):
                return call.encode_reply(await self._membership.renew(link, public_key))
            case Enrol(public_key, token):
                return call.encode_reply(await self._membership.enrol(link.peer, public_key, token))
        raise InvalidRequest(f"the controller does not serve {call.method}")

    async def _register(self, peer: Peer, registration: NodeRegistration) -> ConnectedNode:
        differing = [
            name for name, digest in self._shared.items() if registration.shared_settings.get(name) != digest
        ]
        problem = f"these settings differ from the api's: {', '.join(differing)}" if differing else None
        described = DESCRIPTION.dump_python(registration.description, mode="json")
        address = str(HostPort.parse(registration.address))
        record = NodeRecord(peer.name, peer.ticket, address, registration.incarnation, problem)
        await self._database.run(nodes.update_registration, record, described)
        await self._registry.refresh()
        return self._registry.nodes[peer.name]

    async def _renew_lease(self, peer: Peer, heartbeat: Heartbeat) -> Lease:
        gateway = self._gateways.of(self._registry.nodes[peer.name])
        if heartbeat.is_fenced:
            # One that we cannot call gets no lease, and so it is lost in the end, and its sandboxes can move.
            await gateway.drop_ended(set())
        async with self._database.connection() as connection:
            await nodes.update_heartbeat(connection, peer, heartbeat, self._lost_after)
            # Read after the node is no longer lost, since until then its sandboxes can leave it.
            keeps = await node_assignments.list_ids(connection, peer.name) if heartbeat.is_fenced else None
        if keeps:
            # A policy may have changed or a secret been revoked while it was away.
            await gateway.reconcile(or_drop=True)
        return Lease(self._lease_s, keeps)

    def _adopt(self, node: ConnectedNode, tasks: Tasks) -> None:
        self._sessions[node.name] += 1
        self._registry.owned_nodes.add(node.name)
        self._registry.on_change(node.name)
        tasks.start(self._gateways.of(node).run(), f"gateway of {node.name}")
        if not node.record.problem:
            tasks.start(self._register_templates(node), f"templates of {node.name}")

    async def _register_templates(self, node: ConnectedNode) -> None:
        """A tag moves only to a template that is new, or nodes with different ones would take turns.

        A joined host moves none: it must not choose what runs on the others.
        """
        tags, manifests, last_error = node.description.tags, node.description.templates, None
        while True:
            try:
                async with self._database.connection() as connection:
                    known = await templates.filter_stored(connection, list(manifests))
                    if not await templates.has_any(connection):  # So that the first create need not wait.
                        await templates.register(connection, tags, manifests)
                    elif node.name != LOCAL and not self._is_one_image:
                        tagged = await templates.filter_shared(connection, list(manifests))
                        known |= manifests.keys() - tagged
                for digest in manifests.keys() - known:
                    await node.worker.call(calls.StoreTemplate(digest))
                new = {name: digest for name, digest in tags.items() if digest not in known}
                async with self._database.transaction() as connection:
                    await templates.register(connection, new, manifests)
                    await templates.mark_stored(connection, list(new.values()))
                return
            except SpaceError as error:
                if last_error != (last_error := printable(error.message)):
                    logger.warning("cannot register the templates of node %s: %s", node.name, last_error)
            await asyncio.sleep(1)
