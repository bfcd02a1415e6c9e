import pytest

from space.model.errors import HostError
from space.telemetry.variables import Export

OTLP = "OTEL_EXPORTER_OTLP"
ON = {f"{OTLP}_ENDPOINT": "https://collector.example.com:4318"}


@pytest.mark.parametrize(
    ("given", "has_traces", "has_metrics"),
    [
        ({}, False, False),
        ({f"{OTLP}_ENDPOINT": " ", f"{OTLP}_PROTOCOL": "grpc", "OTEL_SERVICE_NAME": "x"}, False, False),
        (ON, True, True),
        (ON | {"OTEL_SDK_DISABLED": "TRUE\r", f"{OTLP}_PROTOCOL": "grpc"}, False, False),
        (ON | {"OTEL_METRICS_EXPORTER": "prometheus", f"{OTLP}_PROTOCOL": "HTTP/protobuf"}, True, False),
        (ON | {"OTEL_TRACES_EXPORTER": "None", f"{OTLP}_HEADERS": "a=Basic b==, c=%20,"}, False, True),
        ({f"{OTLP}_TRACES_ENDPOINT": "http://[::1]:4318/v1/traces"}, True, False),
        ({"OTEL_METRICS_EXPORTER": "otlp"}, False, True),
    ],
)
def test_export_is_off_until_a_variable_asks_for_it(given, has_traces, has_metrics):
    export = Export.of(given | {"HOME": "/root"})
    assert (export.has_traces, export.has_metrics) == (has_traces, has_metrics)
    assert export.variables == (given if has_traces or has_metrics else {})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (f"{OTLP}_ENDPOINT", "user:hunter2@collector.example.com"),
        (f"{OTLP}_TRACES_PROTOCOL", "grpc"),
        (f"{OTLP}_HEADERS", "Authorization: hunter2"),
        (f"{OTLP}_HEADERS", "a=b,key=hunter2;x"),
        (f"{OTLP}_METRICS_HEADERS", "key=hunter2%0Ax"),
        (f"{OTLP}_CLIENT_KEY", "-----BEGIN hunter2" + "x" * 2000),
        ("OTEL_TRACES_EXPORTER", "zipkin"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_variable_is_named_but_not_quoted(name, value):
    with pytest.raises(HostError, match=name) as refusal:
        Export.of(ON | {name: value})
    assert "hunter2" not in refusal.value.message
