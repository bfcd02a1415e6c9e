"""Rows for tests of the control plane that need a database and no server."""

import dataclasses

from space.control.db import api_keys, creates, organizations, sandboxes
from space.control.keyring import Keyring
from space.control.records.callers import Caller
from space.control.records.operations import NewOperation
from space.control.records.sandboxes import NewSandboxRecord, SandboxConfig
from space.model.ids import IdKind, uuid7
from space.model.lifecycle import OperationKind
from space.model.runtimes import Isolation
from space.model.template import Manifest
from space.model.tenancy import Role

DIGEST = "sha256:" + "0" * 64


def new_keyring(directory):
    """Its file, for `Database.open`."""
    (path := directory / "secrets.json").write_bytes(Keyring().with_new_key().encode())
    return path


async def new_caller(connection):
    """In an organization of its own, with one project and one key."""
    organization = await organizations.insert(connection, uuid7().hex)
    [project] = await organizations.list_projects(connection, organization.id)
    key, _ = await api_keys.insert(connection, project.id, "first", Role.ADMIN, False, None)
    return Caller(organization.id, project.id, key_id=key.id)


async def new_sandbox(connection, owner, env=None):
    manifest = dataclasses.asdict(Manifest(1, "x86_64", DIGEST, 1))
    await connection.execute("INSERT INTO templates VALUES ($1, $2) ON CONFLICT DO NOTHING", DIGEST, manifest)
    lineage = SandboxConfig(
        "base", DIGEST, "gvisor", Isolation.USERSPACE_KERNEL, "", {}, 1, 128, 1, env or {}, [], []
    )
    sandbox_id, new = IdKind.SANDBOX.new(), NewSandboxRecord(owner, lineage)
    await creates.insert(connection, sandbox_id, new, NewOperation(OperationKind.CREATE), None)
    await connection.execute("DELETE FROM operations WHERE sandbox_id = $1", sandbox_id)
    await connection.execute("UPDATE sandboxes SET state = 'running' WHERE id = $1", sandbox_id)
    return await sandboxes.get(connection, owner, sandbox_id)
