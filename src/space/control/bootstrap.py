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
from space.control.controllers.memory_pressure import MemoryPressureController
from space.control.controllers.observer import Observer
from space.control.controllers.reencryption import Reencryption
from space.control.controllers.volume_backups import VolumeBackupController
from space.control.db import api_keys, schema
from space.control.db.database import Database
from space.control.egress.gateways import Gateways
from space.control.fleet import Fleet, OneHost
from space.control.notifications import Notifications
from space.control.reconciler.executor import OperationExecutor
from space.control.reconciler.loop import Reconciler, RemoteDriver
from space.control.scheduler.direct import DirectScheduler
from space.control.scheduler.interface import Scheduler
from space.control.scheduler.placer import Placer
from space.control.scheduler.queue import Queue
from space.control.services.container import Services
from space.model.errors import HostError, SpaceError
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
            await database.run(api_keys.upsert, DEFAULT, DEFAULT, LOCAL_KEY, operator_key, is_operator=True)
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
        driver = RemoteDriver(self._database, self.tasks)
        services = Services(
            self._database, settings, self._notifications, self._activity, registry, driver, gateways
        )
        return self._serving(services, registry)

    def _start_controllers(
        self, fleet: Fleet, gateways: Gateways, scheduler: Scheduler, membership: Membership | None
    ) -> Services:
        database, notifications, activity = self._database, self._notifications, self._activity
        settings, tasks = self._settings, self.tasks
        queue = Queue(database, fleet, notifications, settings.queue_timeout_s)
        placer = Placer(database, fleet, scheduler, queue)
        executor = OperationExecutor(database, fleet, placer, gateways, notifications, activity, tasks)
        reconciler = Reconciler(database, fleet, executor, notifications, tasks)
        collector = GarbageCollector(database, fleet, placer, notifications, settings)
        self._start(
            queue.run(),
            reconciler.run(),
            scheduler.run(reconciler.drive),
            Observer(database, fleet, gateways, notifications, reconciler.drive, tasks).run(),
            IdleController(database, fleet, activity, reconciler.drive, tasks).run(),
            MemoryPressureController(database, fleet, activity, notifications, reconciler.drive, tasks).run(),
            collector.run(),
            Reencryption(database, placer).run(),
            VolumeBackupController(database, fleet, placer, tasks, settings.volume_save_interval_s).run(),
            expiry.run(database, settings),
        )
        services = Services(
            database,
            settings,
            notifications,
            activity,
            fleet,
            reconciler,
            gateways,
            membership,
            scheduler,
            collector,
        )
        return self._serving(services, fleet)

    def _serving(self, services: Services, fleet: Fleet) -> Services:
        """Starts the loops that every form of the control plane needs."""
        activity = self._activity.run(self._database)
        self._start(fleet.run(), self._notifications.run(), activity)
        self._start(services.audit_log.run(), services.session_backlog.run(), services.request_rates.run())
        return services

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
