"""The chart, installed on two real nodes."""

import asyncio
import base64
import json
import os
import subprocess

import pytest

from space import Client, policy
from space.control.scheduler.kubernetes.client import Kubernetes
from space.host.postgres import installed_versions
from space.model.errors import CapacityUnavailable, SpaceError
from space.rpc.cluster.controller import Enrol, calling_controller
from space.rpc.cluster.identity import ClusterCredentials, ClusterIdentity, new_pair
from space.settings import Settings
from space.worker.machines.memory_guard import MARGIN_BYTES
from tests.harness.counter import Counter
from tests.harness.kubernetes import installation
from tests.harness.kubernetes.cluster import RELEASE, SANDBOXES
from tests.harness.postgres import PASSWORD
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually

pytestmark = pytest.mark.kubernetes


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    settings = {"pool_size": 1, "pools": [{"template": "app", "size": 1}], "node_lease_s": 20}
    with installation.running(tmp_path_factory.mktemp("kubernetes"), **settings) as made:
        yield made


@pytest.fixture
def lab(installed):
    yield installed
    print(report := installed.cluster.report())
    installed.wait_ready()
    for info in installed.client.list():
        installed.client.connect(info.id).delete()
    eventually(lambda: not installed.pods("id"), "the sandboxes' Pods to go")
    assert "Traceback" not in report


def test_a_create_claims_a_warm_pod_whose_cgroup_and_network_the_sandbox_then_has(lab):
    warm = lab.wait_warm()
    sandbox, start = lab.create(network_policy=policy(["allowed.test"]))
    pod = lab.pod_of(sandbox)
    assert (start, pod["metadata"]["uid"]) == ("pool", warm["metadata"]["uid"])
    assert sandbox.info().node == pod["spec"]["nodeName"]
    assert sandbox.run("echo $((6 * 7))").stdout == "42\n"
    assert lab.machine_file(pod, "memory", "cgroup.procs")
    [limit] = lab.machine_file(pod, "memory", "memory.limit_in_bytes")
    requested_mib = int(pod["spec"]["containers"][0]["resources"]["requests"]["memory"].removesuffix("Mi"))
    assert 0 < requested_mib - (int(limit) - MARGIN_BYTES) / 2**20 < 64

    assert sandbox.run("curl -fsS http://allowed.test/allowed").exit_code == 0
    assert sandbox.run("curl -fsS http://denied.test/denied").exit_code != 0
    assert [(seen["path"], seen["source"]) for seen in lab.cluster.seen()] == [
        ("/allowed", pod["status"]["podIP"])
    ]
    assert {(event.name, event.decision) for event in sandbox.egress_events()} == {
        ("allowed.test", "allow"),
        ("denied.test", "deny"),
    }
    assert lab.wait_warm()["metadata"]["uid"] != warm["metadata"]["uid"]


def test_creates_beyond_the_pool_get_pods_of_their_own_until_the_quota_is_used(lab):
    lab.wait_warm()
    sandboxes = lab.client.create_many(3)
    assert len({lab.pod_of(sandbox)["metadata"]["uid"] for sandbox in sandboxes}) == 3
    assert [sandbox.run("echo up").stdout for sandbox in sandboxes] == ["up\n"] * 3
    quota = ("quota", "full", f"--namespace={SANDBOXES}")
    lab.cluster.kubectl("create", *quota, "--hard=pods=3")
    try:
        eventually(lambda: lab.cluster.get(*quota).get("status", {}).get("used"), "the quota")
        with pytest.raises(CapacityUnavailable, match="exceeded quota"):
            lab.client.create(memory_mib=256, queue_timeout=0)
    finally:
        lab.cluster.kubectl("delete", *quota)


def test_a_pool_follows_its_tag(lab, tmp_path):
    def pools():
        return {pod["metadata"]["labels"]["space-sandbox/pool"] for pod in lab.pods("warmed-by")}

    lab.wait_warm()
    [default] = pools()
    (tmp_path / "Dockerfile").write_text("FROM base\nENV VERSION=2\n")
    lab.client.templates.build("app", tmp_path)
    eventually(lambda: len(pools()) == 2, "the tag's pool")
    sandbox, start = lab.create(template="app")
    assert (start, sandbox.run("echo $VERSION").stdout) == ("pool", "2\n")
    lab.client.templates.tag("base", "app")
    eventually(
        lambda: {pod["metadata"]["labels"]["space-sandbox/pool"] for pod in lab.pods("pool")} == {default},
        "it to go",
    )


