"""Gives the members of a Unix group an API key, so that they need neither sudo nor variables."""

import asyncio
import grp
import logging
import os
import secrets
from pathlib import Path
from uuid import UUID

from space.installation import DEFAULT_GROUP, Installation, find_group
from space.linux import files
from space.model.tenancy import DEFAULT, Role
from space.settings import Settings

_GROUPS_FILE = Path("/etc/group")
_TIMEOUT_S = 10

logger = logging.getLogger(__name__)


class GroupKey:
    """Replaces the key at each start, and when someone leaves the group, who may have kept a copy."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._group: grp.struct_group | None = None
        self._checked_at_ns: int | None = None
        self._failure = ""

    def refresh(self) -> None:
        """Costs one `stat` unless the host's groups have changed. After a failure, the next call retries."""
        if (changed_at_ns := _GROUPS_FILE.stat().st_mtime_ns) == self._checked_at_ns:
            return
        installation = self._settings.installation
        try:
            if not _is_local(DEFAULT_GROUP):  # So one that appears later is made for this installation.
                installation.default_group_file.touch(0o600)
            group = _admitted(self._settings)
            if self._checked_at_ns is None or _needs_new_key(self._group, group):
                _replace(installation, group)
        except Exception as error:  # noqa: BLE001 - The supervisor's end would end every sandbox.
            if self._failure != (failure := repr(error)):
                logger.warning("cannot replace the group's key: %s", failure)
            self._failure, self._checked_at_ns = failure, None
            return
        self._group, self._checked_at_ns = group, changed_at_ns


def refusal(settings: Settings) -> str | None:
    """Explains why a group with the default name has no access, if there is one."""
    is_unset = not settings.installation.is_private and not settings.group
    if not is_unset or not find_group(DEFAULT_GROUP) or _admitted(settings):
        return None
    return (
        f"the group {DEFAULT_GROUP} may not have been made for Space, so its members have no access; "
        f'to admit them, set group = "{DEFAULT_GROUP}" and restart the server'
    )


def _admitted(settings: Settings) -> grp.struct_group | None:
    """Unless the settings name it, a group that an upgrade finds, or a directory service's, gets nothing."""
    if settings.installation.is_private:
        return None
    if settings.group:
        return find_group(settings.group)
    is_ours = settings.installation.default_group_file.exists() and _is_local(DEFAULT_GROUP)
    return find_group(DEFAULT_GROUP) if is_ours else None


def _is_local(name: str) -> bool:
    return any(line.startswith(f"{name}:".encode()) for line in _GROUPS_FILE.read_bytes().splitlines())


def _needs_new_key(old: grp.struct_group | None, new: grp.struct_group | None) -> bool:
    if old and new:
        return old.gr_gid != new.gr_gid or not set(old.gr_mem) <= set(new.gr_mem)
    return old != new


def _replace(installation: Installation, group: grp.struct_group | None) -> None:
    installation.group_key_file.unlink(missing_ok=True)
    if not group and not installation.group_key_id_file.exists():
        return
    if secret := asyncio.run(asyncio.wait_for(_replace_in_database(installation, bool(group)), _TIMEOUT_S)):
        assert group
        with files.building(installation.group_key_file) as partial:
            partial.touch(0o440, exist_ok=False)
            os.chown(partial, 0, group.gr_gid)
            partial.write_text(f"{secret}\n")


async def _replace_in_database(installation: Installation, wants_key: bool) -> str | None:
    # Here, since most hosts have no such group, and these would slow the supervisor's start.
    from space.control.db import api_keys, organizations
    from space.control.db.database import Database

    id_file = installation.group_key_id_file
    async with Database.open(installation.database_url_file.read_text()) as database:
        if id_file.exists():
            await database.run(api_keys.delete, UUID(id_file.read_text()))
            id_file.unlink()
        if not wants_key:
            return None
        async with database.transaction() as connection:
            organization = await organizations.get(connection, DEFAULT)
            project = await organizations.get_project(connection, organization.id, DEFAULT)
            # Each host of a cluster that has an api has a key of its own.
            name = f"group-{secrets.token_hex(4)}"
            key, secret = await api_keys.insert(connection, project.id, name, Role.MEMBER, False, None)
            files.write_atomically(id_file, str(key.id).encode(), mode=0o600)
        return secret
