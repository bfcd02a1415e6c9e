"""Creates sandboxes with directories of this machine in them: live where the server can, and else synced."""

import os
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from space.client import sandboxes
from space.client.http import Http
from space.client.options import SandboxOptions
from space.client.sync import records
from space.client.sync import sandbox as syncing
from space.model.errors import FailedPrecondition, Forbidden, InvalidRequest, SpaceError
from space.model.host_mounts import NOT_LIVE, normalize_points
from space.model.limits import MAX_HOST_MOUNTS
from space.model.text import printable

_OPTION = "(?:ro|rw|live|sync|server)"
_WITH_OPTIONS = re.compile(f"(.+):({_OPTION}(?:,{_OPTION})*)", re.IGNORECASE | re.DOTALL)
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

Send = Callable[[list[dict[str, Any]]], Awaitable[list[str]]]
"""Makes a create that has these live mounts, and returns the sandboxes' ids."""


class Mount(NamedTuple):
    directory: str
    path: str
    is_read_only: bool
    mode: str | None
    """`live`, `sync` or `server`. By default live, or else synced."""


def parse(options: SandboxOptions) -> list[Mount]:
    given: Mapping[str, str | os.PathLike[str]] = options.get("host_mounts") or {}
    if not given:
        return []
    if len(given) > MAX_HOST_MOUNTS:
        raise _invalid(f"a sandbox can have at most {MAX_HOST_MOUNTS} host directories")
    points = normalize_points(list(given), list(options.get("volumes") or ()))
    return [_parse_one(source, point) for source, point in zip(given.values(), points, strict=True)]


async def create(http: Http, template: str | None, options: SandboxOptions) -> str:
    async def send(live: list[dict[str, Any]]) -> list[str]:
        return [await sandboxes.create(http, template, options, live)]

    return (await _create(http, options, send, can_sync=True))[0]


async def create_many(
    http: Http, count: int, template: str | None, options: SandboxOptions, *, waiting: bool
) -> list[dict[str, Any]]:
    batch = []

    async def send(live: list[dict[str, Any]]) -> list[str]:
        batch.extend(await sandboxes.create_many(http, count, template, options, live, waiting=waiting))
        return [accepted["sandbox_id"] for accepted in batch]

    await _create(http, options, send, can_sync=waiting)
    return batch


async def _create(http: Http, options: SandboxOptions, send: Send, *, can_sync: bool) -> list[str]:
    """If this fails or is interrupted, no sandbox is left behind."""
    mounts, user = parse(options), options.get("mount_user")
    for mount in mounts:
        if mount.mode != "server":  # Live ones too: the server does not know where this user's files are.
            syncing.require_no_private_files(Path(mount.directory))
    synced = [mount for mount in mounts if mount.mode == "sync"]
    notes = []
    for mount in mounts if options.get("snapshot") else ():
        if not mount.mode:
            synced.append(mount)
            notes.append(_note(mount, "a snapshot decides which live mounts a sandbox has"))
    while True:
        if synced and not can_sync:
            raise _invalid("a directory is synced only into sandboxes that the create waits for")
        live = [mount for mount in mounts if mount not in synced]
        try:
            ids = await send([_body(each, user) for each in live])
            break
        except (FailedPrecondition, Forbidden) as error:
            refused = [each for each in live if not each.mode and each.path == error.details.get("mount")]
            if error.details.get("reason") != NOT_LIVE or not refused or not can_sync:
                raise
            synced += refused
            notes.append(_note(refused[0], error.message.partition(" live: ")[2]))
    try:
        # A server of an earlier release ignores the field.
        if live and not (await http.call("GET", sandboxes.path_of(ids[0]))).get("host_mounts"):
            raise FailedPrecondition("the server cannot mount host directories; upgrade it")
        for note in notes:
            syncing.warn(note)
        for sandbox_id in ids if synced else ():
            await syncing.begin(http, sandbox_id, [_record(mount, user) for mount in synced])
    except BaseException:
        for sandbox_id in ids:
            records.forget(sandbox_id)
            with http.transport.shield(), suppress(SpaceError):
                await sandboxes.delete(http, sandbox_id)
        raise
    return ids


def _parse_one(source: str | os.PathLike[str], point: str) -> Mount:
    """Only a string can have options, so a path is always taken as it is."""
    found = _WITH_OPTIONS.fullmatch(source) if isinstance(source, str) else None
    text, words = (found[1], set(found[2].lower().split(","))) if found else (os.fspath(source), set())
    if len(modes := words - {"ro", "rw"}) > 1 or {"ro", "rw"} <= words:
        raise _invalid(f"{' and '.join(sorted(words))} contradict each other")
    if "server" in modes:
        return Mount(text, point, "ro" in words, "server")
    try:
        directory = os.path.realpath(os.path.expanduser(text), strict=True)  # noqa: PTH111
        with os.scandir(text and directory):  # The server's rights must not stand in for the user's.
            pass
    except (OSError, ValueError) as error:
        why = "only a directory can be mounted" if isinstance(error, NotADirectoryError) else None
        raise _invalid(
            f"cannot mount {printable(text)}: {why or getattr(error, 'strerror', error)}"
        ) from None
    return Mount(directory, point, "ro" in words, next(iter(modes), None))


def _body(mount: Mount, user: str | None) -> dict[str, Any]:
    body = {"mount": mount.path, "permissions": "ro" if mount.is_read_only else "rw", "user": user}
    if mount.mode == "server":
        return body | {"host_path": mount.directory}
    status, boot_id = Path(mount.directory).stat(), "unknown"
    with suppress(OSError):
        boot_id = _BOOT_ID.read_text().strip()
    # The server takes only its own kind of path, in Unicode. It refuses any other directory by the id.
    path = os.fsencode(Path(mount.directory).as_posix()).decode(errors="replace")
    return body | {
        "host_path": f"/{path.lstrip('/')}",
        "directory_id": f"{boot_id}:{status.st_dev}:{status.st_ino}",
    }


def _record(mount: Mount, user: str | None) -> records.SyncedDirectory:
    inode = Path(mount.directory).stat().st_ino
    return records.SyncedDirectory(mount.directory, mount.path, mount.is_read_only, user, inode)


def _note(mount: Mount, why: str) -> str:
    how = "copied to" if mount.is_read_only else "synced both ways with"
    return f"{printable(mount.directory)} is {how} {printable(mount.path)}, and not live: {why}"


def _invalid(why: str) -> InvalidRequest:
    return InvalidRequest(why, field="host_mounts")
