"""Rows for tests of the control plane that need a database and no server."""

import dataclasses

from space.control.db import api_keys, organizations, sandboxes
from space.control.egress.keyring import Keyring
from space.control.tenancy.callers import Caller
from space.model.ids import uuid7
from space.model.template import Manifest
from space.model.tenancy import Role

DIGEST = "sha256:" + "0" * 64


def new_keyring(directory):
    """Its file, for `Database.open`."""
    (path := directory / "secrets.json").write_bytes(Keyring().with_new_key().encode())
    return path


async def new_caller(connection):
    """In an organization of its own, with one project and one key."""
    organization = await organizations.add(connection, uuid7().hex)
    [project] = await organizations.projects(connection, organization.id)
    key, _ = await api_keys.add(connection, project.id, "first", Role.ADMIN, False, None)
    return Caller(organization.id, project.id, key_id=key.id)


async def new_sandbox(connection, owner, env=None):
    manifest = dataclasses.asdict(Manifest(1, "x86_64", DIGEST, 1))
    await connection.execute("INSERT INTO templates VALUES ($1, $2) ON CONFLICT DO NOTHING", DIGEST, manifest)
    lineage = sandboxes.Lineage("base", DIGEST, "gvisor", "", "", {}, 1, 128, 1, env or {}, [])
    added = await sandboxes.add(
        connection, sandboxes.NewSandboxRecord(owner, lineage, None, {}, None, None, None), None, None
    )
    await connection.execute("UPDATE sandboxes SET state = 'running' WHERE id = $1", added.id)
    return await sandboxes.get(connection, owner, added.id)
