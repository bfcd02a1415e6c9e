"""Sandboxes' names."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from space import Client
from space.control.db import sandbox_names
from space.model.errors import Conflict, InvalidRequest, NotFound
from space.model.ids import IdKind
from tests.harness.api import queue_create
from tests.harness.tenants import Tenant

AT_ONCE = {"Prefer": "respond-async"}


def create(http, name, **headers):
    answer = queue_create(http, headers, name=name)
    assert answer.status_code == 202, answer.text
    return answer.json()["sandbox_id"]


def details(answer):
    return answer.status_code, {each["key"]: each["value"] for each in answer.json()["details"]}


def names(client):
    return sorted(info.name or "" for info in client.list())


@pytest.mark.parametrize("name", ["work", "a/b:c?d=é %41 ..", "sbx_work", "x" * 256])
def test_a_name_belongs_to_one_sandbox(organization, name):
    first = create(organization.http, name)
    refusal = {"reason": "name_taken", "field": "name", "sandbox_id": first}
    assert details(queue_create(organization.http, name=name)) == (409, refusal)
    assert organization.client.connect(name).id == organization.client.connect(first).id == first
    with pytest.raises(NotFound, match="no sandbox has the id or name"):
        organization.client.connect(name.upper())


def test_any_number_of_sandboxes_have_no_name(organization):
    for name in (None, None, "", ""):
        create(organization.http, name)
    assert [info.name for info in organization.client.list()] == [None] * 4
    with pytest.raises(NotFound):
        organization.client.connect("")


def test_each_project_has_its_own_names(api, organization):
    organization.http.post("/v1/projects", json={"name": "web"}).raise_for_status()
    for key in (organization.admin, organization.key("member", project="web"), Tenant(api).admin):
        with api.http_with(key["key"]) as http, Client(api.url, key["key"]) as client:
            with pytest.raises(NotFound):
                client.connect("work")
            assert create(http, "work") == client.connect("work").id
            create(http, f"only {key['role']}")
    with pytest.raises(
        NotFound
    ):  # An admin sees it, but a member must not decide what an admin's name means.
        organization.client.connect("only member")


def test_of_simultaneous_claims_one_succeeds(organization):
    http = organization.http
    others = [create(http, None) for _ in range(4)]

    def claim(other):
        if other:
            return http.patch(f"/v1/sandboxes/{other}", json={"name": "prize"}, headers=AT_ONCE)
        return queue_create(http, name="prize")

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(claim, [each for other in others for each in (None, other)]))
    assert sorted(answer.status_code for answer in answers) == [202] + [409] * 7
    assert {details(answer)[1]["reason"] for answer in answers if answer.is_error} == {"name_taken"}
    assert names(organization.client).count("prize") == 1


def test_a_retry_gets_its_first_sandbox_and_a_refusal_leaves_its_key_unused(organization):
    http, first_key, second_key = organization.http, {"Idempotency-Key": "1"}, {"Idempotency-Key": "2"}
    first = create(http, "work", **first_key)
    assert create(http, "work", **first_key) == first
    assert queue_create(http, second_key, name="work").status_code == 409
    http.delete(f"/v1/sandboxes/{first}", headers=AT_ONCE).raise_for_status()
    second = create(http, "work", **second_key)
    assert organization.client.connect("work").id == second != first


def test_a_name_cannot_be_an_id(organization):
    sandbox = organization.client.connect(create(organization.http, "work"))
    for name in (sandbox.id, f" {IdKind.SANDBOX.new().upper()}\n"):
        assert details(queue_create(organization.http, name=name)) == (400, {"field": "name"})
        with pytest.raises(InvalidRequest, match="form of an id"):
            sandbox.rename(name)


def test_a_batch_is_numbered_and_all_its_names_must_be_free(organization):
    def create_many(count, name):
        return organization.client.create_many(count, wait=False, name=name, queue_timeout="1h")

    create_many(1, "w-3")
    with pytest.raises(Conflict, match="'w-3' is taken"):
        create_many(3, "w")
    assert names(organization.client) == ["w-3"]
    assert [each.info().name for each in create_many(2, "w")] == ["w-1", "w-2"]
    with pytest.raises(InvalidRequest, match="256 bytes, with the number"):
        create_many(2, "x" * 255)


def test_a_rename_frees_the_old_name(organization):
    client = organization.client
    sandbox, other = (client.connect(create(organization.http, name)) for name in ("old", "other"))
    sandbox.rename("new")
    sandbox.rename("new")
    assert client.connect("new").id == sandbox.id
    with pytest.raises(Conflict, match=sandbox.id):
        other.rename("new")
    other.rename("old")
    sandbox.rename(None)
    assert (sandbox.info().name, other.info().name) == (None, "old")


def test_a_sandbox_that_survives_its_deletion_yields_its_name(api, organization):
    """Its volume could not be saved, say."""
    old, alone = create(organization.http, "work"), create(organization.http, "alone")
    failed = "UPDATE sandboxes SET desired_state = 'deleted', state = 'failed' WHERE id = ANY ($1)"
    api.sql(failed, [old, alone])
    assert organization.client.connect("work").id == old
    assert create(organization.http, "work") == organization.client.connect("work").id
    api.run(sandbox_names.restore, old)
    api.run(sandbox_names.restore, alone)
    assert names(organization.client) == ["alone", "work", f"work-{old[-12:]}"]


def test_the_command_line_renames(api, organization):
    sandbox_id, key = create(organization.http, "old"), {"SPACE_API_KEY": organization.admin["key"]}
    assert api.cli("rename", "old", "new", **key).returncode == 0
    assert organization.client.connect("new").id == sandbox_id
    missing = api.cli("rename", "old", "newer", **key)
    assert (missing.returncode, missing.stderr) == (125, "space: no sandbox has the id or name 'old'\n")


def test_copies_get_only_the_names_that_are_asked_for(server):
    parent = server.client.create(name="parent")
    with pytest.raises(Conflict, match=parent.id):
        parent.fork(name="parent")
    assert [child.info().name for child in parent.fork(2, name="try")] == ["try-1", "try-2"]
    snapshot = parent.checkpoint()
    assert server.client.create(snapshot=snapshot.id).info().name is None
    parent.rename("renamed")
    parent.rollback(snapshot)
    assert server.client.connect("renamed").run("echo hi").stdout == "hi\n"
