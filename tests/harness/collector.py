"""An OTLP receiver on loopback."""

import ssl
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

from cryptography import x509
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from space.certificates import Authority, key_pem, new_authority, new_key
from tests.harness.waiting import eventually

PASSWORD = "collector-hunter2"


@dataclass
class Span:
    trace_id: str
    id: str
    parent_id: str
    service: str
    name: str
    attributes: dict
    has_failed: bool


def attributes_of(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


class Collector:
    def __init__(self):
        self.spans, self.metrics, self.bodies, self.variables = [], {}, [], {}
        self.is_answering, self.is_holding_one = threading.Event(), threading.Event()
        self.is_answering.set()

    def receive(self, path, body):
        self.bodies.append(body)
        if path == "/v1/metrics":
            for source in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                self.metrics |= {each.name: each for scope in source.scope_metrics for each in scope.metrics}
            return
        assert path == "/v1/traces"
        for source in ExportTraceServiceRequest.FromString(body).resource_spans:
            service = attributes_of(source.resource)["service.name"]
            for span in (span for scope in source.scope_spans for span in scope.spans):
                ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
                self.spans.append(Span(*ids, service, span.name, attributes_of(span), span.status.code == 2))

    def find(self, name, **ids):
        wanted = {f"space.{key}": value for key, value in ids.items()}.items()
        return eventually(
            lambda: [span for span in self.spans if span.name == name and wanted <= span.attributes.items()],
            f"the span {name}",
        )[0]

    def ancestry(self, span, up_to=""):
        """The spans from the trace's root down to this one, once all have arrived."""
        if span.parent_id == up_to:
            return [span]
        [parent] = eventually(
            lambda: [
                each for each in self.spans if (each.trace_id, each.id) == (span.trace_id, span.parent_id)
            ],
            f"the parent of {span.name}",
        )
        return [*self.ancestry(parent, up_to), span]


@contextmanager
def collecting(directory):
    """It demands a password and a client's certificate, whose key only root can read."""
    collector, authority = Collector(), Authority(b"".join(new_authority("Collector's authority")))
    key = new_key()
    name, day = x509.IPAddress(ip_address("127.0.0.1")), timedelta(days=1)
    certificate = authority.issue(key.public_key(), name, datetime.now(UTC), day, client_auth=True)
    files = {
        "CERTIFICATE": authority.certificate,
        "CLIENT_CERTIFICATE": certificate,
        "CLIENT_KEY": key_pem(key),
    }
    for name, pem in files.items():
        (directory / name).write_bytes(pem)
        (directory / name).chmod(0o600)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=directory / "CERTIFICATE")
    context.load_cert_chain(directory / "CLIENT_CERTIFICATE", directory / "CLIENT_KEY")
    context.verify_mode = ssl.CERT_REQUIRED

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def handle(self):
            with suppress(OSError):  # Services get killed.
                super().handle()

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if not collector.is_answering.is_set():
                collector.is_holding_one.set()
                collector.is_answering.wait()
            if is_admitted := self.headers["Authorization"] == f"Bearer {PASSWORD}":
                collector.receive(self.path, body)
            self.send_response_only(200 if is_admitted else 401)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        collector.variables = {
            **{f"OTEL_EXPORTER_OTLP_{name}": str(directory / name) for name in files},
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"https://127.0.0.1:{server.server_port}\r\n",
            "OTEL_EXPORTER_OTLP_HEADERS": f"Authorization=Bearer%20{PASSWORD}",
            "OTEL_BSP_SCHEDULE_DELAY": "100",
            "OTEL_METRIC_EXPORT_INTERVAL": "500",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield collector
        finally:
            collector.is_answering.set()
            server.shutdown()
