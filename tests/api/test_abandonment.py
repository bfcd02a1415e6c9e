"""A client that leaves while its create waits for room."""

import json
import os
import subprocess
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.harness.server import SPACE
from tests.harness.waiting import eventually


def leave_waiting(api, organization, case, path, fields, **headers):
    """Returns the ids of the new sandboxes that were seen to wait."""

    def find_queued():
        listed = organization.http.get("/v1/sandboxes", params={"metadata": f"case={case}"}).json()["data"]
        return [each["id"] for each in listed if each["conditions"][-1]["condition_type"] == "queued"]

    headers |= {
        "Authorization": f"Bearer {organization.admin['key']}",
        "Content-Type": "application/json",
        "Prefer": "wait=300",
    }
    body = json.dumps({"template": "base", "queue_timeout": "1h", "metadata": {"case": case}, **fields})
    with closing(HTTPConnection(api.url.removeprefix("http://"))) as connection:
        connection.request("POST", path, body, headers)
        return eventually(find_queued, "the wait")


@pytest.mark.parametrize(
    ("path", "fields"), [("/v1/sandboxes", {}), ("/v1/sandboxes:batch_create", {"count": 2})]
)
def test_only_a_sandbox_whose_id_a_repeat_would_give_stays(api, organization, path, fields):
    [kept] = leave_waiting(api, organization, "kept", "/v1/sandboxes", {}, **{"Idempotency-Key": "kept"})
    leave_waiting(api, organization, "left", path, fields)
    eventually(lambda: [info.id for info in organization.client.list()] == [kept], "the others to go")


def test_a_terminated_command_leaves_no_sandbox(api, organization, tmp_path):
    env = {"SPACE_API_URL": api.url, "SPACE_API_KEY": organization.admin["key"], "HOME": str(tmp_path)}
    argv = [*SPACE, "create", "--queue", "1h"]
    with subprocess.Popen(argv, env=os.environ | env, stderr=subprocess.PIPE, text=True) as creating:
        said = creating.stderr.readline()
        creating.terminate()
    assert said.startswith("space: waiting for room: ")
    eventually(lambda: not organization.client.list(), "the sandbox to go")
