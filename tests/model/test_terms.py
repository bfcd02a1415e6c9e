from datetime import UTC, datetime, timedelta

import pytest

from space.model.deadlines import Deadline
from space.model.lifecycle import OperationKind as Kind
from space.model.lifecycle import State

END = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("term", "state", "after_s", "action"),
    [
        (Deadline(5), State.RUNNING, 0, Kind.DELETE),
        (Deadline(5), State.STOPPED, 0, Kind.DELETE),
        (Deadline(5), State.SUSPENDED, None, None),
        (Deadline(5, runs_on=True), State.SUSPENDED, 0, Kind.DELETE),
        (Deadline(5, kept_s=3600), State.SUSPENDED, 3600, Kind.DELETE),
        (Deadline(5, suspends=True), State.PAUSED, 0, Kind.SUSPEND),
        (Deadline(5, suspends=True), State.STOPPED, None, None),  # Its owner wanted its files kept.
    ],
)
def test_what_comes_at_the_end(term, state, after_s, action):
    assert Deadline.decode(term.encode()).next(state, END) == (
        action and (END + timedelta(seconds=after_s), action)
    )


@pytest.mark.parametrize(
    ("length_s", "kind", "from_state", "left_s"),
    [
        (5, Kind.CREATE, State.CREATING, 5),
        (5, Kind.WAKE, State.SUSPENDED, 300),
        (900, Kind.START, State.SUSPENDED, 900),
        (5, Kind.SUSPEND, State.RUNNING, 0),
        (5, Kind.SUSPEND, State.SUSPENDED, None),
        (5, Kind.STOP, State.RUNNING, 0),
        (5, Kind.STOP, State.SUSPENDED, None),
        (5, Kind.STOP, State.STOPPED, None),
        (5, Kind.WAKE, State.RUNNING, None),
        (5, Kind.FORK, State.RUNNING, None),
    ],
)
def test_what_moves_the_end(length_s, kind, from_state, left_s):
    expected = None if left_s is None else timedelta(seconds=left_s)
    assert Deadline(length_s).remaining_after(kind, from_state) == expected


def test_a_shutdown_stops_only_the_clock_of_one_that_would_be_suspended_anyway():
    assert Deadline(5).runs_on_after(State.RUNNING, "shutdown")
    assert Deadline(5).remaining_after(Kind.SUSPEND, State.RUNNING, "shutdown") is None
    assert not Deadline(5).runs_on_after(State.SUSPENDED, "shutdown")
    assert not Deadline(5, suspends=True).runs_on_after(State.RUNNING, "shutdown")
    assert Deadline(5, runs_on=True).remaining_after(Kind.SUSPEND, State.SUSPENDED) == timedelta()