def test_only_a_workers_token_joins_a_node(lab):
    secret = lab.cluster.get("secret", "space-node")["data"]["invitation"]
    identity = ClusterIdentity(ClusterCredentials(**json.loads(base64.b64decode(secret))))

    async def enrol(token):
        async with calling_controller(identity, identity.credentials.controllers) as controller:
            await controller.call(Enrol(new_pair()[1], token))

    def token(account, audience):
        return lab.cluster.kubectl("create", "token", account, f"--audience={audience}").strip()

    for refused, words in (
        (None, "shows its Pod's token"),
        (token("space-api", "space"), "not a worker's"),
        (token("space-worker", "another"), "not a worker's"),
        (token("space-worker", "space"), "names no node"),
    ):
        with pytest.raises(SpaceError, match=words):
            asyncio.run(enrol(refused))


def test_a_sandbox_suspends_on_one_node_and_wakes_on_the_other_and_a_drain_brings_it_back(lab):
    sandbox = lab.client.create()
    counter, first = Counter(sandbox), sandbox.info().node
    sandbox.suspend()
    eventually(lambda: not lab.pods("id"), "its Pod to go")
    with lab.cordoned(first):
        sandbox.wake()
    second = sandbox.info().node
    assert second == lab.other(first)
    counter.assert_counts_on(sandbox)

    with lab.cordoned(second):
        usual = ("--ignore-daemonsets", "--delete-emptydir-data", f"--timeout={WAIT_TIMEOUT_S}s")
        lab.cluster.kubectl("drain", second, *usual)
        lab.cluster.kubectl("rollout", "status", "deployment/space-api")
        eventually(lambda: sandbox.info().state == "suspended", "the suspension")
        counter.assert_counts_on(sandbox)
    assert sandbox.info().node == first


def test_a_pod_is_owned_by_its_namespace_and_one_with_no_owner_is_adopted(lab):
    def owners():
        found = lab.pod_of(sandbox)["metadata"].get("ownerReferences", ())
        return [(each["kind"], each["uid"], each["controller"]) for each in found]

    sandbox = lab.client.create(memory_mib=256)
    expected = [("Namespace", lab.cluster.get("namespace", SANDBOXES)["metadata"]["uid"], True)]
    assert owners() == expected
    pod = ("pod", lab.pod_of(sandbox)["metadata"]["name"], f"--namespace={SANDBOXES}")
    orphan = ("--type=merge", '--patch={"metadata": {"ownerReferences": null}}', "--output=json")
    assert "ownerReferences" not in json.loads(lab.cluster.kubectl("patch", *pod, *orphan))["metadata"]
    assert eventually(owners, "its adoption") == expected


def test_a_quiet_watch_gets_a_bookmark(lab, monkeypatch):
    async def bookmarks():
        async with Kubernetes.open(Settings(kubernetes_namespace="default")) as kubernetes:
            _, version = await kubernetes.every_pod()
            # One comes only if some Pod changes meanwhile: here, one that is not watched.
            annotate = ("annotate", "--overwrite", "pod", worker, f"seen={version}")
            asyncio.get_running_loop().call_later(1, lab.cluster.kubectl, *annotate)
            changes = [change async for change in kubernetes.changes(version, 6)]
            return [change for change in changes if not change.pod and int(change.version) > int(version)]

    worker = lab.cluster.pods("worker")[0]["metadata"]["name"]
    monkeypatch.setenv("KUBECONFIG", str(lab.cluster.directory / "kubeconfig"))
    eventually(lambda: asyncio.run(bookmarks()), "a bookmark")


def test_an_upgrade_to_a_new_database_url_replaces_the_apis_and_no_sandbox(lab):
    def uids(component):
        return {pod["metadata"]["uid"] for pod in lab.cluster.pods(component)}

    def sql(statement):
        psql = [max(installed_versions().items())[1] / "psql", "-At", url, "--command", statement]
        return subprocess.check_output(psql, text=True).strip()

    sandbox = lab.client.create()
    counter, pod, apis, workers = Counter(sandbox), lab.pod_of(sandbox), uids("api"), uids("worker")
    url = lab.cluster.database_url
    sql("CREATE ROLE renewed LOGIN SUPERUSER PASSWORD 'renewed'")
    url = url.replace(f"space:{PASSWORD}", "renewed:renewed")
    sql("ALTER ROLE space NOLOGIN")  # So the migration can pass only with the new URL.
    values = json.loads(lab.cluster.helm("get", "values", RELEASE, "--output=json"))
    lab.cluster.install(**values | {"database": {"url": url}})
    eventually(lambda: apis.isdisjoint(uids("api")), "the old apis to go")
    assert sql("SELECT DISTINCT usename FROM pg_stat_activity WHERE client_port IS NOT NULL") == "renewed"
    assert not lab.cluster.kubectl("get", "secret", "space-migrate", "--ignore-not-found")
    counter.assert_counts_on(sandbox)
    assert (lab.pod_of(sandbox)["metadata"]["uid"], uids("worker")) == (pod["metadata"]["uid"], workers)


