"""Syncs all the directories that this machine has in a sandbox."""

import errno
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from space.client import sandboxes, saved_logins
from space.client.http import Http, once
from space.client.options import Metadata, filters_of
from space.client.sync import records
from space.client.sync.location import is_any_synced, is_synced, records_dir
from space.client.sync.records import SyncedDirectory
from space.client.sync.report import SyncReport
from space.installation import Installation, private_data_dir
from space.model.errors import Conflict, FailedPrecondition, InvalidRequest, NotFound, SpaceError
from space.model.text import printable

_MAX_NOTES = 10
_TO_RUN = {"paused": "wake", "suspended": "wake", "stopped": "start", "failed": "start"}


def require_no_private_files(local: Path) -> None:
    """A guest that could read or write these would get the user's key, or choose what is synced next."""
    of_server = [Installation.configured().data_dir, private_data_dir()] if sys.platform == "linux" else []
    for private in (records_dir().parent, saved_logins.directory(), *of_server):
        private = Path(os.path.realpath(private))
        if _contains(local, private) or _contains(private, local):
            raise InvalidRequest(
                f"{printable(str(local))} overlaps {private}, where Space keeps keys or records; "
                "mount a directory that does not",
                field="host_mounts",
            )


def _contains(outer: Path, inner: Path) -> bool:
    """One directory can have several real paths: on macOS, one for each use of upper and lower case."""
    for each in (inner, *inner.parents):
        with suppress(OSError):
            if each == outer or each.samefile(outer):
                return True
    return False


async def begin(http: Http, sandbox_id: str, directories: list[SyncedDirectory]) -> None:
    async with records.locked(http.transport, sandbox_id) as stored:
        stored += directories
    for report in await sync(http, sandbox_id):
        if os.strerror(errno.ENOSPC) in report.not_uploaded.values():
            raise FailedPrecondition(f"{printable(report.local_path)} does not fit on the sandbox's disk")
        warn_of(report)


async def sync(http: Http, sandbox_id: str, *, is_thorough: bool = False) -> list[SyncReport]:
    """A directory that fails does not keep the others from being synced."""
    if not is_synced(sandbox_id):
        return []
    # Here, so that only those who sync pay for them.
    from space.client.sync.engine import Sync
    from space.client.sync.remote import RemoteDirectory

    reports, errors = [], []
    async with records.locked(http.transport, sandbox_id) as directories:
        for each in directories:
            remote = RemoteDirectory(http, sandbox_id, each.path, each.user)
            try:
                reports.append(await Sync(each, remote, is_thorough=is_thorough).run())
            except SpaceError as error:
                errors.append(error)
    if errors:
        raise errors[0]
    return reports


async def sync_and_warn(http: Http, sandbox_id: str) -> None:
    for report in await sync(http, sandbox_id):
        warn_of(report)


async def delete(http: Http, sandbox_id: str, *, brings_back: bool = True) -> None:
    if not is_synced(sandbox_id):
        await sandboxes.delete(http, sandbox_id)
        return
    if brings_back:
        await _bring_back(http, sandbox_id)
    await sandboxes.delete(http, sandbox_id)
    records.forget(sandbox_id)  # Not after NotFound, since it may be another server's.


async def delete_many(http: Http, metadata: Metadata) -> list[str]:
    ids = []
    if metadata and is_any_synced():
        listed = await sandboxes.all_pages(http, "/v1/sandboxes", filters_of(metadata))
        ids = [each["id"] for each in listed if is_synced(each["id"])]
    for sandbox_id in ids:
        with suppress(NotFound):
            await delete(http, sandbox_id)
    return ids + await sandboxes.delete_many(http, metadata)


async def _bring_back(http: Http, sandbox_id: str) -> None:
    """The last sync before a deletion. Raises FailedPrecondition if the sandbox has work that is not here."""
    try:
        state = (await http.call("GET", sandboxes.path_of(sandbox_id)))["state"]
    except NotFound:
        return
    if state in ("deleting", "deleted"):
        return
    async with records.locked(http.transport, sandbox_id) as directories:
        if all(each.is_read_only for each in directories):
            return
    try:
        if verb := _TO_RUN.get(state):
            path = f"{sandboxes.path_of(sandbox_id)}:{verb}"
            await sandboxes.wait(http, await http.call("POST", path, headers=once()))
        reports = await sync(http, sandbox_id, is_thorough=True)
        for report in reports:
            warn_of(report)
        if any(report.not_downloaded for report in reports):
            raise Conflict("some could not be copied")
    except SpaceError as error:
        raise FailedPrecondition(
            f"sandbox {sandbox_id} was not deleted, since it may have changes that are not here: "
            f"{error.message}. Delete it again once that is mended, or give them up with "
            f"`space sync --forget {sandbox_id}`",
            reason="not_synced",
        ) from None


def warn(message: str) -> None:
    if on_warning := sandboxes.ON_WARNING.get():
        on_warning(message)
    else:
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def warn_of(report: SyncReport) -> None:
    notes = list(islice(_notes(report), _MAX_NOTES + 1))
    for note in notes[:_MAX_NOTES]:
        warn(printable(note, 2000))
    if len(notes) > _MAX_NOTES:
        warn(f"and more in {printable(report.local_path)}")


def _notes(report: SyncReport) -> Iterator[str]:
    local = Path(report.local_path)
    for path, reason in report.not_downloaded.items():
        yield f"{report.path}/{path} was not copied from the sandbox: {reason}"
    for path, moved_to in report.conflicts.items():
        yield f"{local / path} was changed on both sides; the sandbox's version is {local / moved_to}"
    for path, reason in report.not_uploaded.items():
        yield f"{local / path} was not copied to the sandbox: {reason}"
