"""Suspends every sandbox of this installation, before its server stops."""

import asyncio
import time
from contextlib import suppress

from space.control.db import builds, operations, sandboxes
from space.control.db.database import Connection, Database
from space.control.records.operations import NewOperation, OperationArguments, OperationCause, OperationRecord
from space.host import services
from space.host.terminal import Terminal
from space.installation import Installation
from space.model.errors import Conflict, HostError, SpaceError
from space.model.lifecycle import OperationKind, files_only_warning
from space.model.text import printable
from space.rpc.worker import calls
from space.rpc.worker.client import WorkerClient
from space.worker.machines.machine import RECORD_NAME
from space.worker.node import reservations
from space.worker.storage.local_store import LocalStore

_NO_SUSPEND_HINT = "`space down --no-suspend` stops anyway, and they lose their memory."
_HINT = f"Fix that and try again; {_NO_SUSPEND_HINT}"
_RESTART_TIMEOUT_S = 20
_PROGRESS_TIMEOUT_S = 600
# The second is for a queued create that was just getting its room.
_ROUNDS = 2


def suspend_all(installation: Installation, terminal: Terminal) -> None:
    """The caller holds the stopping lock, so that no sandbox is woken again."""
    if installation.is_joined:
        try:
            _wait_drained(installation, terminal)
        finally:
            for note in sorted(installation.files_only_dir.glob("sbx_*")):
                terminal.say(f"{note.name}: {files_only_warning(printable(note.read_text(), 2000))}")
                note.unlink()
        return
    reservation = reservations.reserved(installation)
    machines = (
        {group.name for group in reservation.cgroup.children() if group.pids()} if reservation else set()
    )
    # A pool's machines have no record.
    has_sandboxes = any(
        (LocalStore(installation).machines_dir / name / RECORD_NAME).exists() for name in machines
    )
    # Without this api, those of a cluster's other nodes would be frozen.
    if has_sandboxes or services.running(installation, "relay"):
        with terminal.step("Suspending the sandboxes"):
            asyncio.run(_suspend_all(installation, terminal))


def _wait_drained(installation: Installation, terminal: Terminal) -> None:
    """The heartbeat tells the controller of the stopping lock, and the controller does the rest."""
    if not installation.is_up():
        return
    worker, left, deadline = WorkerClient(installation.worker_socket), None, 0.0
    with terminal.step("Suspending the sandboxes"):
        while alive := sum(not status.ended for status in asyncio.run(worker.call(calls.ListMachines()))):
            if asyncio.run(worker.call(calls.GetHeartbeat())).is_fenced:
                raise HostError("the controller is out of reach, so no sandbox can be suspended", hint=_HINT)
            if left != (left := alive):
                deadline = time.monotonic() + _PROGRESS_TIMEOUT_S
            if time.monotonic() > deadline:
                raise HostError(f"{alive} sandboxes could not be suspended", hint=_HINT)
            time.sleep(0.2)


async def _suspend_all(installation: Installation, terminal: Terminal) -> None:
    await _require_services(installation)
    try:
        async with Database.open(installation.database_url_file.read_text()) as database:
            # First, or each would fail for the suspension of its sandbox, which explains nothing.
            async with database.connection() as connection:
                failed = await builds.fail_all(connection)
            for _ in range(_ROUNDS):
                async with database.transaction() as connection:
                    requested = await _request(connection, failed)
                for operation in requested:
                    if warning := await _wait(installation, database, operation):
                        terminal.say(f"{operation.sandbox_id}: {warning}")
    except SpaceError as error:
        raise HostError(
            f"cannot suspend the sandboxes: {error.message}", hint=error.details.get("hint") or _HINT
        ) from None


async def _request(connection: Connection, failed_builds: list[str]) -> list[OperationRecord]:
    """Queues the suspends, which the api's sweep runs. A suspend ends its sandbox's wait for room.

    A create with a `queue_timeout` of its own, or one that waits for a build, is skipped.
    """
    requested = []
    for sandbox in await sandboxes.lock_for_shutdown(connection):
        if sandbox.helper_for in failed_builds:
            continue
        ahead = await operations.list_unfinished(connection, sandbox.id)
        requested += [each for each in ahead if each.kind is OperationKind.STOP]
        creates = [each.arguments for each in ahead if each.kind is OperationKind.CREATE]
        if not any(each.queue_timeout_s or each.build_id for each in creates):
            with suppress(Conflict):
                suspend = NewOperation(OperationKind.SUSPEND, OperationArguments(OperationCause.SHUTDOWN))
                requested.append(await operations.enqueue(connection, sandbox, suspend))
    return requested


async def _wait(installation: Installation, database: Database, operation: OperationRecord) -> str | None:
    """Waits for the operation, and returns its warning if it has one."""
    while not operation.completed_at:
        await _require_services(installation)
        async with database.connection() as connection:
            operation = await operations.reload(connection, operation)
        await asyncio.sleep(0 if operation.completed_at else 0.1)
    # A conflict means that it has ended meanwhile, and then there is nothing to lose.
    if operation.error and operation.error.code != Conflict.code:
        raise HostError(f"{operation.sandbox_id}: {operation.error.message}")
    return operation.result.details.warning if operation.result else None


async def _require_services(installation: Installation) -> None:
    deadline = time.monotonic() + _RESTART_TIMEOUT_S
    while missing := [name for name in ("api", "worker") if not services.running(installation, name)]:
        if time.monotonic() > deadline or not services.running(installation, "supervisor"):
            raise HostError(
                f"sandboxes are running, and the {missing[0]} is not",
                hint=f"Run `space up --detach` first; {_NO_SUSPEND_HINT}",
            )
        await asyncio.sleep(0.1)
