"""Tars that a guest or a store could send."""

import io
import tarfile

import pytest
from agents.sandbox import errors

from space.integrations.openai_agents import workspace


def tar_of(*members, format=tarfile.GNU_FORMAT, **options):  # noqa: A002
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=format, **options) as tar:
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


def test_headers_cannot_add_up_in_memory(monkeypatch):
    monkeypatch.setattr(workspace, "MAX_NAME_CHARS", 10_000)
    members = [(letter * 4000, {"size": 100_001}) for letter in "abc"]
    with workspace.portable(tar_of(*members[:2])) as fitting, tarfile.open(fileobj=fitting) as tar:
        assert [(each.name, {"size": each.size}) for each in tar] == members[:2]
    with pytest.raises(ValueError, match="names have over"):
        workspace.portable(tar_of(*members))
    with pytest.raises(ValueError, match="global header"):
        workspace.portable(tar_of(("a", {}), format=tarfile.PAX_FORMAT, pax_headers={"key": "value"}))
    one_long_name = tar_of(("x" * 400, {})).read(1024)
    with pytest.raises(ValueError, match="a header of over"):
        workspace.portable(io.BytesIO(one_long_name * 1000))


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
