"""Runs the benchmark on a scratch installation, so that it neither disturbs nor is helped by a real one."""

import platform
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvloop

from space.bench import (
    calls,
    command_line,
    creates,
    crowd,
    density,
    forks,
    idle,
    images,
    lifecycle,
    scale,
    transfers,
    volumes,
    work,
)
from space.bench.baselines import BareRuntime
from space.bench.containers import Podman, Runc
from space.bench.plan import Plan, Section
from space.bench.registry import LoopbackRegistry
from space.bench.report import Conditions, Report, Row, Series
from space.bench.testbed import Testbed
from space.bench.timing import SHORT_SETTLE_S, timed
from space.client import Client
from space.client.address import local_address
from space.host import packages, server
from space.host.accounts import require_root
from space.host.terminal import Terminal
from space.linux import commands, files, hardware
from space.model.errors import HostError
from space.rpc.worker.calls import Describe
from space.rpc.worker.client import WorkerClient
from space.settings import Settings
from space.tasks import Tasks

_CALLS, _STARTS = "Calls", "Starts and density"
# The heading of each section's table, and what measures it. Each begins with an empty pool.
_SECTIONS: dict[Section, tuple[str, Callable[[Testbed, Plan], Awaitable[list[Row]]]]] = {
    Section.CREATE: (_CALLS, creates.from_pool),
    Section.CALLS: (_CALLS, calls.measure),
    Section.CLI: (_CALLS, command_line.measure),
    Section.OUTPUT: (_CALLS, calls.measure_output),
    Section.TRANSFERS: (_CALLS, transfers.measure),
    Section.FORK: (_CALLS, forks.measure),
    Section.WORK: ("Work inside", work.measure),
    Section.CROWD: ("Calls in {crowd} sandboxes at once", crowd.measure),
    Section.START: (_STARTS, creates.without_pool),
    Section.IDLE: (_STARTS, idle.measure),
    Section.DENSITY: (_STARTS, density.measure),
    Section.SCALE: ("Idle sandboxes", scale.measure),
    Section.LIFECYCLE: ("Lifecycle", lifecycle.measure),
    Section.IMAGES: ("Images", images.measure),
    Section.VOLUMES: ("Readers of a volume", volumes.measure),
}


def benchmark(configured: Settings, terminal: Terminal, plan: Plan) -> Report:
    require_root("the benchmark")
    packages.install([] if commands.find("runc") else ["runc"], terminal)
    # Inside the data directory, so that it is on the same disk.
    configured.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix="bench-", dir=configured.data_dir))
    registry = LoopbackRegistry(scratch / "registry")
    private = {
        "data_dir": scratch,
        "listen": "127.0.0.1",
        "port": 0,
        "database_url": None,
        "object_store": None,
        "memory_capacity_mib": None,
        "memory_overcommit": Settings.model_fields["memory_overcommit"].default,
        "pool_size": 1,
        "pools": [],
        "trusted_registries": [registry.host],
    }
    settings = Settings.model_validate(dict(configured) | private)
    try:
        server.up(settings, terminal)
        # The API server's loop. On a slower one, the calls straight to the agent would flatter Space.
        with registry.serving():
            return uvloop.run(_measure(settings, terminal, plan, registry))
    finally:
        registry.server_close()
        server.down(settings.installation, terminal, suspend=False)
        files.remove(scratch)


async def _measure(settings: Settings, terminal: Terminal, plan: Plan, registry: LoopbackRegistry) -> Report:
    installation = settings.installation
    worker = WorkerClient(installation.worker_socket)
    [pool] = (await worker.call(Describe())).pools
    if pool.problem:
        raise HostError(f"cannot start a sandbox: {pool.problem}")
    tasks = Tasks()
    bare = BareRuntime(settings, pool.spec, tasks)
    # Containers write to their root, so they get a copy. It is outside the store, which may be a loop device.
    [template], root = await bare.templates.unpack(pool.spec.template), installation.data_dir / "root"
    commands.run(["cp", "--archive", "--reflink=auto", template, root], timeout_s=600)
    files.sync_tree(root)
    address = local_address(installation)
    tables: dict[str, list[Row]] = {}
    with Client(address.url, address.api_key) as client:
        runc = Runc(installation.runtime_dir / "runc", root)
        testbed = Testbed(installation, client, worker, pool.spec, bare, root, runc, registry)
        runc_times = _time_runc(runc, plan.samples)
        for section in plan.sections:
            heading, measure = _SECTIONS[section]
            with terminal.step(f"Measuring {section}"):
                await testbed.keep_pool(0)
                tables.setdefault(heading.format(crowd=plan.crowd), []).extend(await measure(testbed, plan))
    await tasks.aclose()
    return Report(_conditions(testbed), runc_times, tables)


def _time_runc(runc: Runc, samples: int) -> Series:
    runc.run()  # The first makes its mount points.
    series = Series()
    for _ in range(samples):
        with timed(series, SHORT_SETTLE_S):
            runc.run()
    return series


def _conditions(testbed: Testbed) -> Conditions:
    runtime, shape = testbed.bare.runtime, testbed.spec.shape
    return Conditions(
        runtime=runtime.environment.runtime.name,
        version=runtime.environment.runtime.version,
        accelerator=runtime.accelerator,
        isolation=runtime.environment.isolation,
        shape=f"{shape.vcpu} vCPU, {shape.memory_mib} MiB",
        host=f"{hardware.cores()} cores of {hardware.cpu_model()}, Linux {platform.release()}",
        podman=Podman.version(),
    )
