"""Which metrics an operation counts in."""

from datetime import UTC, datetime
from unittest.mock import MagicMock

import pytest

from space.control.reconciler import telemetry
from space.model.lifecycle import OperationKind
from space.rpc.worker.messages import StartPath
from space.telemetry.metrics import REGISTRY

USERS = {
    "space_create_duration_seconds_count": {"path": "boot", "runtime": "gvisor"},
    "space_operation_lag_seconds_count": {"kind": "create"},
    "space_operation_duration_seconds_count": {"kind": "create"},
    "space_operations_total": {"kind": "create", "outcome": "succeeded"},
}
HELPERS = ("space_operations_total", {"kind": "helper_create", "outcome": "succeeded"})


@pytest.mark.parametrize(
    ("helper_for", "added"), [(None, [1, 1, 1, 1, 0]), ("bld_1", [0, 0, 0, 0, 1]), ("vol_1", [0, 0, 0, 0, 1])]
)
def test_a_helpers_create_is_counted_apart_from_users(helper_for, added):
    def counts():
        return [REGISTRY.get_sample_value(*sample) or 0 for sample in (*USERS.items(), HELPERS)]

    lease = MagicMock(kind=OperationKind.CREATE, sandbox=MagicMock(helper_for=helper_for, runtime="gvisor"))
    times = dict.fromkeys(("created_at", "started_at", "completed_at"), datetime.now(UTC))
    ended = MagicMock(state="succeeded", error=None, **times)
    ended.result.details.start, before = StartPath.BOOT, counts()
    telemetry.report(MagicMock(), lease, ended)
    assert [now - then for now, then in zip(counts(), before, strict=True)] == added
