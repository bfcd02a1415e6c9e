"""Each runs a real service's start-up around a few lines of its own."""

import json
import os
import subprocess
import sys

import pytest

from space.telemetry.logs import MAX_MESSAGE_CHARS, last_line
from space.telemetry.redaction import redacted
from tests.harness.collector import collecting

TRACE_ID, TOKEN = "4bf92f3577b34da6a3ce929d0e0e4736", "dpt_" + "5e" * 32
FORGERY = "x\n2030-01-01 00:00:00,000 ERROR space: forged\r\x1b[2J\u2028\x85"
HEAD = f"""
import logging
from space.model.errors import HostError
from space.service import as_service
from space.telemetry import tracing
log, forgery, token = logging.getLogger("test"), {FORGERY!r}, {TOKEN!r}
carried = dict(request_id="a] b", sandbox_id="sbx_1", traceparent="00-{TRACE_ID}-00f067aa0ba902b7-01")
with as_service("worker"):
"""
HOSTILE = """
    for _ in range(3):
        logging.getLogger("opentelemetry.exporter").warning("no collector")
    log.info("y" * 100_000)
    with tracing.resumed(carried):
        log.warning("a guest said %s at /port?token=hunter2", forgery)
        raise ValueError(forgery + "\\nwith " + token)
"""


@pytest.fixture
def run(tmp_path):
    def run(body, log_format):
        env = {"SPACE_CONFIG": os.devnull, "SPACE_LOG_FORMAT": log_format}
        with (log := tmp_path / "log").open("w") as file:
            assert subprocess.run([sys.executable, "-c", HEAD + body], env=env, stderr=file).returncode == 1
        assert "hunter2" not in log.read_text()
        assert TOKEN[4:] not in log.read_text()
        assert all(line.isprintable() for line in log.read_bytes().decode().split("\n"))
        return log.read_text().splitlines(), last_line(log)

    return run


def test_text_has_one_unindented_line_for_each_record(run):
    lines, last = run(HOSTILE, "text")
    export, long, said, failed = (line for line in lines if not line.startswith("    "))
    assert export.endswith("WARNING opentelemetry.exporter: no collector")
    assert long.count("yy") == MAX_MESSAGE_CHARS / 2
    ids = f'[request_id="a] b" sandbox_id=sbx_1 trace_id={TRACE_ID} span_id=00f067aa0ba902b7]'
    assert f"WARNING test {ids}: a guest said x\\n2030" in said
    assert failed.endswith(f"{ids}: the worker failed")
    assert last == "with dpt_[redacted]"


def test_json_has_one_line_for_each_record(run):
    lines, last = run(HOSTILE, "json")
    _, long, said, failed = map(json.loads, lines)
    assert long["message"] == "y" * MAX_MESSAGE_CHARS
    assert "trace_id" not in long
    assert said["message"] == f"a guest said {FORGERY} at /port?token=[redacted]"
    for record in (said, failed):
        assert (record["request_id"], record["sandbox_id"], record["trace_id"]) == ("a] b", "sbx_1", TRACE_ID)
    assert failed["exception"].startswith("Traceback")
    assert last == "with dpt_[redacted]"


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_services_last_words_read_the_same_in_both(run, log_format):
    [line], last = run("    raise HostError('no room', hint='Make some.')", log_format)
    assert last == "no room Make some."
    assert line.startswith("{") == (log_format == "json")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://space:p@ss@db.example.com/x", "postgresql://[redacted]@db.example.com/x"),
        ("GET /a?X-Amz-Signature=abc&b=c failed", "GET /a?X-Amz-Signature=[redacted]&b=[redacted] failed"),
        ("{'Authorization': 'Bearer abcdefghijklmnop.q'}", "{'Authorization': 'Bearer [redacted]'}"),
        ("key SPK_" + "AB" * 32, "key SPK_[redacted]"),
        ("it must look like postgresql://USER:PASSWORD@HOST", None),
        ("sbx_0193-ab is at https://example.com/a@b? A basic fault, a=b", None),
    ],
)
def test_what_looks_like_a_secret_is_redacted(text, shown):
    assert redacted(text) == (shown or text)


def test_a_service_that_is_told_to_end_sends_its_last_spans(tmp_path):
    body = """
    import signal
    with tracing.entered("last", "server", carried):
        pass
    signal.raise_signal(signal.SIGTERM)
    """
    # However busy this machine is.
    patient = "import space.telemetry.otlp\nspace.telemetry.otlp._FLUSH_WITHIN_S = 100"
    with collecting(tmp_path) as collector:
        env = collector.variables | {"SPACE_CONFIG": os.devnull, "OTEL_BSP_SCHEDULE_DELAY": "3600000"}
        subprocess.run(
            [sys.executable, "-c", patient + HEAD + body], env=env | {"OTEL_SERVICE_NAME": "x"}, check=True
        )
    assert [(span.service, span.name, span.trace_id) for span in collector.spans] == [("x", "last", TRACE_ID)]


def test_the_sdk_and_the_command_line_import_no_telemetry():
    code = "import sys, space, space.cli.main; space.cli.main.build_app(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert "space.cli.main" in loaded
    assert [name for name in loaded if "telemetry" in name or "prometheus" in name] == []


def test_a_tls_connection_that_closes_under_a_write_is_no_error_but_other_tls_faults_are(run):
    body = """
    for cause in ("<TCPTransport first>; the handler is closed", "a second fault"):
        logging.getLogger("asyncio").error("Fatal error on SSL protocol", exc_info=RuntimeError(cause))
    raise SystemExit(1)
"""
    text = "\n".join(run(body, "text")[0])
    assert ("first" in text, "a second fault" in text) == (False, True)