def test_a_killed_worker_pod_costs_no_sandbox(lab):
    sandbox = lab.client.create(network_policy=policy(["allowed.test"]))
    counter, node = Counter(sandbox), sandbox.info().node
    lab.cluster.kubectl("delete", "pod", worker := lab.pod_on("worker", node), "--grace-period=1")
    eventually(
        lambda: lab.states()[node] == "ready" and lab.pod_on("worker", node) != worker, "the next worker"
    )
    eventually(lambda: sandbox.info().state == "running", "the sandbox")
    counter.assert_counts_on(sandbox)
    eventually(lambda: sandbox.run("curl -fsS http://allowed.test/").exit_code == 0, "its network")
    sandbox.suspend()
    sandbox.wake()
    counter.assert_counts_on(sandbox)


def test_an_operation_outlives_the_api_pod_that_was_carrying_it_out(lab):
    sandbox, note = lab.client.create(), os.urandom(8).hex()
    sandbox.run(f"head -c 100M /dev/urandom >/dev/shm/bulk; echo {note} >/dev/shm/note").check()
    api, other = lab.cluster.pods("api")
    container = api["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    url = f"http://{api['status']['podIP']}:8080/v1/sandboxes/{sandbox.id}:suspend"
    accepted = lab.http.post(url, headers={"Prefer": "respond-async"}).json()
    kill = ("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=KILL", container)
    lab.cluster.on_node(api["spec"]["nodeName"], *kill)
    seen = lab.http.get(f"http://{other['status']['podIP']}:8080/v1/sandboxes/{sandbox.id}").json()
    assert (accepted["status"], seen["state"]) == ("suspending", "suspending")
    lab.cluster.kubectl("delete", "pod", api["metadata"]["name"], "--grace-period=1")
    eventually(lambda: sandbox.info().state == "suspended", "the other api to finish it")
    sandbox.wake()
    assert sandbox.run("cat /dev/shm/note").stdout.strip() == note


def test_a_pod_that_is_killed_outright_leaves_its_files(lab):
    sandbox = lab.client.create()
    sandbox.run("echo saved >/note; sync").check()
    pod = lab.pod_of(sandbox)
    lab.cluster.kubectl("delete", "pod", pod["metadata"]["name"], f"--namespace={SANDBOXES}", "--force")
    eventually(lambda: sandbox.info().state in ("stopped", "suspended"), "its end")
    assert sandbox.start_from_disk() in ("own", "snapshot")
    assert sandbox.run("cat /note").stdout == "saved\n"


def test_a_partitioned_node_freezes_its_sandbox_before_it_wakes_elsewhere(lab):
    sandbox = lab.client.create()
    sandbox.run("echo before >/dev/shm/note").check()
    sandbox.checkpoint()
    sandbox.run("echo after >/dev/shm/note").check()
    pod, node = lab.pod_of(sandbox), sandbox.info().node
    # No api may be on it, since their Service would take a minute to drop that one.
    with lab.cordoned(node):
        apis = lab.cluster.pods("api")
        for api in (api for api in apis if api["spec"]["nodeName"] == node):
            lab.cluster.kubectl("delete", "pod", api["metadata"]["name"])
        lab.cluster.kubectl("rollout", "status", "deployment/space-api")
    lab.wait_ready()
    with Client(lab.cluster.api_url, lab.cluster.api_key()) as client:
        sandbox = client.connect(sandbox.id)
        lab.cluster.cut(node)
        try:
            eventually(lambda: sandbox.info().state == "stopped", "the loss")
            assert lab.machine_file(pod, "freezer", "freezer.state") == ["FROZEN"]
            assert f"its node, {node}, was lost" in sandbox.info().failure
            sandbox.wake()
            assert (sandbox.info().node, sandbox.run("cat /dev/shm/note").stdout) == (
                lab.other(node),
                "before\n",
            )
            assert lab.machine_file(pod, "freezer", "freezer.state") == ["FROZEN"]
        finally:
            lab.cluster.restore(node)
        eventually(lambda: not lab.machine_file(pod, "freezer", "freezer.state"), "the old copy to go")
        assert sandbox.run("echo on").stdout == "on\n"
