"""An operation's span, its metrics and its line in the log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from space.control.records.leases import OperationLease
from space.control.records.operations import OperationRecord
from space.telemetry import metrics, tracing

logger = logging.getLogger(__name__)


@contextmanager
def traced(lease: OperationLease) -> Iterator[tracing.Span]:
    """Opens the operation's span, as a child of the request that asked for it, if one did."""
    operation = lease.operation
    carrier = operation.arguments.trace | {
        "operation_id": operation.id,
        "sandbox_id": lease.sandbox.id,
    }
    with tracing.entered(f"operation {lease.kind.verb}", "consumer", carrier, may_be_root=True) as span:
        span.attributes |= {"space.runtime": lease.sandbox.runtime, "space.is_retry": lease.is_retry}
        yield span


def report(span: tracing.Span, lease: OperationLease, ended: OperationRecord) -> None:
    """Records metrics and logs the outcome. Times are by the database's clock, which all apis share."""
    assert ended.started_at
    assert ended.completed_at
    kind, lag_s = lease.kind.verb, max(0, (ended.started_at - ended.created_at).total_seconds())
    took_s = max(0, (ended.completed_at - ended.started_at).total_seconds())
    span.failure = ended.error.code if ended.error else None
    if lease.location.node:
        span.attributes["space.node"] = lease.location.node
    if ended.result and (path := ended.result.details.start):
        span.attributes["space.path"] = path.value
        if not lease.sandbox.helper_for:
            metrics.CREATES.labels(path, lease.sandbox.runtime).observe(lag_s + took_s)
    # A build's or a volume's sandbox is no user's, but its failures still count in a sum over all kinds.
    label = f"helper_{kind}" if lease.sandbox.helper_for else kind
    metrics.OPERATIONS.labels(label, ended.state).inc()
    metrics.OPERATION_LAG.labels(label).observe(lag_s)
    metrics.OPERATION_TIME.labels(label).observe(took_s)
    if span.failure:  # Its message may quote a guest. The operation keeps that, for its owner.
        logger.warning("%s failed after %.3f s: %s", kind, took_s, span.failure)
    else:
        logger.info("%s succeeded in %.3f s", kind, took_s)
