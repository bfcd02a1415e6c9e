"""The api's Prometheus metrics. Every label comes from a fixed set, and none from a tenant or a guest."""

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)

disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)


def _counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(name, description, labels, registry=REGISTRY)


def _timer(name: str, description: str, *labels: str) -> Histogram:
    return Histogram(name, description, labels, registry=REGISTRY, buckets=_SECONDS)


CREATES = _timer(
    "space_create_duration_seconds", "From accepting a create to its success.", "path", "runtime"
)
OPERATIONS = _counter("space_operations_total", "Operations that have ended.", "kind", "outcome")
OPERATION_LAG = _timer("space_operation_lag_seconds", "From accepting an operation to starting it.", "kind")
OPERATION_TIME = _timer("space_operation_duration_seconds", "From starting an operation to its end.", "kind")
EGRESS = _counter("space_egress_decisions_total", "The gateways' decisions.", "kind", "decision", "ground")
REQUESTS = _counter("space_http_requests_total", "Requests that were answered.", "method", "route", "status")
REQUEST_TIME = _timer(
    "space_http_request_duration_seconds", "From a request's head to its answer's.", "method", "route"
)
