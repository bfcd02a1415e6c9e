"""Base snapshots: a spec that is used more than once is saved, and its machines are restored from that."""

import asyncio
import dataclasses
import logging
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from space.guest.protocol import under_bash
from space.linux import files
from space.model.digests import digest_of, hex_of
from space.model.errors import Conflict, GuestError, HostError, InvalidRequest
from space.rpc.agent.client import CommandSpec
from space.rpc.agent.files import FilesClient
from space.rpc.worker import calls
from space.rpc.worker.messages import MachineSpec, StartPath
from space.worker.machines import start_command
from space.worker.machines.machine import Machine
from space.worker.node.launcher import Launcher
from space.worker.storage import pins, snapshots
from space.worker.storage.template_files import TemplateFiles
from space.worker.storage.volume_images import VolumeImage

_FORMAT = 1
_MAX_USED_SPECS = 4096
_OUTDATED_RETENTION_S = 7 * 86_400
_WARM_UP_TIMEOUT_S = 120
# It needs nothing of the template: no shell, no user and no directory.
_DEFAULT_WARM_UP = CommandSpec(
    under_bash("echo"), {}, "/", "root", _WARM_UP_TIMEOUT_S, accepts_any_shell=True
)

logger = logging.getLogger(__name__)


class BaseSnapshots:
    def __init__(
        self,
        directory: Path,
        launcher: Launcher,
        templates: TemplateFiles,
        certificate: str,
    ) -> None:
        """`certificate` is the gateway's authority, which every guest trusts."""
        self._certificate = certificate
        self._directory = directory
        self._launcher = launcher
        self._templates = templates
        self._locks: WeakValueDictionary[MachineSpec, asyncio.Lock] = WeakValueDictionary()
        self._used: dict[MachineSpec, None] = {}

    async def expect_reuse(self, call: calls.ExpectReuse) -> None:
        self._mark_used(call.spec)

    async def start(
        self,
        spec: MachineSpec,
        hostname: str,
        volumes: Sequence[VolumeImage] = (),
        *,
        is_for_pool: bool = False,
    ) -> Machine:
        """Returns a running machine with its own entropy and the right time."""
        if spec.host_mounts:
            return await self._boot_directly(spec, hostname, volumes)
        pins.take(base := self._directory / name_of(spec, self._certificate))
        is_first = self._mark_used(spec) and not is_for_pool and not base.exists()
        if is_first and self._may_boot_directly(spec):
            return await self._boot_directly(spec, hostname, volumes)
        lock = self._locks.setdefault(spec, asyncio.Lock())
        if base.exists() and (machine := await self._restore_or_discard(spec, base, hostname, volumes)):
            return machine
        async with lock:
            if not base.exists():
                await self._build(spec, base)
        machine = await self._restore(spec, base, hostname, volumes)
        machine.record.start_path = StartPath.BOOT
        return machine

    async def warm_up(self, machine: Machine) -> None:
        manifest = self._templates.manifest(machine.record.spec.template)
        command = _DEFAULT_WARM_UP
        if manifest.warm_up:
            command = CommandSpec(
                manifest.warm_up,
                manifest.env,
                manifest.cwd,
                manifest.user,
                _WARM_UP_TIMEOUT_S,
                is_in_workdir=True,
            )
        try:
            async with (
                asyncio.timeout(2 * _WARM_UP_TIMEOUT_S),
                machine.agent.attach(f"warm-up-{secrets.token_hex(4)}", command) as attachment,
            ):
                await machine.unless_ended(attachment.wait_exit())
        except TimeoutError:
            raise GuestError("the template's warm-up command timed out") from None

    async def remove_for(self, template: str) -> None:
        for base in list(self._directory.glob("[!.]*")):
            with suppress(OSError, HostError):
                if snapshots.spec_of(base).template == template:
                    await _discard(base)

    def _mark_used(self, spec: MachineSpec) -> bool:
        """Returns whether this worker has not seen the spec before."""
        is_new = self._used.pop(spec, True)
        self._used[spec] = None
        if len(self._used) > _MAX_USED_SPECS:
            del self._used[next(iter(self._used))]
        return bool(is_new)

    def _may_boot_directly(self, spec: MachineSpec) -> bool:
        """A start or warm-up command is there to be run once and saved, and may take minutes."""
        manifest = self._templates.manifest(spec.template)
        return not manifest.start and not manifest.warm_up and self._launcher.serves_after_boot(spec)

    async def _boot_directly(
        self, spec: MachineSpec, hostname: str, volumes: Sequence[VolumeImage]
    ) -> Machine:
        try:
            machine = await self._launcher.boot(spec, hostname, self._set_up, volumes)
        except BaseException:
            self._used.pop(spec, None)  # A create that a full host refuses comes again.
            raise
        machine.record.start_path = StartPath.BOOT
        return machine

    async def _set_up(self, machine: Machine) -> None:
        await machine.agent.join(self._certificate)
        manifest = self._templates.manifest(machine.record.spec.template)
        if manifest.cwd:
            with suppress(InvalidRequest, Conflict):  # An image need not hold its own working directory.
                await FilesClient(machine.agent).make_directory(manifest.cwd)
        await start_command.run(machine, manifest)

    async def _restore_or_discard(
        self, spec: MachineSpec, base: Path, hostname: str, volumes: Sequence[VolumeImage]
    ) -> Machine | None:
        """Tries twice: one failure may be the host's fault, but two are blamed on the snapshot."""
        inode = base.stat().st_ino
        for _ in range(2):
            try:
                return await self._restore(spec, base, hostname, volumes)
            except (GuestError, HostError, OSError) as error:
                logger.warning("cannot restore from %s: %s", base, error)
        if base.exists() and base.stat().st_ino == inode:
            await _discard(base)
        return None

    async def _restore(
        self, spec: MachineSpec, base: Path, hostname: str, volumes: Sequence[VolumeImage]
    ) -> Machine:
        os.utime(base)
        return await self._launcher.restore(spec, base, hostname, is_base=True, volumes=volumes)

    async def _build(self, spec: MachineSpec, base: Path) -> None:
        async def prepare(machine: Machine) -> None:
            await self._set_up(machine)
            await self.warm_up(machine)

        await self._launcher.boot_and_save(spec, base, prepare=prepare)


def name_of(spec: MachineSpec, certificate: str) -> str:
    described = {name: value for name, value in dataclasses.asdict(spec).items() if value}
    return hex_of(digest_of([_FORMAT, described, certificate]))[:32]


def prune(directory: Path, current: set[str]) -> set[str]:
    """Removes unfinished bases, and those long unused since an upgrade. Returns the others' environments."""
    kept = set()
    for base in list(directory.iterdir()):
        environment = None
        with suppress(OSError, HostError):
            environment = None if base.name.startswith(".") else snapshots.spec_of(base).environment
        if environment and (
            environment in current or time.time() - base.stat().st_mtime < _OUTDATED_RETENTION_S
        ):
            kept.add(environment)
        else:
            files.remove(base)
    return kept


async def _discard(base: Path) -> None:
    """Removes a base. Machines that run from it keep the files that they have open."""
    await asyncio.to_thread(files.remove, base.rename(base.with_name(f".{secrets.token_hex(8)}")))
