import asyncio

import pytest
from pydantic import ValidationError

from space.api.e2b.management.builds import AnnounceBuild
from space.control.db import templates
from space.control.db.database import Database
from space.control.db.schema import migrate
from space.model import limits
from space.model.errors import FailedPrecondition, InvalidRequest
from space.model.ids import uuid7
from space.model.template import Manifest, tagged
from tests.harness.postgres import external_database
from tests.harness.rows import new_keyring

DIGEST = "sha256:" + "0" * 64


def test_a_tag_has_at_most_128_characters():
    assert tagged(f"mine:{'t' * 128}")
    with pytest.raises(InvalidRequest):
        tagged(f"mine:{'t' * 129}")


def test_an_e2b_build_has_at_most_100_tags():
    assert AnnounceBuild.model_validate({"name": "mine", "tags": ["t"] * 100})
    with pytest.raises(ValidationError, match="at most 100"):
        AnnounceBuild.model_validate({"name": "mine", "tags": ["t"] * 101})


def test_an_organization_at_its_limit_may_move_a_tag_but_not_add_one(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "MAX_TEMPLATE_TAGS", 2)
    full, other = uuid7(), uuid7()

    async def check(url):
        async with Database.open(url, new_keyring(tmp_path)) as database:
            await migrate(database)
            async with database.connection() as connection:
                await templates.upsert_unnamed(connection, DIGEST, Manifest(1, "x86_64", DIGEST, 1))
                for name in ("mine:a", "mine:b", "mine:b"):
                    await templates.add_tag(connection, full, name, DIGEST)
                with pytest.raises(FailedPrecondition, match="may have 2 tags"):
                    await templates.add_tag(connection, full, "mine:c", DIGEST)
                await templates.add_tag(connection, other, "mine:c", DIGEST)
                await templates.delete(connection, full, "mine:a")
                # The SDK knows a repeated delete by these words.
                with pytest.raises(InvalidRequest, match=r"^there is no template "):
                    await templates.delete(connection, full, "mine:a")
                await templates.add_tag(connection, full, "mine:c", DIGEST)

    with external_database() as url:
        asyncio.run(check(url))
