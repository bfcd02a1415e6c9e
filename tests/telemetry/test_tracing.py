import contextvars

import pytest

from space.telemetry import tracing

IDS = "4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7"


@pytest.mark.parametrize(
    ("given", "is_valid"),
    [
        (f"00-{IDS}-01", True),
        (f" 00-{IDS.upper()}-01\t", True),
        (f"01-{IDS}-01-more", True),
        (f"00-{IDS}-01-more", False),
        (f"ff-{IDS}-01", False),
        (f"00-{'0' * 32}{IDS[32:]}-01", False),
        (f"00-{IDS[:33]}{'0' * 16}-01", False),
        (f"00-{IDS}-01,00-{IDS}-01", False),
        (f"00-{IDS[1:]}-01", False),
        (7, False),
    ],
)
def test_only_a_valid_traceparent_is_passed_on(given, is_valid):
    with tracing.resumed({"traceparent": given, "other": "x", "sandbox_id": ["x"]}):
        assert tracing.carrier() == ({"traceparent": f"00-{IDS}-01"} if is_valid else {})


def test_a_task_that_outlives_a_request_is_no_longer_part_of_it():
    with tracing.resumed({"request_id": "r"}):
        task = contextvars.copy_context()
        assert task.run(tracing.carrier) == {"request_id": "r"}
    assert task.run(tracing.carrier) == {}
