"""Runs the worker. It can be ended at any moment: its sandboxes run on, and the next one adopts them."""

import asyncio
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from space.images.catalog import read_catalog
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
from space.worker.machines.launcher import Launcher
from space.worker.machines.manager import MachineManager
from space.worker.node import reservations
from space.worker.node.capacity import Capacity
from space.worker.node.environments import Runtimes, collect
from space.worker.node.lease import ClusterNodeLease, NodeLease
from space.worker.node.status import NodeStatus
from space.worker.pool import base_snapshots
from space.worker.pool.base_snapshots import BaseSnapshots
from space.worker.pool.warm_pools import WarmPools
from space.worker.sandboxes.disk_boot import DiskBoot
from space.worker.sandboxes.lifecycle import LifecycleSteps
from space.worker.sandboxes.registry import SandboxRegistry
from space.worker.server import WorkerServer
from space.worker.storage.disk_guard import DiskGuard
from space.worker.storage.local_store import LocalStore
from space.worker.storage.object_storage import ObjectStorage
from space.worker.storage.snapshot_cache import SnapshotCache
from space.worker.storage.spool import DiskBuffer
from space.worker.storage.template_files import TemplateFiles
from space.worker.storage.volume_backups import VolumeBackups
from space.worker.storage.volumes import VolumeManager


async def serve(settings: Settings) -> None:
    libc.share_heaps()
    # The threads wait on other processes, so the number of cores is no guide.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(64))
    installation = settings.installation
    catalog = read_catalog(installation)
    store = LocalStore(installation)
    store.open()
    for left in store.scratch_dir.iterdir():
        files.remove(left)
    reservation = reservations.reserve(installation, is_in_pod=bool(settings.kubernetes_namespace))
    templates = TemplateStore(installation.templates_dir)

    tasks = Tasks()
    if settings.controller and not reservation.cgroup.can_freeze:
        raise HostError("a cluster's node needs the cgroup freezer, which is not mounted")
    fence = ClusterNodeLease(installation, reservation.warden_cgroup) if settings.controller else NodeLease()
    capacity = Capacity(settings, reservation.cgroup, store)
    machines = MachineManager(store.machines_dir, reservation, capacity, fence, tasks)
    adopted = machines.adopt()
    in_use = {machine.record.spec.environment for machine in adopted}
    collect(installation, in_use | base_snapshots.sweep(store.bases_dir, {*catalog.environments, *in_use}))
    runtimes = Runtimes(settings, catalog)
    template_files = TemplateFiles(templates, store)
    launcher = Launcher(machines, runtimes, template_files)
    bases = BaseSnapshots(store.bases_dir, launcher, template_files, installation.certificate())
    archive = ObjectStorage(settings, store, templates, runtimes, set(catalog.tags.values()))
    pools = WarmPools(bases, machines, runtimes, archive.fetch_template, tasks)
    cache = SnapshotCache(settings, store, archive)
    sandboxes = SandboxRegistry(adopted, machines, runtimes, tasks, settings.guest_silence_s)
    disks = DiskBoot(machines, launcher, pools, archive, store, template_files)
    moves = LifecycleSteps(sandboxes, pools, launcher, cache, archive, disks, installation)
    spool, max_bytes = DiskBuffer(store, settings.disk_reserve_mib), settings.max_template_mib * MIB
    volumes = VolumeManager(sandboxes, machines, launcher, pools, disks, cache, archive, spool)
    backups = VolumeBackups(sandboxes, disks, cache, archive, spool)
    blobs = Blobs(spool, max_bytes)
    bench = BuildSteps(templates, template_files, bases, sandboxes, disks, archive, blobs, spool, max_bytes)
    standing = NodeStatus(capacity, fence, sandboxes, pools, installation.is_stopping)
    service = WorkerServer(
        catalog,
        templates,
        runtimes,
        pools,
        sandboxes,
        moves,
        archive,
        volumes,
        backups,
        blobs,
        bench,
        standing,
    )
    writers = reservation.cgroup.parent if settings.kubernetes_namespace else reservation.cgroup
    guard = DiskGuard(store, writers, sandboxes, cache, settings.disk_reserve_mib, tasks)
    with _listen(installation.worker_socket) as listener:
        loops = [
            tasks.start(pools.run(), "pools"),
            tasks.start(fence.run(), "fence"),
            tasks.start(guard.run(), "disk guard"),
            tasks.start(archive.collect_garbage(), "garbage"),
            tasks.start(blobs.run(), "uploads"),
            tasks.start(service.serve(listener, tasks), "service"),
        ]
        await asyncio.wait(loops, return_when=asyncio.FIRST_COMPLETED)
    # Only a bug ends one. Unwinding would tear down machines that the next worker can adopt.
    os._exit(1)


def _listen(path: Path) -> socket.socket:
    """For root, and for the group that owns the socket's directory."""
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    listener.bind(str(path))
    os.chown(path, 0, path.parent.stat().st_gid)
    path.chmod(0o660)
    listener.listen(4096)
    return listener


with as_service("worker") as configured:
    variables.forget()  # Some of the programs that it starts read what guests wrote.
    with files.locked(configured.installation.runtime_dir / "worker.lock"):
        asyncio.run(serve(configured))
