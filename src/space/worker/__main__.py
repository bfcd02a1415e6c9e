"""Runs the worker. It can be ended at any moment: its sandboxes run on, and the next one adopts them."""

import asyncio
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from space import startup

with startup.importing():
    from space.images.catalog import Environments, read_catalog
    from space.images.templates import TemplateStore
    from space.linux import files, libc
    from space.model.errors import HostError
    from space.model.limits import MIB
    from space.service import as_service
    from space.settings import Settings
    from space.tasks import Tasks
    from space.telemetry import variables
    from space.worker.builds.blobs import Blobs
    from space.worker.builds.steps import BuildSteps
    from space.worker.node import reservations
    from space.worker.node.capacity import Capacity
    from space.worker.node.environments import Runtimes, remove_environments
    from space.worker.node.launcher import Launcher
    from space.worker.node.lease import ClusterNodeLease, NodeLease
    from space.worker.node.machine_manager import MachineManager
    from space.worker.pool import base_snapshots
    from space.worker.pool.base_caches import BaseCache, EnvironmentCache
    from space.worker.pool.base_snapshots import BaseSnapshots
    from space.worker.pool.warm_pools import WarmPools
    from space.worker.sandboxes.disk_boot import DiskBoot
    from space.worker.sandboxes.disk_guard import DiskGuard
    from space.worker.sandboxes.lifecycle import LifecycleSteps
    from space.worker.sandboxes.pressure_guard import PressureGuard
    from space.worker.sandboxes.registry import SandboxRegistry
    from space.worker.sandboxes.shared_volumes import SharedVolumes
    from space.worker.sandboxes.volume_backups import VolumeBackups
    from space.worker.sandboxes.volumes import VolumeManager
    from space.worker.server import WorkerServer
    from space.worker.status import NodeReporter
    from space.worker.storage.collector import Collector
    from space.worker.storage.disk_buffer import DiskBuffer
    from space.worker.storage.local_store import LocalStore
    from space.worker.storage.object_storage import ObjectStorage
    from space.worker.storage.prefetch import Prefetcher
    from space.worker.storage.snapshot_cache import SnapshotCache
    from space.worker.storage.template_caches import template_caches
    from space.worker.storage.template_files import TemplateFiles
    from space.worker.storage.volume_images import VolumeCache


