"""What is measured. Space and its floors take turns, so that both meet the same conditions."""

import asyncio
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from space.bench.floors import Bare, Runc, run_in
from space.bench.report import SETTLE_S, Row, Series, timed
from space.client import Client, Sandbox
from space.linux.cgroups import Cgroup
from space.model.errors import HostError
from space.model.limits import MIB
from space.rpc.messages import MachineSpec, Pool
from space.rpc.worker import WorkerClient

_OUTPUT_BYTES = 16 * MIB
_OUTPUT = ["head", "-c", str(_OUTPUT_BYTES), "/dev/zero"]
_ECHO = ["echo", "x"]
_IDLE_SANDBOXES = 5


class Measures:
    """The blocking SDK holds up the loop, which has nothing else to do meanwhile."""

    def __init__(
        self,
        client: Client,
        worker: WorkerClient,
        bare: Bare,
        runc: Runc,
        spec: MachineSpec,
        machines: Cgroup,
    ) -> None:
        self.runc = Series("ms")
        self._client = client
        self._worker = worker
        self._bare = bare
        self._runc = runc
        self._spec = spec
        self._machines = machines
        self._bare_restore = Series("ms")

    async def cold_boot(self, samples: int) -> Row:
        """Ours also warms the template up, saves the snapshot and restores it."""
        row = Row("cold_boot", Series("ms"), Series("ms"))
        await self._keep_pool(0)
        for number in range(1, samples + 1):
            with timed(row.space):
                sandbox = self._client.create(memory_mib=self._spec.shape.memory_mib + 2 * number)
            sandbox.delete()
            async with self._bare.prepared(boot=True) as (_, start):
                with timed(row.bare):
                    await start()
        return row

    async def create_by_restore(self, samples: int) -> Row:
        row = Row("create_by_restore", Series("ms"), self._bare_restore, most_of_bare=1.5)
        await self._keep_pool(0)
        for _ in range(samples):
            with timed(row.space):
                sandbox = self._client.create()
            sandbox.delete()
            async with self._bare.prepared() as (_, start):
                with timed(row.bare):
                    await start()
        return row

    async def create_from_pool(self, samples: int) -> Row:
        """A runtime alone has no pool, so its floor is a restore."""
        row = Row("create_from_pool", Series("ms"), self._bare_restore, most_of_runc=0.5)
        for _ in range(samples):
            await self._keep_pool(1)
            with timed(self.runc):
                self._runc.run()
            with timed(row.space):
                sandbox = self._client.create()
            sandbox.delete()
        return row

    async def create_to_first_output(self, samples: int) -> Row:
        row = Row("create_to_first_output", Series("ms"), Series("ms"))
        for _ in range(samples):
            await self._keep_pool(1)
            async with self._bare.prepared() as (machine, start):
                with timed(row.bare):
                    await start()
                    await run_in(machine, _ECHO, until_output=True)
            with timed(row.space):
                sandbox = self._client.create()
                process = sandbox.stream(_ECHO)
                next(iter(process))
            process.wait()
            sandbox.delete()
        return row

    async def command_round_trip(self, samples: int) -> Row:
        return await self._commands("command_round_trip", ["true"], 0, samples)

    async def output_throughput(self, samples: int) -> Row:
        times = await self._commands("output_throughput", _OUTPUT, _OUTPUT_BYTES, samples)
        space, bare = (
            [_OUTPUT_BYTES / MIB / ms * 1000 for ms in side.samples] for side in (times.space, times.bare)
        )
        return Row(times.name, Series("MiB/s", space), Series("MiB/s", bare))

    async def idle_memory(self) -> Row:
        """Proportional set size, so pages that the sandboxes share count once among them."""
        row = Row("idle_memory", Series("MiB"), Series("MiB"))
        await self._keep_pool(0)
        sandboxes = [self._client.create() for _ in range(_IDLE_SANDBOXES)]
        await asyncio.sleep(1)
        row.space.samples += [_pss_mib(group) for group in self._machines.children() if group.pids()]
        for sandbox in sandboxes:
            sandbox.delete()
        async with AsyncExitStack() as stack:
            started = []
            for _ in range(_IDLE_SANDBOXES):
                machine, start = await stack.enter_async_context(self._bare.prepared())
                await start()
                started.append(machine)
            await asyncio.sleep(1)
            row.bare.samples += [_pss_mib(machine.slot.cgroup) for machine in started]
        return row

    async def _commands(self, name: str, argv: list[str], expected_bytes: int, samples: int) -> Row:
        row = Row(name, Series("ms"), Series("ms"))
        await self._keep_pool(0)
        with self._client.create() as sandbox:
            async with self._bare.prepared() as (machine, start):
                await start()
                _run(sandbox, argv)
                await run_in(machine, argv)
                for _ in range(samples):
                    with timed(row.space):
                        ours = _run(sandbox, argv)
                    with timed(row.bare):
                        theirs = await run_in(machine, argv)
                    if not ours == theirs == expected_bytes:
                        raise HostError(f"{argv[0]} wrote {ours} and {theirs} bytes, not {expected_bytes}")
        return row

    async def _keep_pool(self, size: int) -> None:
        await self._worker.set_pools([Pool(self._spec, size)])
        while True:
            await asyncio.sleep(SETTLE_S)
            [pool] = (await self._worker.describe()).pools
            if pool.problem:
                raise HostError(f"the pool cannot be filled: {pool.problem}")
            if pool.ready == size and not pool.is_filling:
                return


def _run(sandbox: Sandbox, argv: list[str]) -> int:
    return sum(len(output.data) for output in sandbox.stream(argv))


def _pss_mib(group: Cgroup) -> float:
    total_kib = 0
    for pid in group.pids():
        with suppress(FileNotFoundError, ProcessLookupError):
            lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
            total_kib += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return total_kib / 1024
