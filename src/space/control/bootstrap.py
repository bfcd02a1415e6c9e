"""Starts the control plane in one of its forms: for one host, for a cluster, or as a data plane alone."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from space.control.activity import ActivityTracker
from space.control.cluster.heartbeats import HeartbeatHandler
from space.control.cluster.membership import Membership
from space.control.cluster.node_registry import NodeRegistry
from space.control.controllers import expiry
from space.control.controllers.build_recovery import BuildRecovery
from space.control.controllers.garbage import GarbageCollector
from space.control.controllers.idle import IdleController
from space.control.controllers.observer import Observer
from space.control.controllers.reencryption import Reencryption
from space.control.controllers.volume_backups import VolumeBackupController
from space.control.db import api_keys, schema
from space.control.db.database import Database
from space.control.egress.gateways import Gateways
from space.control.fleet import Fleet, OneHost
from space.control.gauges import Gauges
from space.control.notifications import Notifications
from space.control.reconciler.loop import Reconciler, RemoteDriver
from space.control.scheduler.direct import DirectScheduler
from space.control.scheduler.interface import Scheduler
from space.control.scheduler.placer import Placer
from space.control.services.api_keys import ApiKeyService
from space.control.services.base import Driver
from space.control.services.build_steps import BuildStepRouter
from space.control.services.builds import BuildService
from space.control.services.container import Services
from space.control.services.egress import EgressService
from space.control.services.events import EventService
from space.control.services.garbage import GarbageService
from space.control.services.guests import GuestService
from space.control.services.lifecycle import LifecycleService
from space.control.services.nodes import NodeService
from space.control.services.operations import OperationService
from space.control.services.pools import PoolService
from space.control.services.ports import PortService
from space.control.services.sandboxes import SandboxService
from space.control.services.secrets import SecretService
from space.control.services.sessions import SessionService
from space.control.services.snapshots import SnapshotService
from space.control.services.templates import TemplateService
from space.control.services.tenancy import TenancyService
from space.control.services.tokens import TokenService
from space.control.services.volume_files import VolumeFileService
from space.control.services.volumes import VolumeService
from space.control.tenancy.audit_log import AuditLog
from space.model.errors import HostError, SpaceError
from space.model.mirrors import Mirrors
from space.model.nodes import HostPort
from space.model.tenancy import DEFAULT, LOCAL_KEY
from space.rpc.cluster import controller
from space.rpc.cluster.identity import ClusterCredentials, ClusterIdentity
from space.rpc.cluster.renewal import Renewal
from space.settings import Settings
from space.tasks import Tasks


@asynccontextmanager
async def running(settings: Settings, operator_key: bytes | None) -> AsyncIterator[Services]:
    """Opens and migrates the database, and runs the control plane. `operator_key` is a fingerprint."""
    if not settings.database_url:
        raise HostError("setting database_url: an api needs one")
    async with AsyncExitStack() as stack:
        url = settings.database_url.get_secret_value()
        database = await stack.enter_async_context(Database.open(url, settings.installation.keyring_file))
        await schema.migrate(database)
        if operator_key:
            async with database.connection() as connection:
                await api_keys.upsert(connection, DEFAULT, DEFAULT, LOCAL_KEY, operator_key, is_operator=True)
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

    async def one_host(self) -> Services:
        fleet = OneHost(self._database, self._settings)
        await fleet.wait_worker()
        scheduler = DirectScheduler(self._database, fleet, self._settings)
        await scheduler.start()
        gateways = Gateways(self._settings, self._database, fleet, self.tasks)
        services = self._start_controllers(fleet, gateways, scheduler, None)
        self._start(gateways.of(await fleet.get(None)).run())
        await services.build_recovery.fail_predecessors()
        return services

    async def cluster(self) -> Services:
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
        gateways = Gateways(settings, database, registry, self.tasks)
        services = self._start_controllers(registry, gateways, scheduler, membership)
        heartbeats = HeartbeatHandler(database, registry, membership, gateways, self._notifications, settings)
        self._start(membership.run(), heartbeats.run(self._stack.enter_context(_listen(settings))))
        return services

    async def data_plane(self) -> Services:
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
        return self._build_services(registry, RemoteDriver(self._database, self.tasks), gateways)

    def _start_controllers(
        self, fleet: Fleet, gateways: Gateways, scheduler: Scheduler, membership: Membership | None
    ) -> Services:
        database, notifications, activity = self._database, self._notifications, self._activity
        tasks, placer = self.tasks, Placer(database, fleet, scheduler)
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
        return self._build_services(fleet, reconciler, gateways, membership, scheduler, collector)

    def _build_services(
        self,
        fleet: Fleet,
        driver: Driver,
        gateways: Gateways,
        membership: Membership | None = None,
        scheduler: Scheduler | None = None,
        collector: GarbageCollector | None = None,
    ) -> Services:
        """A data plane has none of the last three, and a single host no membership."""
        database, settings, notifications = self._database, self._settings, self._notifications
        audit_log, build_steps = AuditLog(database), BuildStepRouter(database, fleet)
        self._start(fleet.run(), notifications.run(), self._activity.run(database), audit_log.run())
        egress = EgressService(
            database, gateways, settings.egress_limits, settings.package_mirrors or Mirrors()
        )
        sandboxes = SandboxService(database, fleet, driver, egress, settings.runtime_alias)
        lifecycle = LifecycleService(database, fleet, driver, egress, settings.runtime_alias)
        operations = OperationService(database, notifications)
        guests = GuestService(database, fleet, driver, notifications, self._activity)
        tenancy = TenancyService(database, audit_log)
        checks: dict[str, Callable[[], Awaitable[object]]] = {"database": database.now}
        # A cluster's nodes do not count: they could not join through an api that waited for them.
        if fleet.single_node:
            checks["worker"] = fleet.records
        return Services(
            sandboxes=sandboxes,
            lifecycle=lifecycle,
            operations=operations,
            events=EventService(database, notifications),
            guests=guests,
            sessions=SessionService(database, notifications, sandboxes, guests),
            ports=PortService(database, notifications, sandboxes),
            snapshots=SnapshotService(database, notifications),
            volumes=VolumeService(database, notifications),
            volume_files=VolumeFileService(database, sandboxes, lifecycle, operations, guests),
            templates=TemplateService(database, notifications, build_steps, settings.default_registry),
            builds=BuildService(database, notifications, build_steps),
            build_steps=build_steps,
            build_recovery=BuildRecovery(database, lifecycle, driver.drive),
            secrets=SecretService(database, gateways, sandboxes),
            egress=egress,
            tenancy=tenancy,
            api_keys=ApiKeyService(database, notifications, tenancy),
            tokens=TokenService(database),
            audit_log=audit_log,
            nodes=NodeService(database, fleet, membership),
            pools=PoolService(database, fleet, scheduler, settings),
            garbage=GarbageService(database, collector, settings),
            gauges=Gauges(database, fleet, scheduler, settings),
            readiness_checks=checks,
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
