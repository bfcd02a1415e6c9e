"""One server that exports to a collector and logs JSON. All in one file, so that they share it."""

import json
import os
import secrets
import signal
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from space.host import services
from tests.harness import host
from tests.harness.collector import PASSWORD, attributes_of, collecting
from tests.harness.loopback import free_ports
from tests.harness.server import installed
from tests.harness.tenants import tenant_of
from tests.harness.waiting import eventually

CALLER = "00f067aa0ba902b7"
WAIT = {"Prefer": "wait=300"}
BASE = {"template": "base"}
CREATE = [
    ("space-api", "POST /v1/sandboxes"),
    ("space-api", "operation create"),
    ("space-api", "call start"),
    ("space-worker", "worker start"),
    ("space-worker", "guest resume"),
]


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with collecting(tmp_path_factory.mktemp("collector")) as made:
        yield made


@pytest.fixture(scope="module")
def server(data_dirs, collector):
    with installed(data_dirs(), runtimes="gvisor", pool_size=1, log_format="JSON") as made:
        made.env |= collector.variables
        made.up()
        yield made
        assert PASSWORD not in made.logs()


@pytest.fixture(scope="module")
def created(server):
    """The answer to the first create, which the pool served."""
    server.wait_pools_full()
    body = {"name": "tenants-name", "env": {"KEY": "tenants-hunter2"}, "network_policy": {"egress": {}}}
    answer = server.http.post("/v1/sandboxes", json=BASE | body, headers=WAIT | {"X-Request-Id": "first"})
    return answer.raise_for_status().json()


@pytest.fixture(scope="module")
def sandbox(server, created):
    return server.client.connect(created["sandbox_id"])


