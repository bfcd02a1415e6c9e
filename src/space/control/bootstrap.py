"""Starts the control plane in one of its forms: for one host, for a cluster, or as a data plane alone."""

import socket
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from space.control.activity import ActivityTracker
from space.control.cluster.heartbeats import HeartbeatHandler
from space.control.cluster.membership import Membership
from space.control.cluster.node_registry import NodeRegistry
from space.control.controllers import expiry
from space.control.controllers.garbage import GarbageCollector
from space.control.controllers.idle import IdleController
from space.control.controllers.observer import Observer
from space.control.controllers.reencryption import Reencryption
from space.control.controllers.volume_backups import VolumeBackupController
from space.control.db.database import Database
from space.control.egress.gateways import Gateways
from space.control.fleet import Fleet, OneHost
from space.control.notifications import Notifications
from space.control.plane import ControlPlane, Driver
from space.control.reconciler.loop import Reconciler, RemoteDriver
from space.control.scheduler.direct import DirectScheduler
from space.control.scheduler.interface import Scheduler
from space.control.scheduler.placer import Placer
from space.control.services.build_steps import BuildStepRouter
from space.control.tenancy.audit_log import AuditLog
from space.model.errors import HostError, SpaceError
from space.model.mirrors import Mirrors
from space.model.nodes import HostPort
from space.rpc.cluster import controller
from space.rpc.cluster.identity import ClusterCredentials, ClusterIdentity
from space.rpc.cluster.renewal import Renewal
from space.settings import Settings
from space.tasks import Tasks


@asynccontextmanager
async def running(database: Database, settings: Settings) -> AsyncIterator[ControlPlane]:
    async with AsyncExitStack() as stack:
        assembly = _Assembly(database, settings, stack)
        try:
            if settings.api_role == "data":
                yield await assembly.data_plane()
            else:
                yield await (assembly.cluster() if settings.controller else assembly.one_host())
        finally:
            await assembly.tasks.aclose()


class _Assembly:
    def __init__(self, database: Database, settings: Settings, stack: AsyncExitStack) -> None:
        self.tasks = Tasks()
        self._database = database
        self._settings = settings
        self._stack = stack
        self._news = Notifications(database)
        self._activity = ActivityTracker(is_shared=bool(settings.controller))

    async def one_host(self) -> ControlPlane:
        fleet = OneHost(self._database, self._settings)
        await fleet.wait_worker()
        substrate = DirectScheduler(self._database, fleet, self._settings)
        await substrate.begin()
        plane = self._managing(fleet, substrate, None)
        self._start(plane.gateways.of(await fleet.get(None)).look_after())
        return plane

    async def cluster(self) -> ControlPlane:
        database, settings, kubernetes = self._database, self._settings, None
        if not settings.object_store:
            raise HostError("setting object_store: a cluster needs one that all of its nodes share")
        if settings.kubernetes_namespace:
            # Its client takes half a second to import.
            from space.control.scheduler.kubernetes.client import Kubernetes

            kubernetes = await self._stack.enter_async_context(Kubernetes.open(settings))
        membership = Membership(database, settings, kubernetes.node_of_token if kubernetes else None)
        await membership.begin()
        roster = NodeRegistry(database, membership.identity, self.tasks)
        await roster.refresh()
        substrate: Scheduler = DirectScheduler(database, roster, settings)
        if kubernetes:
            from space.control.scheduler.kubernetes.scheduler import KubernetesScheduler

            substrate = KubernetesScheduler(kubernetes, database, roster, settings, self.tasks)
        plane = self._managing(roster, substrate, membership)
        steward = HeartbeatHandler(database, roster, membership, plane.gateways, self._news, settings)
        self._start(membership.run(), steward.run(self._stack.enter_context(_listen(settings))))
        return plane

    async def data_plane(self) -> ControlPlane:
        settings = self._settings
        held = ClusterCredentials.read(settings.installation.keyring_file.with_name("invitation"))
        identity = ClusterIdentity(held)
        controllers = settings.controller or held.controllers
        with suppress(SpaceError):  # The invitation itself serves, so that streams need no controller.
            identity.adopt(await held.renewed(partial(controller.renew, identity, controllers)))
        roster = NodeRegistry(self._database, identity, self.tasks)
        await roster.refresh()
        self._start(Renewal(identity, controllers).run())
        gateways = Gateways(settings, self._database, roster, self.tasks)
        return self._plane(roster, RemoteDriver(self._database, self.tasks), gateways)

    def _managing(self, fleet: Fleet, substrate: Scheduler, membership: Membership | None) -> ControlPlane:
        database, news, activity, tasks = self._database, self._news, self._activity, self.tasks
        gateways, placement = (
            Gateways(self._settings, database, fleet, tasks),
            Placer(database, fleet, substrate),
        )
        reconciler = Reconciler(database, fleet, placement, gateways, news, activity, tasks)
        self._start(
            reconciler.run(),
            substrate.run(reconciler.drive),
            Observer(database, fleet, gateways, news, reconciler.drive, tasks).run(),
            IdleController(database, fleet, activity, reconciler.drive, tasks).run(),
            (collector := GarbageCollector(database, fleet, placement, news)).run(),
            Reencryption(database, placement).run(),
            VolumeBackupController(
                database, fleet, placement, tasks, self._settings.volume_save_interval_s
            ).run(),
            expiry.keep_pruning(database, self._settings),
        )
        return self._plane(fleet, reconciler, gateways, membership, substrate, collector)

    def _plane(
        self,
        fleet: Fleet,
        driver: Driver,
        gateways: Gateways,
        membership: Membership | None = None,
        substrate: Scheduler | None = None,
        collector: GarbageCollector | None = None,
    ) -> ControlPlane:
        settings = self._settings
        self._start(fleet.run(), self._news.run(), self._activity.run(self._database))
        self._start((trail := AuditLog(self._database)).run())
        return ControlPlane(
            *(
                self._database,
                fleet,
                BuildStepRouter(self._database, fleet),
                driver,
                gateways,
                self._news,
                self._activity,
            ),
            *(membership, substrate, collector, trail, settings),
            *(settings.runtime_alias, settings.egress_bounds, settings.package_mirrors or Mirrors()),
        )

    def _start(self, *loops: Coroutine[Any, Any, None]) -> None:
        for loop in loops:
            self.tasks.start(loop, getattr(loop, "__qualname__", "loop"))


def _listen(settings: Settings) -> socket.socket:
    default = f"0.0.0.0:{HostPort.parse(settings.controller[0]).port}"
    address = HostPort.parse(settings.controller_listen or default)
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        raise HostError(f"cannot listen for nodes on {address}: {error.strerror}") from None
