"""Traces, metrics and logs. Only `otlp` and `bridge` import OpenTelemetry, and only if export is on."""
