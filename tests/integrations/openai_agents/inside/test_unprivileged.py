"""A template whose user is not root."""

import io
import tarfile

import pytest
from agents.sandbox import Manifest
from agents.sandbox.entries import File
from agents.sandbox.types import User


@pytest.mark.anyio
async def test_the_user_owns_the_workspace_and_a_strangers_files(client, options):
    foreign = io.BytesIO()
    with tarfile.open(fileobj=foreign, mode="w") as tar:
        member = tarfile.TarInfo("restored")
        member.uid, member.uname = 501, "someone-else"
        tar.addfile(member)
    foreign.seek(0)
    manifest = Manifest(entries={"given": File(content=b"")}, users=[User(name="ann")])
    async with await client.create(manifest=manifest, options=options(template="unprivileged")) as session:
        await session.hydrate_workspace(foreign)
        assert (await session.exec("whoami; stat -c %U . given restored")).stdout == b"user\n" * 4
        assert (await session.exec("whoami", user="ann")).stdout == b"ann\n"
