import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from space import QuotaExceeded
from space.model.tenancy import RateLimit
from tests.harness.api import queue_create
from tests.harness.http import refusal
from tests.harness.waiting import eventually

SMALL = {"vcpu": 1, "memory_mib": 256, "disk_mib": 1024}


def at_once(request, values):
    with ThreadPoolExecutor(len(values)) as threads:
        return list(threads.map(request, values))


@pytest.mark.parametrize("quota", [{"sandboxes": 2}, {"vcpu": 2}, {"memory_mib": 600}, {"storage_mib": 3000}])
def test_a_quota_holds_under_concurrent_creates(organization, quota):
    organization.limit(**quota)
    answers = at_once(lambda _: queue_create(organization.http, resources=SMALL), range(24))
    assert sorted(answer.status_code for answer in answers) == [202] * 2 + [429] * 22
    refused = max(answers, key=lambda answer: answer.status_code)
    assert refusal(refused)[1] == "quota_exceeded"
    assert (refused.json()["retryable"], refused.headers.get("retry-after")) == (False, None)
    assert f"quota for {next(iter(quota))}" in refused.text
    assert organization.usage() == {"sandboxes": 2, "vcpu": 2, "memory_mib": 512, "storage_mib": 2048}


def test_every_way_to_a_machine_counts(tenant):
    first, second = tenant.client.create_many(2, **SMALL)
    assert tenant.usage() == {"sandboxes": 2, "vcpu": 2, "memory_mib": 512, "storage_mib": 2048}
    tenant.limit(vcpu=1)
    first.pause()
    first.wake()  # It has kept its machine, so it takes nothing more.
    for sandbox in (first, second):
        sandbox.suspend()
    assert tenant.usage()["vcpu"] == 0
    wakes = at_once(lambda each: tenant.http.post(f"/v1/sandboxes/{each.id}:wake"), [first, second])
    assert sorted(answer.status_code for answer in wakes) == [202, 429]
    awake, asleep = (first, second) if wakes[0].is_success else (second, first)

    asleep.set_timeout("1h")  # From now on a command would wake it.
    for attempt in (awake.fork, lambda: asleep.run("true"), lambda: tenant.client.create_many(2)):
        with pytest.raises(QuotaExceeded, match="vcpu is 1"):
            attempt()
    assert tenant.http.post(f"/v1/sandboxes/{asleep.id}:start").status_code == 429
    assert tenant.http.post("/v2/sandboxes", json={"templateID": "base"}).status_code == 429
    assert len(tenant.client.list()) == 2
    awake.delete()
    assert asleep.run("echo room").stdout == "room\n"


def test_a_resize_counts_and_a_stop_frees(tenant):
    sandbox = tenant.client.create(memory_mib=512)
    tenant.limit(memory_mib=600)
    with pytest.raises(QuotaExceeded, match="memory_mib is 600, and this would make 1024"):
        sandbox.resize(memory_mib=1024)
    larger = sandbox.checkpoint()
    sandbox.stop()
    assert tenant.usage()["memory_mib"] == 0
    tenant.limit(memory_mib=300)
    with pytest.raises(QuotaExceeded, match="would make 512"):
        sandbox.start_from_disk()
    sandbox.resize(memory_mib=256)
    sandbox.start_from_disk()
    assert tenant.usage()["memory_mib"] == 256
    with pytest.raises(QuotaExceeded, match="would make 512"):
        sandbox.rollback(larger)


def test_storage_counts_volumes_and_snapshots_and_never_refuses_a_suspend(tenant):
    tenant.limit(storage_mib=1100)
    sandbox = tenant.client.create(memory_mib=256, disk_mib=1024)
    tenant.client.volumes.create("data", size_mib=64)
    volumes = tenant.client.volumes
    for attempt in (
        sandbox.checkpoint,
        lambda: volumes.grow("data", size_mib=128),
        lambda: volumes.create("more", size_mib=16),
    ):
        with pytest.raises(QuotaExceeded, match="storage_mib"):
            attempt()
    tenant.limit(storage_mib=None)
    sandbox.checkpoint()
    assert tenant.usage()["storage_mib"] > 1024 + 64
    tenant.limit(storage_mib=0)
    sandbox.suspend()
    sandbox.wake()


def test_checkpoints_that_wait_their_turn_count_in_full(tenant):
    tenant.limit(storage_mib=2500)
    sandbox = tenant.client.create(memory_mib=256, disk_mib=1024)
    sandbox.run("head -c 300M /dev/urandom >/root/data").check()
    at_once(lambda _: tenant.http.post(f"/v1/sandboxes/{sandbox.id}:checkpoint"), range(6))
    assert 1024 + 300 < tenant.usage()["storage_mib"] <= 2500


def test_a_refusal_says_when_the_sandbox_was_spaces_own(api, organization):
    volume = organization.http.post("/volumes", json={"name": "data"}).json()
    organization.limit(sandboxes=0, storage_mib=0)
    with api.http_with(volume["token"]) as holder:
        assert (
            "a volume that is not mounted"
            in holder.get(f"/volumecontent/{volume['volumeID']}/dir?path=/").text
        )
    with pytest.raises(QuotaExceeded):
        organization.client.templates.tag("base", "mine")


