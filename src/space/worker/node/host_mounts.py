"""Checks a machine's host directories before it starts, and puts them in place once it has booted."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from space.model.errors import FailedPrecondition, Forbidden, GuestError, SpaceError
from space.model.host_mounts import NOT_LIVE, HostMountRequest
from space.rpc.agent.sharing import SharingClient
from space.rpc.worker.messages import MachineSpec
from space.worker.machines.machine import Machine
from space.worker.runtimes.interface import Runtime
from space.worker.shares import directories

logger = logging.getLogger(__name__)


async def check(runtime: Runtime, requests: Iterable[HostMountRequest]) -> None:
    for request in requests:
        if not runtime.shares_directories:
            raise request.mount.refusal(f"runtime {runtime.name} has no shared filesystem")
        await asyncio.to_thread(directories.check, runtime.settings, request.mount, request.directory_id)


async def attach(machine: Machine, *, is_required: bool) -> None:
    """For a sandbox's own disk it is not required: the guest may have put a file at the mount point."""
    for index, mount in enumerate(machine.record.spec.host_mounts):
        try:
            await machine.unless_ended(SharingClient(machine.agent).mount_host_directory(index, mount.path))
        except SpaceError as error:
            if is_required:
                raise
            logger.warning("a host directory is not mounted: %s", error.message)


@contextmanager
def explaining_restore(spec: MachineSpec) -> Iterator[None]:
    """A snapshot has none of a host directory, so its processes need that to have what they had open."""
    cure = "`space start` boots the sandbox's own files without its processes"
    try:
        yield
    except (FailedPrecondition, Forbidden) as error:
        if error.details.get("reason") != NOT_LIVE:
            raise
        raise FailedPrecondition(f"{error.message}. Or else {cure}", field="host_mounts") from None
    except GuestError as error:
        if not spec.host_mounts:
            raise
        raise FailedPrecondition(
            f"the restore failed ({error.message}), perhaps because a host directory has lost a file or a "
            f"directory that a process had open. Put that back, or else {cure}",
            field="host_mounts",
        ) from None
