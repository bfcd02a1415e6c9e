from datetime import UTC, datetime, timedelta

import pytest

from space.model import lifecycle
from space.model.errors import Conflict
from space.model.idle import DEFAULT_IDLE_POLICY, ActivitySource, IdleAction, IdlePolicy, PolicyStage
from space.model.lifecycle import TRANSITIONS, OperationKind, State

NOW = datetime(2030, 1, 1, tzinfo=UTC)
LADDER = IdlePolicy(
    (
        PolicyStage(ActivitySource.COMMAND, 60, IdleAction.PAUSE),
        PolicyStage(ActivitySource.ACCESS, 600, IdleAction.SUSPEND),
        PolicyStage(ActivitySource.ACCESS, 3000, IdleAction.STOP),
        PolicyStage(ActivitySource.ACCESS, 6000, IdleAction.DELETE),
    )
)


@pytest.mark.parametrize(
    ("state", "verbs"),
    [
        ("running", "update pause suspend wake stop start checkpoint fork rollback delete"),
        ("paused", "update pause suspend wake stop checkpoint fork rollback delete"),
        ("suspended", "update suspend wake stop start checkpoint fork rollback delete"),
        ("stopped", "update stop start rollback delete"),
        ("failed", "update start rollback delete"),
        ("deleting", "delete"),
    ],
)
def test_what_each_state_allows(state, verbs):
    assert [
        kind.verb for kind, transition in TRANSITIONS.items() if state in transition.during
    ] == verbs.split()


def test_a_stopped_sandbox_is_never_woken_as_if_it_had_its_memory():
    with pytest.raises(Conflict, match="cannot wake a sandbox that is stopped; start it first") as raised:
        lifecycle.check(OperationKind.WAKE, State.STOPPED, "sbx_1")
    assert raised.value.details["wake"] == "POST /v1/sandboxes/sbx_1:start"


@pytest.mark.parametrize(
    ("state", "accessed_s", "commanded_s", "action", "in_s"),
    [
        ("running", 0, 0, "pause", 60),
        ("running", 0, 100, "pause", -40),
        ("running", 700, 700, "suspend", -100),
        ("paused", 100, 100, "suspend", 500),
        ("suspended", 700, 700, "stop", 2300),
        ("running", 4000, 4000, "stop", -1000),
        ("stopped", 4000, 4000, "delete", 2000),
        ("stopped", 7000, 7000, "delete", -1000),
    ],
)
def test_the_strongest_stage_that_is_due_wins(state, accessed_s, commanded_s, action, in_s):
    active_at = {
        ActivitySource.ACCESS: NOW - timedelta(seconds=accessed_s),
        ActivitySource.COMMAND: NOW - timedelta(seconds=commanded_s),
    }
    assert LADDER.next(state, active_at, NOW) == (NOW + timedelta(seconds=in_s), action)


def test_a_new_timeout_moves_every_stage():
    assert [stage.after_s for stage in LADDER.with_timeout(10).stages] == [10, 550, 2950, 5950]
    assert DEFAULT_IDLE_POLICY.with_timeout(10) == IdlePolicy(()).with_timeout(10) == IdlePolicy.after(10)


def test_the_first_stored_form_still_opens():
    stored = {
        "version": 1,
        "wake_on": ["access"],
        "stages": [{"source": "access", "after_s": 5, "action": "delete"}],
    }
    assert IdlePolicy.decode(stored) == IdlePolicy.after(5, IdleAction.DELETE)
    assert IdlePolicy.decode(LADDER.encode()) == LADDER