def test_usage_counts_the_time_with_a_machine_and_outlives_the_sandbox(server, tenant):
    sandbox = tenant.client.create(vcpu=2, memory_mib=256)
    for step in (sandbox.pause, sandbox.suspend, sandbox.wake, sandbox.delete):
        step()
    spans = server.sql(
        "SELECT began_at FROM usage_spans WHERE sandbox_id = $1 AND ended_at < now()", sandbox.id
    )
    assert len(spans) == 2
    for (began_at,), hour in zip(spans, (1, 5), strict=True):
        server.sql(
            """
            UPDATE usage_spans SET began_at = timestamptz '2020-01-01Z' + $3 * interval '1 hour',
                ended_at = timestamptz '2020-01-01Z' + ($3 + 1) * interval '1 hour'
            WHERE (sandbox_id, began_at) = ($1, $2)
            """,
            sandbox.id,
            began_at,
            hour,
        )
    period = {"since": "2020-01-01", "until": "2020-01-01T06:30:00+01:00"}
    totals = {"running_seconds": 5400, "vcpu_seconds": 2 * 5400, "memory_mib_seconds": 256 * 5400}
    assert tenant.http.get("/v1/usage", params=period).json()["totals"] == totals
    listed = tenant.http.get("/v1/usage/sandboxes", params=period | {"sandbox_id": sandbox.id}).json()["data"]
    assert listed == [totals | {"sandbox_id": sandbox.id}]
    assert tenant.http.get("/v1/usage").json()["totals"]["running_seconds"] == 0
    assert refusal(tenant.http.get("/v1/usage?since=2021-01-01&until=2020-01-01"))[2] == "since"

    assert server.http.post("/v1/garbage:collect").json()["records"] >= 2
    assert tenant.http.get("/v1/usage/sandboxes", params=period).json()["data"] == []


def test_a_flood_is_told_when_to_come_back_and_slows_nobody_else(api, organization):
    organization.limit(requests_per_second=1)
    for path in ("/v1/sandboxes", "/v2/sandboxes"):
        answers = (organization.http.get(path) for _ in range(200))
        assert next(answer for answer in answers if answer.status_code == 429).headers["retry-after"] == "1"
    assert {api.http.get("/v1/sandboxes").status_code for _ in range(20)} == {200}
    assert organization.client.list() == []  # The SDK waits, and tries again.


def test_a_rate_allows_a_burst_and_then_its_pace():
    limit = RateLimit()
    assert [limit.take(2, 100) for _ in range(5)] == [0, 0, 0, 0, 0.5]
    assert [limit.take(2, 100.5) for _ in range(2)] == [0, 0.5]
    assert [limit.take(2, 1000) for _ in range(5)] == [0, 0, 0, 0, 0.5]
    assert limit.take(1, 1000) == 1


def test_two_api_servers_count_one_rate(api, organization):
    def waits_longer_than_a_second():
        """At one request a second, a server that counted alone would never ask for that."""
        answers = [http.get("/v1/sandboxes") for http in (organization.http, second)]
        return any(int(answer.headers.get("retry-after", 0)) > 1 for answer in answers)

    organization.limit(requests_per_second=1)
    with api.replica() as replica, replica.http_with(organization.admin["key"]) as second:
        eventually(waits_longer_than_a_second, "each server to count the other's requests")
        assert {replica.http.get("/v1/sandboxes").status_code for _ in range(5)} == {200}
        assert "Traceback" not in replica.logs()


@pytest.mark.parametrize("servers", [1, 2, 5])
@pytest.mark.parametrize("seed", range(3))
def test_servers_that_report_to_each_other_stay_within_the_stated_error(servers, seed):
    rng, rate, report_every_s, length_s = random.Random(seed), 20, 0.1, 100
    limits, due = [RateLimit() for _ in range(servers)], {}
    now_s = empty_at_s = passed = 0
    while (now_s := now_s + rng.expovariate(10 * rate)) < length_s:
        for limit in [limit for limit, at_s in due.items() if at_s <= now_s]:
            spent = limit.report(due.pop(limit))
            empty_at_s = max(empty_at_s, now_s - spent.age_s) + spent.cost_s
            limit.learn(empty_at_s - now_s, now_s)
        if not (limit := rng.choice(limits)).take(rate, now_s):
            passed += 1
            due.setdefault(limit, now_s + report_every_s)
        assert passed <= rate * (now_s + servers * (RateLimit.BURST_S + report_every_s))
    assert passed >= rate * length_s


def test_a_quota_below_current_use_is_set_with_a_warning(api, organization):
    assert queue_create(organization.http, resources=SMALL).status_code == 202
    done = api.cli("admin", "orgs", "set", organization.name, "--vcpu", "1", "--memory", "255")
    assert done.returncode == 0
    [warning] = done.stderr.splitlines()
    assert "memory_mib is now 255, and 256 are in use" in warning


def test_organizations_are_searched_and_listed_with_their_use_on_request(api, organization):
    def listed(**query):
        return [each["in_use"] for each in api.http.get("/v1/organizations", params=query).json()["data"]]

    assert queue_create(organization.http, resources=SMALL).status_code == 202
    assert listed(name_contains=organization.name[1:].upper()) == [None]
    assert listed(name_contains=organization.name, include_usage=True) == [organization.usage()]
    assert listed(name_contains="%") == []
