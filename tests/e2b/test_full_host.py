"""A full host and a used-up quota answer as E2B's concurrency limit does."""

import pytest

from tests.harness.api import queue_create


@pytest.mark.parametrize("quota", [{}, {"sandboxes": 1}, {"vcpu": 1}])
def test_a_create_is_told_to_wait_for_a_slot_and_leaves_no_sandbox(organization, quota):
    waiting = queue_create(organization.http, resources={"vcpu": 1}).json()["sandbox_id"]
    organization.limit(**quota)
    answer = organization.http.post("/v2/sandboxes", json={"templateID": "base"})
    assert (answer.status_code, answer.json()["code"], answer.headers["should-retry"]) == (429, 429, "false")
    assert "maximum number of concurrent" in answer.json()["message"]
    assert ("quota" in answer.json()["message"]) == bool(quota)
    assert [info.id for info in organization.client.list()] == [waiting]


def test_a_storage_quota_is_not_a_limit_that_waiting_lifts(organization):
    organization.limit(storage_mib=1)
    answer = organization.http.post("/v2/sandboxes", json={"templateID": "base"})
    assert (answer.status_code, "concurrent" in answer.json()["message"]) == (429, False)
