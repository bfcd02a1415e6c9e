"""Idle policies and lifetimes. They wait for real time, so each test watches several sandboxes at once."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from space import Conflict
from space.control.controllers.idle import IdleController
from space.model.idle import ActivitySource, IdleAction, IdlePolicy
from space.model.lifecycle import State
from space.model.memory import PressureEffect
from tests.harness.waiting import eventually


@pytest.fixture
def create(server):
    return lambda **options: server.client.create(memory_mib=256, **options)


def state_of(server, sandbox):
    return server.http.get(f"/v1/sandboxes/{sandbox.id}").json().get("state", "deleted")


def wait_state(server, sandbox, state):
    eventually(lambda: state_of(server, sandbox) == state, f"it to be {state}")


def was_ever_suspended(server, sandbox):
    events = server.http.get(f"/v1/sandboxes/{sandbox.id}/lifecycle-events").json()["data"]
    return "sandbox.suspending" in [event["event_type"] for event in events]


def test_by_default_it_is_suspended_after_six_hours_and_not_woken(server, create):
    sandbox = create()
    body = server.http.get(f"/v1/sandboxes/{sandbox.id}").json()
    assert (body["idle_timeout"], body["idle_action"]) == ("21600s", "suspend")
    assert abs(sandbox.info().expires_at - datetime.now(UTC) - timedelta(hours=6)) < timedelta(minutes=5)
    sandbox.pause()  # Or its agent would know better than the aged row.
    server.sql(
        "UPDATE sandboxes SET accessed_at = now() - interval '6 hours', review_at = now() WHERE id = $1",
        sandbox.id,
    )
    wait_state(server, sandbox, "suspended")
    with pytest.raises(Conflict) as raised:
        sandbox.run("true")
    assert raised.value.details == {
        "reason": "sandbox_not_running",
        "state": "suspended",
        "wake": f"POST /v1/sandboxes/{sandbox.id}:wake",
    }


def test_an_idle_sandbox_is_stopped_and_a_use_starts_it(server, create):
    sandbox = create(idle_timeout="1h", idle_action="stop")
    sandbox.run("echo kept >/file; echo lost >/dev/shm/file").check()
    sandbox.suspend()
    sandbox.set_timeout(1)
    wait_state(server, sandbox, "stopped")
    sandbox.set_timeout("1h")
    assert sandbox.run("cat /file /dev/shm/file").stdout == "kept\n"


def test_one_that_was_busy_when_its_host_suspended_it_is_woken_and_not_stopped():
    sandbox = SimpleNamespace(
        id="sbx_1",
        state=State.SUSPENDED,
        lifetime_ends_at=None,
        deadline_action=None,
        active_at={ActivitySource.ACCESS: datetime.now(UTC) - timedelta(hours=1)},
        effective_idle_policy=IdlePolicy.after(60, IdleAction.STOP),
    )
    controller = IdleController(None, None, SimpleNamespace(latest=lambda _, stored: stored), None, None)
    for effect, verb in ((PressureEffect.SUSPENDED_BUSY, "wake"), (None, "stop")):
        sandbox.memory_pressure = effect
        assert controller._plan(sandbox).kind.verb == verb


def test_it_is_an_idle_limit_and_not_a_lifetime(server, create):
    busy, polled, idle = (create(idle_timeout="1h") for _ in range(3))
    process = busy.start("until [ -e /go ]; do sleep 0.2; done")
    times = [time.monotonic()] * 2
    for sandbox in (busy, polled, idle):
        sandbox.set_timeout(6)
    while state_of(server, idle) != "suspended" or times[-1] < times[0] + 10:
        times.append(time.monotonic())
        polled.processes()
        time.sleep(0.2)
    assert not was_ever_suspended(server, busy)
    stayed_awake = not was_ever_suspended(server, polled)
    times.append(time.monotonic())
    # Each poll arrived between its own time and the next. A stalled host can leave 6 s between two.
    has_stalled = any(later - earlier >= 6 for earlier, later in zip(times, times[2:], strict=False))
    assert stayed_awake or has_stalled

    busy.run("touch /go")
    wait_state(server, busy, "suspended")
    assert process.wait().exit_code == 0
    assert idle.run("echo woken").stdout == "woken\n"


def test_a_process_in_the_background_counts_for_as_long_as_it_works(server, create):
    computes = "while sleep 0.3; do i=0; while [ $((i += 1)) -lt 20000 ]; do :; done; done"
    writes = (
        "python3 -uc \"import os, time\nwhile not os.path.exists('/stop'): print('on'); time.sleep(1)\" >/log"
    )
    policy = {"stages": [{"condition_set": "guest_activity", "at": "1h", "action": "pause"}]}
    scripts = {
        (computing := create(idle_timeout="1h")): computes,
        (writing := create(auto_lifecycle=policy)): writes,
        (ignored := create(auto_lifecycle=policy | {"ignore_background_work": True})): writes,
        (waiting := create(auto_lifecycle=policy)): "python3 -m http.server",
    }
    waiting.open_shell().run("true")  # An open shell is no work either.
    for sandbox, script in scripts.items():
        sandbox.run(f"({script}) &").check()
        sandbox.set_timeout(4)
    began = time.monotonic()
    for sandbox in (ignored, waiting):
        wait_state(server, sandbox, "paused")
    time.sleep(max(began + 9 - time.monotonic(), 0))
    assert [state_of(server, sandbox) for sandbox in (computing, writing)] == ["running"] * 2
    writing.files.write("/stop", "")
    wait_state(server, writing, "paused")


def test_a_timeout_that_is_shorter_than_the_first_boot_still_counts(server):
    wait_state(server, server.client.create(memory_mib=258, idle_timeout=0.1, max_lifetime="1h"), "suspended")


def test_a_suspend_by_request_starts_the_clock_again(server, create):
    sandbox = create(idle_timeout="1h", idle_action="delete")
    server.sql("UPDATE sandboxes SET accessed_at = now() - interval '2 hours' WHERE id = $1", sandbox.id)
    sandbox.suspend()
    assert sandbox.info().expires_at > datetime.now(UTC) + timedelta(minutes=50)


def test_stages_follow_one_another(server, create):
    stages = [
        {"condition_set": "quiet", "at": "1s", "action": "pause"},
        {"condition_set": "access_idle", "at": "1h", "action": "suspend"},
        {"condition_set": "access_idle", "at": "2h", "action": "delete"},
    ]
    sets = {"quiet": {"kind": "inactivity", "activity_source": "command"}}
    # Of two stages that are due, only the stronger runs. So each falls due once the one before it is done.
    bring_forward = """
        UPDATE sandboxes
        SET idle_policy = jsonb_set(idle_policy, ARRAY['stages', $2::int::text, 'after_s'], '1'),
        review_at = review_at - $2 * interval '1 hour' WHERE id = $1
    """
    with server.client.events() as events:
        left_alone = create(auto_lifecycle={})
        sandbox = create(auto_lifecycle={"condition_sets": sets, "stages": stages})
        done = []
        for event in events:
            if event.sandbox_id == sandbox.id and event.operation:
                done.append((event.operation, event.reason))
                if event.operation == "delete_sandbox":
                    break
                if stage := len(done) - 1:
                    server.sql(bring_forward, sandbox.id, stage)
    assert done[1:] == [(f"{verb}_sandbox", "idle") for verb in ("pause", "suspend", "delete")]
    assert (left_alone.info().state, left_alone.info().expires_at) == ("running", None)


def test_only_what_the_policy_names_wakes_it(server, create):
    sandbox = create(auto_lifecycle={"wake": {"on": ["command"]}})
    sandbox.pause()
    with pytest.raises(Conflict, match="is paused"):
        sandbox.processes()
    assert sandbox.run("echo woken").stdout == "woken\n"

    change = {"auto_lifecycle": {"mode": "inherit_template_default"}}
    assert server.http.patch(f"/v1/sandboxes/{sandbox.id}", json=change).json()["status"] == "ready"
    sandbox.pause()
    with pytest.raises(Conflict, match="is paused"):
        sandbox.run("true")


def test_requests_that_meet_a_suspension_wake_it_once(server, create):
    sandbox = create(idle_timeout="1h")
    server.http.post(f"/v1/sandboxes/{sandbox.id}:suspend", headers={"Prefer": "respond-async"})
    eventually(lambda: state_of(server, sandbox) != "running", "the suspension to begin")
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda n: sandbox.run(f"echo {n}").stdout, range(5))) == [
            f"{n}\n" for n in range(5)
        ]
    assert (
        len(server.sql("SELECT FROM operations WHERE sandbox_id = $1 AND kind = 'wake_sandbox'", sandbox.id))
        == 1
    )


def test_a_lifetime_ends_even_a_busy_sandbox_and_its_forks(server, create):
    sandbox = create(max_lifetime="1h")
    [child] = sandbox.fork()
    process, both = sandbox.stream("sleep 1000"), [sandbox.id, child.id]
    [(ends_at, is_watched)] = server.sql(
        "SELECT DISTINCT ends_at, review_at <= ends_at FROM sandboxes WHERE id = ANY($1)", both
    )
    assert is_watched
    assert timedelta(minutes=50) < ends_at - datetime.now(UTC) < timedelta(hours=1)
    server.sql(
        "UPDATE sandboxes SET ends_at = now() + interval '1 s', review_at = now() WHERE id = ANY($1)", both
    )
    with pytest.raises(Conflict, match="the sandbox was deleted"):
        process.wait()
    wait_state(server, child, "deleted")


def test_activity_is_not_written_for_each_request(server, create):
    sandbox, versions = create(), set()
    began = time.monotonic()
    while len(versions) < 2 or time.monotonic() < began + 1:
        sandbox.processes()
        versions.add(server.sql("SELECT xmin::text FROM sandboxes WHERE id = $1", sandbox.id)[0][0])
    assert len(versions) <= 2 + (time.monotonic() - began) / 2
