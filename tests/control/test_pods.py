"""The Kubernetes scheduler's watch and its choice of nodes, with no cluster."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock
from urllib.parse import parse_qsl, urlsplit

import pytest

from space.control.scheduler.interface import PlacementRequest
from space.control.scheduler.kubernetes.client import Kubernetes
from space.control.scheduler.kubernetes.informer import Informer
from space.control.scheduler.kubernetes.pod_requests import PodRequests
from space.control.scheduler.kubernetes.pods import Pod
from space.settings import Settings
from tests.harness.waiting import WAIT_TIMEOUT_S


def pod(name, version, **spec):
    metadata = {"name": name, "resourceVersion": version, "annotations": {"note": "a\x85b"}}
    return {"metadata": metadata, "spec": {"containers": [], **spec}}


def event(kind, subject):
    return json.dumps({"type": kind, "object": subject}, ensure_ascii=False) + "\n"


EXPIRED = {"kind": "Status", "code": 410, "message": "too old resource version"}


@pytest.mark.parametrize("expiry", [(200, event("ERROR", EXPIRED)), (410, json.dumps(EXPIRED))])
def test_a_watch_goes_on_from_its_bookmark_and_lists_anew_only_when_that_expires(
    expiry, tmp_path, monkeypatch, caplog
):
    bookmark = event("BOOKMARK", {"metadata": {"resourceVersion": "90"}})
    replies = [
        (200, json.dumps({"metadata": {"resourceVersion": "1"}, "items": [pod("a", "1")]})),
        (200, event("ADDED", pod("b", "2")) + event("DELETED", pod("a", "3")) + bookmark),
        expiry,
        (200, json.dumps({"metadata": {"resourceVersion": "95"}, "items": [pod("c", "94")]})),
    ]
    asked, states = [], []

    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            query = dict(parse_qsl(urlsplit(self.path).query))
            asked.append((query.get("resourceVersion"), query.get("allowWatchBookmarks")))
            status, body = replies.pop(0) if replies else (200, "")
            self.send_response_only(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body.encode())

    async def follow():
        async with Kubernetes.open(Settings(kubernetes_namespace="sandboxes")) as kubernetes:
            informer = Informer(kubernetes)
            informer.on_change = lambda _: states.append("".join(informer.pods))
            async with asyncio.timeout(WAIT_TIMEOUT_S), asyncio.TaskGroup() as tasks:
                running = tasks.create_task(informer.run())
                await informer.wait_change("c")
                running.cancel()

    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            asyncio.run(follow())
        finally:
            server.shutdown()
    assert asked[:4] == [(None, None), ("1", "true"), ("90", "true"), (None, None)]
    assert states == ["a", "ab", "b", "", "c"]
    assert "too old resource version" in caplog.text
    assert "Traceback" not in caplog.text


def test_a_lost_node_is_excluded_only_once_a_pod_has_gone_there():
    """Karpenter ignores a Pod that requires `matchFields`, and each scale-down leaves a lost node."""

    def node(*, is_schedulable):
        worker = Mock(call=AsyncMock(return_value=512))
        return Mock(is_schedulable=is_schedulable, record=Mock(is_lost=False), worker=worker)

    def order():
        asyncio.run(pod_requests.create({}, request, ()))
        manifest = kubernetes.create.call_args.args[0]
        manifest["metadata"] |= {"name": "p", "resourceVersion": "1"}
        return Pod.of(manifest), json.dumps(manifest["spec"]["affinity"])

    nodes = {"open": node(is_schedulable=True), "going": node(is_schedulable=False)}
    fleet, kubernetes = SimpleNamespace(nodes=nodes, reachable_nodes=nodes.values), AsyncMock()
    pod_requests = PodRequests(kubernetes, fleet, Settings())
    request = PlacementRequest(Mock(shape=Mock(vcpu=1)), Mock(), False, None, ["going"])
    waiting, _ = order()
    assert (waiting.excluded, pod_requests.is_outdated(waiting, request)) == ({"going"}, False)

    nodes["going"].record.is_lost = True
    assert pod_requests.is_outdated(waiting, request)
    assert "matchFields" not in order()[1]

    pod_requests.observe(stray := Pod.of(pod("q", "2", nodeName="going")))
    assert pod_requests.is_outdated(stray, request)
    waiting, _ = order()
    assert (waiting.excluded, pod_requests.is_outdated(waiting, request)) == ({"going"}, False)
