"""The scratch server and the baselines that every section uses."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from space.bench.baselines import BareRuntime, run_in
from space.bench.containers import Podman, Runc
from space.bench.registry import LoopbackRegistry
from space.bench.timing import SETTLE_S
from space.client import Client, Sandbox
from space.installation import Installation
from space.model.errors import HostError
from space.rpc.agent.client import AgentClient
from space.rpc.agent.pool import ConnectionPool
from space.rpc.worker.calls import Describe, SetPools
from space.rpc.worker.client import WorkerClient
from space.rpc.worker.messages import MachineSpec, PoolState


@dataclass(frozen=True)
class Testbed:
    """The blocking SDK holds up the loop, which has nothing else to do meanwhile."""

    installation: Installation
    client: Client
    worker: WorkerClient
    spec: MachineSpec
    bare: BareRuntime
    root: Path
    """A copy of the template's root filesystem, for containers."""
    runc: Runc
    registry: LoopbackRegistry

    async def keep_pool(self, size: int) -> None:
        """Returns once the pool has this size and the worker is at rest."""
        await self.worker.call(SetPools([PoolState(self.spec, size)]))
        while True:
            await asyncio.sleep(SETTLE_S)
            [pool] = (await self.worker.call(Describe())).pools
            if pool.problem:
                raise HostError(f"the pool cannot be filled: {pool.problem}")
            if pool.ready == size and not pool.is_filling:
                return

    @asynccontextmanager
    async def sandbox_and_bare_agent(self) -> AsyncIterator[tuple[Sandbox, AgentClient]]:
        """Each has run its first command, so both have their connection to the agent."""
        with self.client.create() as sandbox:
            async with self.bare.prepared() as (machine, start):
                await start()
                # It keeps its connection, as the API server's client does and the machine's own does not.
                agent = AgentClient(machine.connect, pool=(pool := ConnectionPool()))
                sandbox.run(["true"]).check()
                await run_in(agent, ["true"])
                yield sandbox, agent
                pool.close(agent)

    @contextmanager
    def podman(self) -> Iterator[Podman]:
        places = self.installation
        with closing(Podman(places.data_dir / "podman", places.runtime_dir / "podman", self.root)) as podman:
            yield podman
