"""Runs the benchmark on a scratch installation, so that it neither disturbs nor is helped by a real one."""

import asyncio
import platform
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from space.bench.baselines import BareRuntime, Runc
from space.bench.concurrency import Concurrency
from space.bench.lifecycle import Lifecycle
from space.bench.measurements import Measurements
from space.bench.report import Report, Row
from space.bench.transfers import Transfers
from space.client import Client
from space.client.address import local_address
from space.host import packages, server, services
from space.host.accounts import require_root
from space.host.terminal import Terminal
from space.linux import commands, files, hardware
from space.model.errors import HostError
from space.rpc.worker.calls import Describe
from space.rpc.worker.client import WorkerClient
from space.settings import Settings
from space.tasks import Tasks


def benchmark(
    configured: Settings,
    terminal: Terminal,
    samples: int,
    sizes_mib: Sequence[int] = (),
    transfers_mib: Sequence[int] = (),
    crowd: int = 0,
) -> Report:
    """The lifecycle is measured at each of `sizes_mib`, and files of each of `transfers_mib` are moved."""
    require_root("the benchmark")
    packages.install([] if commands.find("runc") else ["runc"], terminal)
    # Inside the data directory, so that it is on the same disk.
    configured.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix="bench-", dir=configured.data_dir))
    private = {
        "data_dir": scratch,
        "listen": "127.0.0.1",
        "port": 0,
        "database_url": None,
        "object_store": None,
        # Eleven large sandboxes are promised more than many hosts have. They touch a quarter of it.
        "memory_capacity_mib": 1024 * 1024,
        "pool_size": 1,
        "pools": [],
    }
    settings = Settings.model_validate(dict(configured) | private)
    try:
        server.up(settings, terminal)
        return asyncio.run(_measure(settings, terminal, samples, sizes_mib, transfers_mib, crowd))
    finally:
        server.down(settings.installation, terminal, suspend=False)
        files.remove(scratch)


async def _measure(
    settings: Settings,
    terminal: Terminal,
    samples: int,
    sizes_mib: Sequence[int],
    transfers_mib: Sequence[int],
    crowd: int,
) -> Report:
    installation = settings.installation
    worker = WorkerClient(installation.worker_socket)
    [pool] = (await worker.call(Describe())).pools
    if pool.problem:
        raise HostError(f"cannot start a sandbox: {pool.problem}")
    tasks = Tasks()
    bare = BareRuntime(settings, pool.spec, tasks)
    # runc makes its mount points in the root, so it gets a copy.
    root = await bare.templates.root(pool.spec.template)
    commands.run(["cp", "-a", "--reflink", root, installation.store_dir / "runc"])
    runc = Runc(installation.data_dir / "runc", installation.store_dir / "runc")
    runc.run()
    address = local_address(installation)
    with Client(address.url, address.api_key) as client:
        measures = Measurements(client, worker, bare, runc, pool.spec, installation)
        few = max(samples // 6, 1)
        rows: list[Row] = []
        steps: dict[str, Callable[[], Awaitable[Row | list[Row]]]] = {
            "cold boot": lambda: measures.cold_boot(few),
            "create by restore": lambda: measures.create_by_restore(samples),
            "create from the pool": lambda: measures.create_from_pool(samples),
            "create to first output": lambda: measures.create_to_first_output(samples),
            "a command's round trip": lambda: measures.command_round_trip(5 * samples),
            "output throughput": lambda: measures.output_throughput(2 * few),
            "the command line": lambda: measures.command_line(2 * few),
            "the idle server": lambda: measures.idle_load(samples),
        }
        for name, measure in steps.items():
            with terminal.step(f"Measuring {name}"):
                found = await measure()
                rows += found if isinstance(found, list) else [found]
        await measures.keep_pool(0)
        if crowd:
            with terminal.step(f"Measuring a crowd of {crowd}"):
                crowds = Concurrency(client, bare, installation)
                rows += [await crowds.churn(samples), *await crowds.measure_burst(crowd)]
        api = services.running(installation, "api")
        assert api
        for size_mib in transfers_mib:
            with terminal.step(f"Measuring transfers of {size_mib} MiB"):
                rows += await Transfers(client, bare, api.pid).measure(size_mib, max(samples // 4, 1))
        for size_mib in sizes_mib:
            with terminal.step(f"Measuring the lifecycle at {size_mib} MiB"):
                rows += await Lifecycle(client, bare, installation, size_mib).measure(max(samples // 4, 1))
    await tasks.aclose()
    environment = bare.runtime.environment
    conditions = {
        "runtime": environment.runtime.name,
        "version": environment.runtime.version,
        "accelerator": bare.runtime.accelerator,
        "isolation": environment.isolation,
        "shape": f"{pool.spec.shape.vcpu} vCPU, {pool.spec.shape.memory_mib} MiB",
        "host": f"{hardware.cores()} cores of {hardware.cpu_model()}, Linux {platform.release()}",
    }
    return Report(conditions, measures.runc, rows)
