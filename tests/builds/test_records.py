"""A build's name and its saved Dockerfile."""

import asyncio
from unittest.mock import MagicMock

import pytest

from space import Conflict, NotFound
from space.api.routes.builds import CreateBuild
from space.control.db import builds, encryption, organizations, templates
from space.control.db.database import Database
from space.control.db.schema import migrate
from space.control.records.builds import BuildState, SavedDockerfile
from space.control.services.builds import BuildService
from space.control.services.sandboxes import NewBuild
from space.model.ids import IdKind
from space.model.template import Manifest
from tests.harness.postgres import external_database
from tests.harness.rows import DIGEST, new_caller, new_keyring

MANIFEST = Manifest(1, "x86_64", DIGEST, 1)


@pytest.fixture(scope="module")
def keyring_file(tmp_path_factory):
    return new_keyring(tmp_path_factory.mktemp("keys"))


@pytest.fixture(scope="module")
def run(keyring_file):
    """Runs `work(database, service, caller)`, for a new organization."""

    async def opened(work):
        async with Database.open(url, keyring_file) as database:
            await migrate(database)
            await work(database, BuildService(database, MagicMock(), None), await database.run(new_caller))

    with external_database() as url:
        yield lambda work: asyncio.run(opened(work))


async def start(service, caller, name, dockerfile=None, may_replace=False):
    new = NewBuild(IdKind.BUILD.new(), 1)
    return await service.create(
        caller, new, name, False, None, may_replace=may_replace, dockerfile=dockerfile
    )


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("base", "comes with the server"),
        ("python", "comes with the server"),
        ("app:v1", "already a template"),
    ],
)
def test_a_name_that_is_taken_is_refused_on_request(organization, name, why):
    organization.client.templates.tag("base", "app:v1")
    with pytest.raises(Conflict, match=why):
        organization.client.templates.pull(name, "registry.test/image", replace=False)
    assert organization.http.get("/v1/template-builds").json()["data"] == []


def test_the_command_line_can_refuse_to_replace(api):
    done = api.cli("template", "import", "base", "registry.test/image", "--no-replace")
    assert done.returncode != 0
    assert "base:latest comes with the server" in done.stderr


def test_a_name_that_a_build_has_or_that_is_given_away_meanwhile_is_not_taken_over(run):
    async def work(database, service, caller):
        owner, build = caller.organization_id, await start(service, caller, "app:latest")
        with pytest.raises(Conflict, match="being built already"):
            await start(service, caller, "app:latest")
        await start(service, caller, "app:latest", may_replace=True)

        await database.run(templates.register, {"app:latest": "theirs"}, {"theirs": MANIFEST}, owner)
        await database.run(templates.upsert_unnamed, "built", MANIFEST)
        with pytest.raises(Conflict, match="already a template"):
            await service.succeed(caller, build.id, "built", ["app:latest"], may_replace=False)
        assert (await database.run(templates.resolve, "app", owner))[0] == "theirs"
        assert not (await service.get(caller, build.id)).completed_at

        build = await start(service, caller, "app:v2")
        await service.succeed(caller, build.id, "built", ["app:v2"], may_replace=False)
        assert (await database.run(templates.resolve, "app:v2", owner))[0] == "built"

    run(work)


def test_a_tag_that_commits_just_as_a_build_ends_is_not_taken_over(run):
    async def work(database, service, caller):
        owner, build = caller.organization_id, await start(service, caller, "app:latest")
        await database.run(templates.upsert_unnamed, "built", MANIFEST)

        async def end():
            with pytest.raises(Conflict, match="already a template"):
                await service.succeed(caller, build.id, "built", ["app:latest"], may_replace=False)

        async with asyncio.TaskGroup() as tasks, database.transaction() as connection:
            await templates.register(connection, {"app:latest": "theirs"}, {"theirs": MANIFEST}, owner)
            ending = tasks.create_task(end())
            holds_it_up = "SELECT true FROM pg_locks WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid))"
            while not (ending.done() or await connection.fetchval(holds_it_up)):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        assert (await database.run(templates.resolve, "app", owner))[0] == "theirs"

    run(work)


def test_a_dockerfile_is_kept_exactly_encrypted_and_through_a_rotation(run, keyring_file):
    saved = SavedDockerfile("\ufeffFROM base\r\nENV TOKEN=hunter2 \0é", ["context"])

    async def work(database, service, caller):
        async def stored():
            async with database.connection() as connection:
                return await connection.fetchval("SELECT builds::text FROM builds WHERE id = $1", build.id)

        build, old = await start(service, caller, "app:latest", saved), database.keyring()
        assert old.current in await stored()
        assert "hunter2" not in await stored()
        keyring_file.write_bytes(old.with_new_key().encode())
        assert await encryption.reencrypt_rows(database) == 0
        assert old.current not in await stored()
        assert await service.get_dockerfile(build) == saved
        with pytest.raises(NotFound, match="no saved Dockerfile"):
            await service.get_dockerfile(await start(service, caller, "imported:latest"))

    run(work)


def test_a_dockerfile_is_for_its_organizations_members(api, organization):
    async def add_build(connection):
        owner = (await organizations.get(connection, organization.name)).id
        build = await builds.insert(connection, owner, IdKind.BUILD.new(), "app:latest", False)
        await builds.finish(connection, build.id, BuildState.CANCELED, None, Conflict("canceled"))
        return build.id

    path = f"/v1/template-builds/{api.run(add_build)}/dockerfile"
    assert "there is no build" in api.http.get(path).text
    for role, said in (("read-only", "needs the role member"), ("member", "no saved Dockerfile")):
        with api.http_with(organization.key(role)["key"]) as http:
            assert said in http.get(path).text


def test_of_a_requests_other_fields_only_the_names_are_kept():
    unset = {"template": "app", "resources": {}, "build_args": {}, "logins": [], "no_cache": True}
    assert CreateBuild(**unset, dockerfile="FROM base").saved() == SavedDockerfile("FROM base", [])
    given = unset | {"build_args": {"TOKEN": "hunter2"}, "start_command": []}
    assert CreateBuild(**given, dockerfile="").saved() == SavedDockerfile("", ["build_args", "start_command"])
    assert CreateBuild(template="app", image="alpine").saved() is None
