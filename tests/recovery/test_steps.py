"""A crash at each step of each operation."""

import itertools
from functools import partial

import pytest

from tests.harness.requests import delete_all, request, run
from tests.harness.waiting import eventually

pytestmark = pytest.mark.timeout(1200)

CASES = [
    *itertools.product(["create", "suspend", "wake", "fork", "delete", "stop", "update"], ["api", "worker"]),
    *itertools.product(["suspend", "wake"], ["gateway", "postgres"]),
    ("rollback", "worker"),
    ("create", "postgres"),
]
IN_CI = {
    ("create", "api"),
    ("suspend", "api"),
    ("wake", "worker"),
    ("delete", "worker"),
}


def reaches_the_gateway(server, sandbox_id):
    run(server, sandbox_id, "getent hosts denied.test")
    return server.client.egress_events(sandbox_id)


@pytest.mark.parametrize(
    ("action", "victim"),
    [
        pytest.param(*case, marks=pytest.mark.slow if case in IN_CI else pytest.mark.exhaustive)
        for case in CASES
    ],
)
def test_the_operation_succeeds_all_the_same(crashes, action, victim):
    server, steps = crashes.server, []
    # The retry of a create that the database lost may come before the first machine has been removed.
    crashes.most_machines = (
        2 if action in ("fork", "update") or (action, victim) == ("create", "postgres") else 1
    )
    crashes.allows_paused_copy = action == "update"
    for nth in itertools.count(1):
        sandbox_id, body = None, None
        if action != "create":
            sandbox_id = request(server, None, "create")["sandbox_id"]
            run(server, sandbox_id, f"echo {nth} | tee /dev/shm/value >/value; sleep 1000 >/dev/null 2>&1 &")
        if action == "wake":
            request(server, sandbox_id, "suspend")
        if action == "rollback":
            body = {"snapshot_name": request(server, sandbox_id, "checkpoint")["snapshot_id"]}
            run(server, sandbox_id, "rm /value")
        if action == "update":
            body = {"resources": {"memory_mib": 512}}

        with crashes.at(nth, victim):
            done = request(server, sandbox_id, action, body)
        assert done["operation"]["state"] == "succeeded", (crashes.crashed_at, done)

        if action == "suspend":
            eventually(lambda: not server.cgroup.children(), "its machine to go")
            server.empty_cache()
            assert request(server, sandbox_id, "wake")["operation"]["state"] == "succeeded"
        if action == "stop":
            eventually(lambda: not server.cgroup.children(), "its machine to go")
            server.empty_cache()
            assert request(server, sandbox_id, "start")["operation"]["state"] == "succeeded"
        if action == "update":
            assert "524288 kB" in run(server, sandbox_id, "grep MemTotal /proc/meminfo"), crashes.crashed_at
            assert server.client.connect(sandbox_id).info().effective_resources["memory_mib"] == 512
        expected = {"create": ["0"], "stop": [str(nth), "0"]}.get(action, [str(nth), str(nth), "1"])
        survivors = [] if action == "delete" else [done["sandbox_id"], *done.get("sandbox_ids", ())]
        for each in survivors:
            said = run(server, each, "cat /dev/shm/value /value; pgrep -c sleep")
            assert said.split() == expected, crashes.crashed_at
            eventually(partial(reaches_the_gateway, server, each), "its network")
        assert {info.id for info in server.client.list()} == set(survivors)
        delete_all(server)
        if not crashes.crashed_at:
            break
        steps.append(crashes.crashed_at)
    assert len(steps) >= 2, steps
