import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.api import queue_create
from tests.harness.http import refusal

WAIT = {"Prefer": "wait=300"}


def create(server, headers=None, **fields):
    return server.http.post(
        "/v1/sandboxes", json={"template": "base", **fields}, headers=WAIT | (headers or {})
    )


def test_a_sandboxs_whole_life(server):
    metadata = {"job": "é", "try": 3, "keep": False}
    created = create(
        server, template="seed:latest", name="n", metadata=metadata, env={"KEY": "hunter2"}, vcpu=1
    )
    assert (created.status_code, created.json()["status"]) == (202, "ready")
    path = f"/v1/sandboxes/{created.json()['sandbox_id']}"

    read = server.http.get(path)
    shown = read.json()
    assert (shown["state"], shown["name"], shown["metadata"]) == ("running", "n", metadata)
    assert shown["resources"] == {"vcpu": 1, "memory_mib": None, "disk_mib": None}
    assert shown["conditions"][0]["status"] == "true"
    assert "hunter2" not in f"{read.text} {server.sql('SELECT env FROM sandboxes')}"

    operation = server.http.get(f"/v1/operations/{created.json()['operation_id']}").json()
    assert (operation["kind"], operation["state"]) == ("create_sandbox", "succeeded")

    deleted = server.http.delete(path, headers=WAIT)
    assert (deleted.status_code, deleted.json()["status"]) == (202, "deleted")
    assert refusal(server.http.get(path)) == refusal(server.http.delete(path)) == (404, "not_found", None)
    assert server.http.get(f"/v1/operations/{deleted.json()['operation_id']}").json()["state"] == "succeeded"
    assert "hunter2" not in f"{server.sql('SELECT env FROM sandboxes')} {server.logs()}"


def test_a_template_can_be_named_by_its_digest(server, sandbox):
    digest = sandbox.info().template_digest
    assert server.client.create(f"base@{digest[:19]}").info().template_digest == digest


def test_a_create_need_not_be_waited_for_and_takes_commands_at_once(server):
    accepted = create(server, {"Prefer": "respond-async"}).json()
    assert accepted["status"] == "creating"
    assert server.client.connect(accepted["sandbox_id"]).run("echo hi").stdout == "hi\n"


def test_a_delete_waits_its_turn_behind_the_create(server):
    accepted = create(server, {"Prefer": "respond-async"}).json()
    deleted = server.http.delete(f"/v1/sandboxes/{accepted['sandbox_id']}", headers=WAIT).json()
    created = server.http.get(f"/v1/operations/{accepted['operation_id']}").json()
    assert (created["state"], deleted["status"]) == ("succeeded", "deleted")


def test_twin_requests_make_one_sandbox(organization):
    http, key = organization.http, {"Idempotency-Key": "twins"}
    with ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(lambda _: queue_create(http, key), range(6)))
    answers = {(each.status_code, each.json()["sandbox_id"], each.json()["operation_id"]) for each in replies}
    assert len(answers) == len(organization.client.list()) == 1
    assert refusal(queue_create(http, key, name="other"))[:2] == (409, "idempotency_conflict")


def test_a_delete_can_be_replayed_after_its_sandbox_is_gone(server, sandbox):
    path, headers = f"/v1/sandboxes/{server.client.create().id}", WAIT | {"Idempotency-Key": "gone"}
    assert (
        server.http.delete(path, headers=headers).json() == server.http.delete(path, headers=headers).json()
    )
    assert server.http.delete(f"/v1/sandboxes/{sandbox.id}", headers=headers).status_code == 409


def test_a_refused_request_leaves_its_key_free(organization):
    assert queue_create(organization.http, {"Idempotency-Key": "free"}, template="absent").status_code == 400
    assert queue_create(organization.http, {"Idempotency-Key": "free"}).status_code == 202


@pytest.mark.parametrize("failure", [None, "the host is short of disk"])
def test_only_a_pause_by_the_host_is_a_failure(api, organization, failure):
    sandbox_id = queue_create(organization.http).json()["sandbox_id"]
    api.sql("UPDATE sandboxes SET state = 'paused', failure = $2 WHERE id = $1", sandbox_id, failure)
    [info] = organization.client.list()
    assert (info.state, info.failure) == ("paused", failure)


def test_lists_are_paged_and_filtered(organization):
    every = [{"set": "a=b", "n": n, "odd": n % 2 == 1} for n in range(3)]
    ids = [queue_create(organization.http, metadata=metadata).json()["sandbox_id"] for metadata in every]

    def listed(**query):
        page = organization.http.get("/v1/sandboxes", params={"metadata": "set=a=b", **query}).json()
        return [item["id"] for item in page["data"]], page["next_cursor"]

    first, cursor = listed(limit=2)
    assert first == [ids[2], ids[1]]
    assert re.fullmatch(r"pc1_[\w-]+\.[\w-]+", cursor)
    assert listed(limit=2, cursor=cursor) == ([ids[0]], None)
    assert listed(limit=10**30, state="Creating,failed") == (ids[::-1], None)
    assert listed(state="failed") == listed(name="other") == listed(metadata="set=' OR true --") == ([], None)
    assert [info.id for info in organization.client.list(metadata={"odd": False, "n": 2})] == [ids[2]]


def test_another_organization_sees_nothing(server):
    accepted = create(server, {"Idempotency-Key": "shared"}).json()
    path = f"/v1/sandboxes/{accepted['sandbox_id']}"
    mine = server.client.connect(accepted["sandbox_id"])
    process = f"{path}/processes/{mine.start(['sleep', '3600']).id}"
    calls = [
        ("GET", path, None),
        ("GET", f"/v1/operations/{accepted['operation_id']}", None),
        ("POST", f"{path}/commands", {"command": ["true"]}),
        ("GET", f"{path}/processes", None),
        ("GET", process, None),
        ("POST", f"{process}:attach", None),
        ("POST", f"{process}:signal", {"signal": 18}),
        ("POST", f"{process}:kill", None),
        ("DELETE", path, None),
    ]
    with server.http_with(server.key_for("strangers")) as stranger:
        assert stranger.get("/v1/sandboxes").json()["data"] == []
        replay = stranger.post(
            "/v1/sandboxes", json={"template": "base"}, headers={"Idempotency-Key": "shared"}
        )
        assert replay.json()["sandbox_id"] != mine.id
        stranger.delete(f"/v1/sandboxes/{replay.json()['sandbox_id']}", headers=WAIT)
        for method, url, body in calls:
            assert refusal(stranger.request(method, url, json=body)) == (404, "not_found", None)
    assert len(mine.processes()) == 1
    assert all(server.http.request(method, url, json=body).is_success for method, url, body in calls)


def test_keys_and_tokens_are_stored_only_as_hashes(server, sandbox):
    command = server.http.post(f"/v1/sandboxes/{sandbox.id}/commands", json={"command": ["true"]}).json()
    stored = str(
        [server.sql(f"SELECT t::text FROM {table} t") for table in ("api_keys", "attachment_tokens")]
    )
    for secret in (server.api_key, command["attach"]["token"]):
        assert secret[4:] not in stored + server.logs()
        assert secret.encode().hex() not in stored