async def serve(settings: Settings) -> None:
    libc.limit_arenas()
    # The threads wait on other processes, so the number of cores is no guide.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(64))
    installation = settings.installation
    is_in_pod = bool(settings.kubernetes_namespace)
    tasks = Tasks()

    # Local files: what set-up built, and the filesystem for disks and snapshots.
    catalog = read_catalog(installation)
    store = LocalStore(installation)
    store.open()
    for leftover in store.scratch_dir.iterdir():
        files.remove(leftover)
    templates = TemplateStore(installation.templates_dir)
    templates.remove_unfinished()
    template_files = TemplateFiles(templates, store)
    buffer = DiskBuffer(store, settings.disk_reserve_mib)

    # The node: its uids and cgroup, its lease in a cluster, and the machines that the last worker left.
    reservation = reservations.reserve(installation, is_in_pod=is_in_pod)
    if settings.controller and not reservation.cgroup.can_freeze:
        raise HostError("a cluster's node needs the cgroup freezer, which is not mounted")
    lease = (
        ClusterNodeLease(installation, reservation.watchdog_cgroup) if settings.controller else NodeLease()
    )
    capacity = Capacity(settings, reservation.cgroup, store)
    machines = MachineManager(store.machines_dir, reservation, capacity, lease, tasks)
    adopted = machines.adopt()

    # A runtime for each environment that the catalog, a machine or a base snapshot still needs.
    in_use = {machine.record.spec.environment for machine in adopted}
    in_use |= base_snapshots.prune(store.bases_dir, {*catalog.environments, *in_use})
    remove_environments(installation, set(Environments(installation.environments_dir).digests()) - in_use)
    runtimes = Runtimes(settings, catalog)

    # The object store, and this host's cache of its snapshots.
    storage = ObjectStorage(settings, store, templates, runtimes, set(catalog.tags.values()))
    cache = SnapshotCache(settings, store, storage)

    # The ways to get a machine: from a base snapshot, a warm pool or a disk.
    launcher = Launcher(machines, runtimes, template_files)
    bases = BaseSnapshots(store.bases_dir, launcher, template_files, installation.certificate())
    pools = WarmPools(bases, machines, runtimes, storage, tasks)
    disks = DiskBoot(machines, launcher, pools, storage, store, template_files)

    # Sandboxes and their volumes.
    sandboxes = SandboxRegistry(adopted, machines, runtimes, tasks, settings.guest_silence_s)
    shared_volumes = SharedVolumes(storage, buffer)
    lifecycle = LifecycleSteps(
        sandboxes, pools, launcher, cache, storage, disks, shared_volumes, installation
    )
    volumes = VolumeManager(sandboxes, machines, launcher, pools, disks, cache, storage, buffer)
    backups = VolumeBackups(sandboxes, disks, cache, storage, buffer)
    all_machines = reservation.cgroup.parent if is_in_pod else reservation.cgroup
    disk_guard = DiskGuard(store, all_machines, sandboxes, cache, settings.disk_reserve_mib, tasks)
    pressure = PressureGuard(capacity, reservation.cgroup, sandboxes, pools.empty, tasks)

    # Template builds.
    max_bytes = settings.max_template_mib * MIB
    blobs = Blobs(buffer, max_bytes)
    builds = BuildSteps(templates, template_files, bases, sandboxes, disks, storage, blobs, buffer, max_bytes)

    # The disk cache. A sandbox pins what its spec names, by a record that the next worker reads too.
    collector = Collector(
        store,
        [
            BaseCache(installation, store),
            EnvironmentCache(installation, store, runtimes),
            VolumeCache(store.volumes_dir),
            *template_caches(installation, store, templates, template_files, storage, catalog.tags.values()),
        ],
        lambda: (
            {each.record.spec for each in sandboxes} | {pool.spec for pool in pools.describe() if pool.size}
        ),
        budget_mib=settings.disk_cache_mib,
        reserve_mib=settings.disk_reserve_mib,
    )
    store.make_room = collector.make_room

    # The server of the control plane's calls, and the background loops.
    node = NodeReporter(
        catalog.tags, templates, runtimes, capacity, lease, sandboxes, pools, installation.is_stopping
    )
    prefetcher = Prefetcher(templates, template_files, storage, buffer)
    server = WorkerServer(
        node,
        pools,
        sandboxes,
        lifecycle,
        storage,
        volumes,
        shared_volumes,
        backups,
        blobs,
        builds,
        pressure,
        bases,
        prefetcher,
        collector,
    )
    with _listen(installation.worker_socket) as listener:
        loops = [
            tasks.start(pools.run(), "pools"),
            tasks.start(lease.run(), "lease"),
            tasks.start(disk_guard.run(), "disk guard"),
            tasks.start(pressure.run(), "pressure guard"),
            tasks.start(storage.run(), "garbage collector"),
            tasks.start(collector.run(), "disk cache"),
            tasks.start(blobs.run(), "uploads"),
            tasks.start(server.serve(listener, tasks), "server"),
        ]
        await asyncio.wait(loops, return_when=asyncio.FIRST_COMPLETED)
    # Only a bug ends a loop. Unwinding would tear down machines that the next worker can adopt.
    os._exit(1)


def _listen(path: Path) -> socket.socket:
    """Only root and the group that owns the socket's directory may connect."""
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    listener.bind(str(path))
    os.chown(path, 0, path.parent.stat().st_gid)
    path.chmod(0o660)
    listener.listen(4096)
    return listener


with as_service("worker") as configured:
    variables.unset_all()  # Some of the programs that it starts read what guests wrote.
    with files.locked(configured.installation.runtime_dir / "worker.lock"):
        asyncio.run(serve(configured))
