"""The main measurements. Space and its baselines alternate, so that both meet the same conditions."""

import asyncio
import os
import shlex
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from space.bench import raw_tcp, usage
from space.bench.baselines import BareRuntime, Runc, run_in
from space.bench.report import SETTLE_S, Row, Series, timed
from space.client import Client, Sandbox
from space.installation import Installation
from space.model.errors import HostError
from space.model.limits import MIB
from space.rpc.worker.calls import Describe, SetPools
from space.rpc.worker.client import WorkerClient
from space.rpc.worker.messages import MachineSpec, PoolState
from space.settings import Settings
from space.worker.machines.machine import Machine

_OUTPUT_MIB = 64
_OUTPUT = ["dd", "if=/dev/zero", "bs=1M", f"count={_OUTPUT_MIB}", "status=none"]
_ECHO = ["echo", "x"]
_REMOTE_SERVER_VARIABLES = ("SPACE_API_URL", "SPACE_API_KEY", "SPACE_API_TOKEN", "SPACE_CONTEXT")


@dataclass
class Measurements:
    """The blocking SDK holds up the loop, which has nothing else to do meanwhile."""

    _client: Client
    _worker: WorkerClient
    _bare: BareRuntime
    _runc: Runc
    _spec: MachineSpec
    _installation: Installation

    def __post_init__(self) -> None:
        self.runc = Series("ms")
        self._bare_restore = Series("ms")

    async def cold_boot(self, samples: int) -> Row:
        """Space's side also warms the template up, saves the snapshot and restores it."""
        row = Row("cold_boot", Series("ms"), Series("ms"))
        await self.keep_pool(0)
        for number in range(1, samples + 1):
            with timed(row.space):
                sandbox = self._client.create(memory_mib=self._spec.shape.memory_mib + 2 * number)
            sandbox.delete()
            async with self._bare.prepared(boot=True) as (_, start):
                with timed(row.bare):
                    await start()
        return row

    async def create_by_restore(self, samples: int) -> Row:
        row = Row("create_by_restore", Series("ms"), self._bare_restore, most_of_bare=1.25)
        await self.keep_pool(0)
        for _ in range(samples):
            with timed(row.space):
                sandbox = self._client.create()
            sandbox.delete()
            async with self._bare.prepared() as (_, start):
                with timed(row.bare):
                    await start()
        return row

    async def create_from_pool(self, samples: int) -> list[Row]:
        """A runtime alone has no pool, so the baseline is a restore."""
        row = Row("create_from_pool", Series("ms"), self._bare_restore, most_of_runc=0.25)
        for _ in range(samples):
            await self.keep_pool(1)
            with timed(self.runc):
                self._runc.run()
            with timed(row.space):
                sandbox = self._client.create()
            sandbox.delete()
        return [row, replace(row, name="create_from_pool_p90", percent=90, most_of_runc=0.5)]

    async def create_to_first_output(self, samples: int) -> Row:
        row = Row("create_to_first_output", Series("ms"), Series("ms"), most_of_runc=1)
        for _ in range(samples):
            await self.keep_pool(1)
            async with self._bare.prepared() as (machine, start):
                with timed(row.bare):
                    await start()
                    await run_in(machine, _ECHO, until_output=True)
            with timed(self.runc):
                self._runc.run()
            with timed(row.space):
                sandbox = self._client.create()
                process = sandbox.stream(_ECHO)
                next(iter(process))
            process.wait()
            sandbox.delete()
        return row

    async def command_round_trip(self, samples: int) -> Row:
        row = Row("command_round_trip", Series("ms"), Series("ms"), most_of_bare=1.5)
        async with self._pair() as (sandbox, machine):
            for _ in range(samples):
                with timed(row.space):
                    _run(sandbox, ["true"])
                with timed(row.bare):
                    await run_in(machine, ["true"])
        return row

    async def output_throughput(self, samples: int) -> list[Row]:
        row = Row("output_over_sse", Series("ms"), Series("ms"), least_of_bare=0.5, baseline="raw TCP")
        direct = Row("output_to_the_agents", row.space, Series("ms"))
        async with self._pair() as (sandbox, machine):
            await raw_tcp.start_peer(machine)
            for _ in range(samples):
                with timed(row.space):
                    sizes = {_run(sandbox, _OUTPUT)}
                with timed(direct.bare):
                    sizes.add(await run_in(machine, _OUTPUT))
                with timed(row.bare):
                    sizes.add(raw_tcp.exchange(machine, 0, _OUTPUT_MIB))
                if sizes != {_OUTPUT_MIB * MIB}:
                    raise HostError(f"{sorted(sizes)} bytes came, not {_OUTPUT_MIB * MIB}")
        return [row.as_rate(_OUTPUT_MIB), direct.as_rate(_OUTPUT_MIB)]

    async def command_line(self, samples: int) -> Row:
        row = Row("space_run_true", Series("ms"), Series("ms"), most_of_bare=3, baseline="importing httpx")
        env = os.environ | {"SPACE_DATA_DIR": str(self._installation.data_dir)}
        env = {name: value for name, value in env.items() if name not in _REMOTE_SERVER_VARIABLES}
        programs = ((row.space, ["-m", "space", "run", "--", "true"]), (row.bare, ["-c", "import httpx"]))
        for _ in range(samples):
            await self.keep_pool(1)
            for series, arguments in reversed(programs):
                with timed(series):
                    _run_python(arguments, env)
        return row

    async def idle_load(self, seconds: int) -> Row:
        row = Row("idle_with_a_full_pool", Series("% core"), Series("% core"), under=1)
        await self.keep_pool(Settings.model_fields["pool_size"].default)
        pids = usage.pids_of(self._installation)
        before = usage.processor_ns(pids)
        await asyncio.sleep(seconds)
        used_ns = sum(now - before.get(thread, 0) for thread, now in usage.processor_ns(pids).items())
        row.space.samples.append(used_ns / 1e7 / seconds)
        return row

    @asynccontextmanager
    async def _pair(self) -> AsyncIterator[tuple[Sandbox, Machine]]:
        """Yields a sandbox and a bare machine, each of which has run its first command."""
        await self.keep_pool(0)
        with self._client.create() as sandbox:
            async with self._bare.prepared() as (machine, start):
                await start()
                _run(sandbox, ["true"])
                await run_in(machine, ["true"])
                yield sandbox, machine

    async def keep_pool(self, size: int) -> None:
        await self._worker.call(SetPools([PoolState(self._spec, size)]))
        while True:
            await asyncio.sleep(SETTLE_S)
            [pool] = (await self._worker.call(Describe())).pools
            if pool.problem:
                raise HostError(f"the pool cannot be filled: {pool.problem}")
            if pool.ready == size and not pool.is_filling:
                return


def _run(sandbox: Sandbox, argv: list[str]) -> int:
    return sum(len(output.data) for output in sandbox.stream(argv))


def _run_python(arguments: list[str], env: dict[str, str]) -> None:
    if code := subprocess.call([sys.executable, *arguments], env=env, stdin=subprocess.DEVNULL):
        raise HostError(f"python {shlex.join(arguments)} failed with exit code {code}")
