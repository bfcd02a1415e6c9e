"""The runtime and the guest agent, with no Space around them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from space.bench import unconfined
from space.images.catalog import read_catalog
from space.images.templates import TemplateStore
from space.model.errors import HostError
from space.model.ids import IdKind
from space.rpc.agent.client import AgentClient, CommandSpec
from space.rpc.agent.replies import OutputEvent, ProcessExit
from space.rpc.worker.messages import MachineSpec
from space.settings import Settings
from space.tasks import Tasks
from space.worker.machines.machine import Machine
from space.worker.node import reservations
from space.worker.node.capacity import Capacity
from space.worker.node.environments import Runtimes
from space.worker.node.lease import NodeLease
from space.worker.node.machine_manager import MachineManager
from space.worker.pool import base_snapshots
from space.worker.storage import snapshots
from space.worker.storage.local_store import LocalStore
from space.worker.storage.template_files import TemplateFiles


class BareRuntime:
    """The runtime, started and spoken to directly: no jail, worker, database or HTTP."""

    def __init__(self, settings: Settings, spec: MachineSpec, tasks: Tasks) -> None:
        installation = settings.installation
        store = LocalStore(installation)
        reservation = reservations.reserve(installation)
        reservation = replace(reservation, cgroup=reservation.cgroup.child("bare"))
        reservation.cgroup.create()
        directory = installation.store_dir / "bare"
        directory.mkdir()
        self.runtime = Runtimes(settings, read_catalog(installation)).get(spec.environment)
        self.templates = TemplateFiles(TemplateStore(installation.templates_dir), store)
        self._spec = spec
        self._snapshot = store.bases_dir / base_snapshots.name_of(spec, installation.certificate())
        self._machines = MachineManager(
            directory, reservation, Capacity(settings, reservation.cgroup, store), NodeLease(), tasks
        )

    @asynccontextmanager
    async def prepared(
        self, *, boot: bool = False, snapshot: Path | None = None
    ) -> AsyncIterator[tuple[Machine, Callable[[], Awaitable[None]]]]:
        """Yields a machine whose network and files are ready, and a function that starts it."""
        spec = snapshots.spec_of(snapshot) if snapshot else self._spec
        async with self._machines.starting(spec, self.runtime) as machine:
            launch = await unconfined.prepare(
                self.runtime, machine.slot, spec, self.templates, None if boot else snapshot or self._snapshot
            )

            async def start() -> None:
                await launch()
                await machine.agent.resume("bare")

            yield machine, start
        await self._machines.destroy(machine)


async def run_in(agent: AgentClient, argv: list[str]) -> int:
    """Runs a command in a bare machine, and returns how many bytes it wrote."""
    size = 0
    async with agent.attach(IdKind.SESSION.new(), CommandSpec(argv, {}, None, "root", None)) as attachment:
        while not isinstance(event := await attachment.next(), ProcessExit):
            if isinstance(event, OutputEvent):
                size += len(event.data)
    if event.exit_code:
        raise HostError(f"{argv[0]} failed in the bare machine with exit code {event.exit_code}")
    return size