def new_trace(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{CALLER}-{flags}"}


def steps(spans):
    return [(span.service, span.name) for span in spans]


def scrape(server):
    answer = server.http.get("/metrics")
    assert answer.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    samples = [sample for family in text_string_to_metric_families(answer.text) for sample in family.samples]
    return lambda name, **labels: sum(
        each.value for each in samples if each.name == name and labels.items() <= each.labels.items()
    )


def records(server, service):
    return list(map(json.loads, services.log_file(server.installation, service).read_text().splitlines()))


@pytest.fixture(scope="module")
def first_metrics(server, collector, sandbox):
    """Scraped and exported, after one create. A test that would change them asks for it too."""
    sandbox.run("getent hosts guests-name.test")
    server.wait_pools_full()
    denied = {"kind": "dns", "decision": "deny", "ground": "default"}
    eventually(lambda: scrape(server)("space_egress_decisions_total", **denied), "the denial")
    eventually(lambda: collector.metrics.get("space_create_duration_seconds"), "the metrics")
    return scrape(server), dict(collector.metrics)


def test_a_create_is_one_connected_trace_from_the_request_to_the_guest(collector, created):
    chain = collector.ancestry(collector.find("guest resume", sandbox_id=created["sandbox_id"]))
    assert steps(chain) == CREATE
    ids = {f"space.{name}": created[name] for name in ("operation_id", "sandbox_id")}
    for span in chain:
        assert (ids | {"space.request_id": "first"}).items() <= span.attributes.items(), span
    assert chain[1].attributes["space.path"] == "pool"
    for span in [span for span in collector.spans if span.attributes.get("space.request_id") == "first"]:
        assert collector.ancestry(span)[0] == chain[0]
        assert not span.has_failed


def test_a_callers_trace_is_continued_if_it_is_valid_and_sampled(server, collector, sandbox):
    def describe(name, headers):
        url, headers = f"/v1/sandboxes/{sandbox.id}/files:stat", headers | {"X-Request-Id": name}
        assert server.http.post(url, json={"path": "/tmp"}, headers=headers).status_code == 200

    (unsampled, without), (trace_id, valid) = new_trace("00"), new_trace()
    describe("unsampled", without)
    describe("valid", valid)
    describe("invalid", {"traceparent": f"00-{'0' * 32}-{CALLER}-01"})
    request, call = collector.ancestry(collector.find("guest describe", request_id="valid"), up_to=CALLER)
    assert (request.name, request.trace_id) == ("POST /v1/sandboxes/{sandbox_id}/files:stat", trace_id)
    assert call.attributes["space.sandbox_id"] == sandbox.id
    assert int(collector.ancestry(collector.find("guest describe", request_id="invalid"))[0].trace_id, 16)
    assert unsampled not in {span.trace_id for span in collector.spans}


def test_a_failure_is_marked_by_its_code(server, collector, sandbox):
    url = f"/v1/sandboxes/{sandbox.id}/files:stat"
    server.http.post(url, json={"path": "/tenants-path"}, headers={"X-Request-Id": "missing"})
    request, call = collector.ancestry(collector.find("guest describe", request_id="missing"))
    assert (call.has_failed, call.attributes["error.type"]) == (True, "not_found")
    assert (request.has_failed, request.attributes["http.response.status_code"]) == (False, 404)


def test_background_work_and_probes_make_no_traces(server, collector, created):
    for path in ("/healthz", "/readyz", "/metrics", "/v1/whoami"):
        assert server.http.get(path, headers={"X-Request-Id": path}).status_code == 200
    collector.find("GET /v1/whoami", request_id="/v1/whoami")
    roots = {span.name for span in collector.spans if not span.parent_id}
    assert all(name.startswith(("GET /v1/", "POST /v1/", "operation ")) for name in roots), roots


def test_metrics_describe_the_installation(server, first_metrics):
    value, _ = first_metrics
    assert value("space_create_duration_seconds_count", path="pool", runtime="gvisor") == 1
    assert value("space_create_duration_seconds_sum", path="pool") > 0
    assert value("space_operations_total", kind="create", outcome="succeeded") == 1
    assert value("space_operation_lag_seconds_count", kind="create") == 1
    assert value("space_sandboxes", state="running") == value("space_sandboxes") == 1
    assert value("space_pool_ready", runtime="gvisor") == value("space_pool_size") == 1
    assert value("space_node_open", node="local") == 1
    [node] = server.http.get("/v1/nodes").json()["data"]
    committed = value("space_node_memory_committed_bytes", node="local")
    assert 0 < committed < value("space_node_memory_capacity_bytes") == node["capacity_mib"] * 2**20
    assert value("space_http_requests_total", method="POST", route="/v1/sandboxes") == 1


def test_the_collector_gets_the_same_metrics(first_metrics):
    name, (value, exported) = "space_create_duration_seconds", first_metrics
    [point] = exported[name].histogram.data_points
    assert attributes_of(point) == {"path": "pool", "runtime": "gvisor"}
    assert (point.count, point.sum) == (1, value(f"{name}_sum"))
    assert list(point.bucket_counts).index(1) == sum(bound < point.sum for bound in point.explicit_bounds)
    assert len(point.bucket_counts) == len(point.explicit_bounds) + 1
    assert exported["space_http_requests"].sum.is_monotonic
    assert [each.as_double for each in exported["space_pool_size"].gauge.data_points] == [1]


@pytest.mark.usefixtures("first_metrics")
def test_no_text_of_a_tenants_or_a_guests_is_exported(server, collector, sandbox):
    port = sandbox.ports.open(8000)
    before = scrape(server)
    server.http.get("/", headers={"Host": urlsplit(port.url).netloc, "Authorization": f"Bearer {port.token}"})
    server.http.get("/tenants-path?token=tenants-hunter2")
    server.http.request("PROPFIND", "/v1/sandboxes")
    server.http.put("/v1/whoami")
    with pytest.raises(InvalidStatus):
        connect(f"{server.url.replace('http', 'ws')}/tenants-socket", proxy=None)
    server.http.get("/sandboxes/tenants-id", headers={"X-Request-Id": server.api_key})
    collector.find("GET /sandboxes/{sandbox_id}", request_id="spk_[redacted]")
    after = scrape(server)
    for labels, count in [
        ({"route": "(none)", "method": "_OTHER", "status": "405"}, 1),
        ({"route": "(none)"}, 4),
        ({"route": "(port)", "status": "5xx"}, 1),
    ]:
        name = "space_http_requests_total"
        assert after(name, **labels) - before(name, **labels) == count, labels
    told = b"".join(collector.bodies).decode("latin-1") + server.http.get("/metrics").text + server.logs()
    for text in ("tenants-", "guests-", server.api_key[4:], port.token[4:]):
        assert text not in told


def test_metrics_need_an_operators_key_and_a_scrape_is_not_audited(server, sandbox):
    def status(secret, path="/metrics"):
        with server.http_with(secret) as http:
            return http.get(path).status_code

    with tenant_of(server) as tenant:
        assert status(tenant.key("read-only", is_operator=True)["key"]) == 200
        assert "/metrics" not in server.http.get("/v1/audit-events").text
        assert status(tenant.admin["key"]) == 403
    for secret in (None, "spk_" + "0" * 64, sandbox.ports.open(8000).token):
        assert status(secret) == 401
    assert status(None, "/healthz") == status(None, "/readyz") == 200
    assert not {"/metrics", "/readyz"} & server.http.get("/openapi.json").json()["paths"].keys()


def test_logs_are_json_with_the_ids(server, collector, created):
    span = collector.find("operation create", operation_id=created["operation_id"])
    [record] = [each for each in records(server, "api") if each.get("request_id") == "first"]
    assert record["message"].startswith("create succeeded")
    assert (record["service"], record["level"]) == ("api", "info")
    assert (record["trace_id"], record["span_id"]) == (span.trace_id, span.id)
    assert (record["operation_id"], record["sandbox_id"]) == (created["operation_id"], created["sandbox_id"])


def test_only_those_that_export_have_the_sdk_and_the_credentials(server, shared_server, sandbox):
    def holders(server, file, text):
        names = ("api", "worker", "gateway", "postgres")
        return [name for name in names if text in Path(f"/proc/{server.pid(name)}/{file}").read_text()]

    assert holders(server, "environ", PASSWORD) == ["api", "worker"]
    assert holders(server, "maps", "google/_upb") == ["api", "worker"]  # The exporter's protobuf.
    assert holders(shared_server, "maps", "google/_upb") == []
    assert holders(server, "cmdline", PASSWORD) == []
    in_guest = sandbox.run("cat /proc/[0-9]*/environ", user="root").stdout
    assert "PATH=" in in_guest
    assert "OTEL" not in in_guest


@pytest.mark.usefixtures("first_metrics")
def test_a_trace_survives_the_api_and_leaves_idempotency_alone(server, collector):
    (trace_id, first), (_, second) = new_trace(), new_trace()
    key = {"Idempotency-Key": "once", "Prefer": "respond-async"}
    with server.stopped("worker"):
        accepted = server.http.post("/v1/sandboxes", json=BASE, headers=key | first).json()
        checks = {"database": True, "worker": False}
        eventually(lambda: server.http.get("/readyz").json()["checks"] == checks, "the last answer to lapse")
        collector.find("POST /v1/sandboxes", operation_id=accepted["operation_id"])
        server.kill("api")
        server.sql("UPDATE sandboxes SET lease_expires_at = now() WHERE id = $1", accepted["sandbox_id"])
    again = server.http.post("/v1/sandboxes", json=BASE, headers=key | second | WAIT)
    assert again.json()["operation_id"] == accepted["operation_id"]
    request, operation = collector.ancestry(
        collector.find("operation create", operation_id=accepted["operation_id"]), up_to=CALLER
    )
    assert (request.trace_id, operation.attributes["space.is_retry"]) == (trace_id, True)
    views = [f"operations/{accepted['operation_id']}", f"sandboxes/{accepted['sandbox_id']}"]
    assert trace_id not in again.text + "".join(server.http.get(f"/v1/{view}").text for view in views)


def test_it_is_alive_but_not_ready_without_its_database(server):
    def is_ready():
        return server.http.get("/readyz").status_code == 200

    eventually(is_ready, "readiness")
    server.may_log_tracebacks = True
    with server.stopped("supervisor"):
        os.kill(server.pid("postgres"), signal.SIGINT)
        eventually(lambda: not is_ready(), "it to notice")
        answer = server.http.get("/readyz")
        assert (answer.status_code, answer.json()["checks"]) == (503, {"database": False, "worker": True})
        assert server.http.get("/healthz").status_code == 200
    eventually(is_ready, "the database")


@pytest.mark.exhaustive
def test_a_silent_collector_holds_up_neither_requests_nor_the_end(own_server, tmp_path):
    """Its exporters would wait for an hour. It is also a cluster, so its calls cross a relay."""
    controller, node = (f"127.0.0.1:{port}" for port in free_ports(2))
    own_server.configure(controller=controller, controller_listen=controller, node_address=node)
    own_server.configure(object_store=tmp_path / "objects")
    with collecting(tmp_path) as collector:
        own_server.env |= collector.variables | {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600"}
        own_server.up()
        assert own_server.http.get("/readyz").json() == {"ok": True, "checks": {"database": True}}
        sandbox = own_server.client.create()
        chain = collector.ancestry(collector.find("guest resume", sandbox_id=sandbox.id))
        assert steps(chain) == CREATE
        assert scrape(own_server)("space_create_duration_seconds_count", path="boot") == 1

        collector.is_answering.clear()
        assert sandbox.run("echo still").stdout == "still\n"
        eventually(collector.is_holding_one.is_set, "an export")
        assert sandbox.run("echo serving").stdout == "serving\n"
        supervisor = own_server.pid("supervisor")
        with own_server.stopped("supervisor"):  # It would kill those that took too long.
            for service in ("api", "worker", "supervisor"):
                os.kill(own_server.pid(service), signal.SIGTERM)
            eventually(lambda: not (own_server.pid("api") or own_server.pid("worker")), "them to end")
        eventually(lambda: not host.is_alive(supervisor), "the supervisor to end")
