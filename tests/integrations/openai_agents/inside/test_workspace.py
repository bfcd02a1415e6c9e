"""Tars that a guest or a store could send."""

import io
import tarfile

import pytest
from agents.sandbox import errors

from space.integrations.openai_agents import workspace


def tar_of(*members):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name, fields in members:
            member = tarfile.TarInfo(name)
            for field, value in fields.items():
                setattr(member, field, value)
            tar.addfile(member, io.BytesIO(bytes(member.size)))
    archive.seek(0)
    return archive


def test_hard_links_count_towards_the_size_limit(monkeypatch):
    monkeypatch.setattr(workspace, "MAX_ARCHIVE_BYTES", 25)
    members = [("a", {"size": 10}), *((name, {"type": tarfile.LNKTYPE, "linkname": "a"}) for name in "bc")]
    with workspace.portable(tar_of(*members[:2])) as fitting, tarfile.open(fileobj=fitting) as tar:
        assert [(each.name, each.isreg(), each.size) for each in tar] == [("a", True, 10), ("b", True, 10)]
    with pytest.raises(ValueError, match="the workspace has over"):
        workspace.portable(tar_of(*members))


def test_a_huge_header_is_not_read():
    with pytest.raises(ValueError, match="a header of over"):
        workspace.portable(tar_of(("x" * 2**21, {})))


@pytest.mark.anyio
async def test_a_bad_tar_changes_nothing_and_a_large_workspace_is_refused(client, options, monkeypatch):
    through_link = [("link", {"type": tarfile.SYMTYPE, "linkname": "/etc"}), ("link/planted", {})]
    async with await client.create(options=options()) as session:
        for bad in (tar_of(("fine", {}), ("../planted", {})), tar_of(*through_link), io.BytesIO(b"no tar")):
            with pytest.raises(errors.WorkspaceArchiveWriteError, match="cannot restore the workspace"):
                await session.hydrate_workspace(bad)
        assert await session.ls(".") == []

        monkeypatch.setattr(workspace, "MAX_ARCHIVE_BYTES", 2**20)
        await session.exec("truncate -s 1G sparse")
        with pytest.raises(errors.WorkspaceArchiveReadError) as refused:
            await session.persist_workspace()
        assert "the workspace has over" in refused.value.context["reason"]
