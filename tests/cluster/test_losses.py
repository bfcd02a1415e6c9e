"""A host that restarts, leaves, or is cut off."""

import os
import time
from contextlib import ExitStack

import pytest

from space.model.errors import CapacityUnavailable, Conflict, SpaceError
from tests.harness.counter import Counter
from tests.harness.waiting import eventually

pytestmark = pytest.mark.slow


def is_frozen(cgroup):
    if cgroup.is_v2:
        return "frozen 1" in (cgroup.paths["pids"] / "cgroup.events").read_text()
    return (cgroup.paths["freezer"] / "freezer.state").read_text() == "FROZEN\n"


def test_each_service_of_a_node_restarts_under_an_open_stream(cluster):
    sandbox = cluster.create("far")
    counter, http = Counter(sandbox), cluster.local.http
    for service in ("relay", "worker", "gateway"):
        cluster.far.kill(service)
        # A new service can take longer to start than the SDK goes on trying.
        eventually(lambda: http.get(f"/v1/sandboxes/{sandbox.id}/processes").is_success, "the node")
        counter.assert_counts_on(sandbox)


def test_a_host_that_is_cut_off_freezes_first_and_gets_back_only_what_has_not_moved(cluster):
    cluster.client.volumes.create("written", size_mib=64)
    moved, kept = cluster.create("far"), cluster.create("far")
    deleted = cluster.create("far", volumes={"/data": "written"})
    moved.run("echo before >/tmp/note").check()
    snapshot = moved.checkpoint()
    moved.run("echo after >/tmp/note").check()
    counter = Counter(kept)
    counter.process.detach()
    cgroups = [cluster.far.machine(each)[1] for each in (moved, kept, deleted)]
    # Not even a worker that hangs may keep them running.
    with ExitStack() as partition:
        with cluster.far.stopped("worker"):
            partition.enter_context(cluster.partitioned())
            eventually(lambda: cluster.local.sql("SELECT FROM nodes WHERE is_lost"), "the loss")
            assert all(map(is_frozen, cgroups))
        eventually(lambda: moved.info().state == "stopped", "the report")
        assert "its node, far, was lost" in moved.info().failure
        with pytest.raises(Conflict, match="was lost"):
            moved.run("true")
        with pytest.raises(Conflict, match="start it first"):
            kept.wake()
        cluster.client.nodes.cordon("local")
        with pytest.raises(CapacityUnavailable):  # And its frozen machine is not given up for nothing.
            kept.start_from_disk()
        cluster.client.nodes.uncordon("local")
        with pytest.raises(SpaceError, match="its node, far, is lost"):
            deleted.delete()
        cluster.client.volumes.release("written")
        moved.wake()
        assert (moved.info().node, moved.run("cat /tmp/note").stdout) == ("local", "before\n")
        deleted.delete()
        time.sleep(6)  # Longer than a guest may be silent.
    eventually(lambda: kept.info().state == "running", "the sandbox to come back with its node")
    assert [bool(cgroup.pids()) for cgroup in cgroups] == [False, True, False]
    assert counter.id in [process.id for process in kept.processes()]
    assert abs(float(kept.run("date +%s.%N").stdout) - time.time()) < 5
    cluster.client.delete_snapshot(snapshot)


def test_a_host_suspends_its_sandboxes_as_it_goes_down_and_is_unfit_with_other_settings(cluster):
    sandbox = cluster.create("far")
    counter = Counter(sandbox)
    holder = cluster.create("far")
    holder.run("exec 3>/tmp/held; rm /tmp/held; sleep 1000 >/dev/null 2>&1 &").check()
    loses_processes = not os.environ.get("SPACE_GVISOR_DIR")
    said = cluster.far.down().stderr
    assert (f"{holder.id}: the files were saved, and not the processes" in said) == loses_processes
    assert sandbox.id not in said
    assert sandbox.info().state == "suspended"
    counter.assert_counts_on(sandbox)
    assert sandbox.info().node == "local"

    cluster.far.configure(egress_private_cidr="10.0.0.0/8")
    cluster.start_far()
    cluster.wait_state("far", "unfit")
    assert "egress_private_cidr" in cluster.local.cli("admin", "nodes", "list").stdout
    assert {cluster.client.create().info().node for _ in range(4)} == {"local"}
    cluster.far.down()
    del cluster.far.env["SPACE_EGRESS_PRIVATE_CIDR"]
    cluster.start_far("--join", cluster.directory / "invitation")


def test_sandboxes_outlast_a_rotation_and_the_revocation_of_their_nodes(cluster):
    def admin(*arguments, check=True):
        return cluster.local.cli("admin", *arguments, check=check)

    def listed(what):
        return cluster.local.http.get(f"/v1/cluster-{what}").json()["data"]

    sandboxes = [cluster.create(node) for node in ("local", "far")]
    counters = [Counter(sandbox) for sandbox in sandboxes]
    new = admin("authorities", "add").stdout.strip()
    for each in listed("certificates"):
        if each["role"] == "data-plane":  # Of earlier tests.
            cluster.local.http.post(f"/v1/cluster-certificates/{each['id']}:revoke").raise_for_status()
    eventually(
        lambda: cluster.local.http.post("/v1/cluster-authorities:retire", json={}).is_success, "the nodes"
    )
    assert [each["state"] for each in listed("authorities")] == ["retired", "signing"]
    assert {each["authority"] for each in listed("certificates") if each["state"] == "valid"} == {new}
    assert "only one authority" in admin("authorities", "retire", "--force", check=False).stderr
    for sandbox, counter in zip(sandboxes, counters, strict=True):
        counter.assert_counts_on(sandbox)
        counter.process.detach()

    for node in ("local", "FAR"):
        admin("certificates", "revoke", node)
    for node in ("local", "far"):
        cluster.wait_state(node, "lost")
    assert "revoked" in admin("certificates", "list").stdout
    assert "has been revoked; its holder needs a new invitation" in cluster.far.logs()
    (invitation := cluster.directory / "another").write_text(admin("nodes", "invite", "far").stdout)
    cluster.start_far("--join", invitation)
    cluster.local.cli("up", "--detach")
    for sandbox, counter in zip(sandboxes, counters, strict=True):
        eventually(lambda: sandbox.info().state == "running", "the sandbox to thaw")  # noqa: B023
        assert counter.id in [process.id for process in sandbox.processes()]
