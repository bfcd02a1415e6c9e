"""Exports what `/metrics` shows to a collector, so that there is only one set of metrics."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable, Iterator
from itertools import pairwise
from typing import Any

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.metrics import MeterProvider, export
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from prometheus_client import Metric
from prometheus_client.samples import Sample

from space import __version__
from space.telemetry.otlp import configuring, resource_of

Read = Callable[[], Coroutine[Any, Any, list[Metric]]]

_CUMULATIVE = export.AggregationTemporality.CUMULATIVE
_UNITS = {"seconds": "s", "bytes": "By"}


def export_metrics(service: str, read: Read) -> None:
    """Starts the periodic export. `read` runs on the caller's event loop."""
    with configuring():
        reader = export.PeriodicExportingMetricReader(
            OTLPMetricExporter(), metric_producers=[_Producer(read)]
        )
        MeterProvider([reader], resource_of(service), shutdown_on_exit=False)


class _Producer(export.MetricProducer):
    def __init__(self, read: Read) -> None:
        self._read = read
        self._loop = asyncio.get_running_loop()
        self._since_ns = time.time_ns()

    def produce(self, timeout_millis: float = 10_000) -> Iterable[export.ScopeMetrics]:
        families = asyncio.run_coroutine_threadsafe(self._read(), self._loop).result(timeout_millis / 1000)
        metrics = [
            export.Metric(each.name, each.documentation, _unit(each), self._data(each))
            for each in families
            if each.samples
        ]
        return [export.ScopeMetrics(InstrumentationScope("space", __version__), metrics, "")]

    def _data(self, family: Metric) -> export.Sum | export.Gauge | export.Histogram:
        times = self._since_ns, time.time_ns()
        if family.type == "histogram":
            return export.Histogram(list(_distributions(family.samples, times)), _CUMULATIVE)
        points = [export.NumberDataPoint(each.labels, *times, float(each.value)) for each in family.samples]
        return export.Sum(points, _CUMULATIVE, True) if family.type == "counter" else export.Gauge(points)


def _unit(family: Metric) -> str:
    return _UNITS.get(family.name.rpartition("_")[2], "")


def _distributions(samples: list[Sample], times: tuple[int, int]) -> Iterator[export.HistogramDataPoint]:
    """Each of Prometheus's buckets includes those below it, and OTLP's do not."""
    series: defaultdict[tuple[tuple[str, str], ...], list[Sample]] = defaultdict(list)
    for sample in samples:
        series[tuple(label for label in sample.labels.items() if label[0] != "le")].append(sample)
    for labels, parts in series.items():
        below = {float(part.labels["le"]): int(part.value) for part in parts if "le" in part.labels}
        counts = [upper - lower for lower, upper in pairwise([0, *below.values()])]
        total = next(part.value for part in parts if part.name.endswith("_sum"))
        yield export.HistogramDataPoint(
            dict(labels), *times, sum(counts), total, counts, list(below)[:-1], None, None
        )
