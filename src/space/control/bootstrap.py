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
        bootstrap = _Bootstrap(database, settings, stack)
        try:
            if settings.api_role == "data":
                yield await bootstrap.data_plane()
            else:
                yield await (bootstrap.cluster() if settings.controller else bootstrap.one_host())
        finally:
            await bootstrap.tasks.aclose()


class _Bootstrap:
    def __init__(self, database: Database, settings: Settings, stack: AsyncExitStack) -> None:
        self.tasks = Tasks()
        self._database = database
        self._settings = settings
        self._stack = stack
        self._notifications = Notifications(database)
        self._activity = ActivityTracker(is_shared=bool(settings.controller))

    async def one_host(self) -> ControlPlane:
        fleet = OneHost(self._database, self._settings)
        await fleet.wait_worker()
        scheduler = DirectScheduler(self._database, fleet, self._settings)
        await scheduler.start()
        plane = self._start_controllers(fleet, scheduler, None)
        self._start(plane.gateways.of(await fleet.get(None)).run())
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
        await membership.start()
        registry = NodeRegistry(database, membership.identity, self.tasks)
        await registry.refresh()
        scheduler: Scheduler = DirectScheduler(database, registry, settings)
        if kubernetes:
            from space.control.scheduler.kubernetes.scheduler import KubernetesScheduler

            scheduler = KubernetesScheduler(kubernetes, database, registry, settings, self.tasks)
        plane = self._start_controllers(registry, scheduler, membership)
        heartbeats = HeartbeatHandler(
            database, registry, membership, plane.gateways, self._notifications, settings
        )
        self._start(membership.run(), heartbeats.run(self._stack.enter_context(_listen(settings))))
        return plane

    async def data_plane(self) -> ControlPlane:
        settings = self._settings
        credentials = ClusterCredentials.read(settings.installation.keyring_file.with_name("invitation"))
        identity = ClusterIdentity(credentials)
        controllers = settings.controller or credentials.controllers
        with suppress(SpaceError):  # The invitation itself serves, so that streams need no controller.
            identity.update(await credentials.renewed(partial(controller.renew, identity, controllers)))
        registry = NodeRegistry(self._database, identity, self.tasks)
        await registry.refresh()
        self._start(Renewal(identity, controllers).run())
        gateways = Gateways(settings, self._database, registry, self.tasks)
        return self._build_plane(registry, RemoteDriver(self._database, self.tasks), gateways)

    def _start_controllers(
        self, fleet: Fleet, scheduler: Scheduler, membership: Membership | None
    ) -> ControlPlane:
        database, notifications, activity, tasks = (
            self._database,
            self._notifications,
            self._activity,
            self.tasks,
        )
        gateways, placer = (
            Gateways(self._settings, database, fleet, tasks),
            Placer(database, fleet, scheduler),
        )
        reconciler = Reconciler(database, fleet, placer, gateways, notifications, activity, tasks)
        self._start(
            reconciler.run(),
            scheduler.run(reconciler.drive),
            Observer(database, fleet, gateways, notifications, reconciler.drive, tasks).run(),
            IdleController(database, fleet, activity, reconciler.drive, tasks).run(),
            (collector := GarbageCollector(database, fleet, placer, notifications)).run(),
            Reencryption(database, placer).run(),
            VolumeBackupController(
                database, fleet, placer, tasks, self._settings.volume_save_interval_s
            ).run(),
            expiry.run(database, self._settings),
        )
        return self._build_plane(fleet, reconciler, gateways, membership, scheduler, collector)

    def _build_plane(
        self,
        fleet: Fleet,
        driver: Driver,
        gateways: Gateways,
        membership: Membership | None = None,
        scheduler: Scheduler | None = None,
        collector: GarbageCollector | None = None,
    ) -> ControlPlane:
        settings = self._settings
        self._start(fleet.run(), self._notifications.run(), self._activity.run(self._database))
        self._start((audit_log := AuditLog(self._database)).run())
        return ControlPlane(
            database=self._database,
            fleet=fleet,
            build_steps=BuildStepRouter(self._database, fleet),
            reconciler=driver,
            gateways=gateways,
            notifications=self._notifications,
            activity=self._activity,
            membership=membership,
            scheduler=scheduler,
            collector=collector,
            audit_log=audit_log,
            settings=settings,
            runtime_aliases=settings.runtime_alias,
            policy_limits=settings.egress_bounds,
            mirrors=settings.package_mirrors or Mirrors(),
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
