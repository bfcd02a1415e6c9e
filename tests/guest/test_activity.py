import pytest

from space.guest.process.activity import Counters, has_worked

BEFORE = {"7": Counters(ticks=500, written_bytes=9000, writes=100), "8": Counters(ticks=900)}


@pytest.mark.parametrize(
    ("after", "is_work"),
    [
        (BEFORE, False),
        ({"7": Counters(510, 9000 + 8 * 50, 150)}, False),  # Timers, and wake-ups of its own threads.
        ({"7": Counters(500, 9003, 103)}, False),  # Three dots look like wake-ups through a pipe.
        ({"7": Counters(500, 9014, 102)}, True),  # A line in a log, and its end.
        ({"7": Counters(600, 9000, 100)}, True),  # The end of another process does not cancel it out.
        ({"9": Counters(15), "10": Counters(15)}, True),
    ],
)
def test_what_counts_as_work_in_ten_seconds(after, is_work):
    assert has_worked(BEFORE, after, 10) == is_work
