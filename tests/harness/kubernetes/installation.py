"""Space, installed on the cluster from its chart."""

from contextlib import contextmanager

import httpx

from space import Client
from tests.harness import kubernetes
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually


class Installation:
    def __init__(self, cluster, client, http):
        self.cluster, self.client, self.http = cluster, client, http

    def states(self):
        return {node.name: node.state for node in self.client.nodes.list()}

    def wait_ready(self):
        eventually(lambda: self.states() == dict.fromkeys(self.cluster.nodes, "ready"), "both nodes")

    def pods(self, label, value=None):
        labelled = (
            (pod, pod["metadata"]["labels"].get(f"space-sandbox/{label}"))
            for pod in self.cluster.pods("sandbox")
        )
        return [pod for pod, found in labelled if found and value in (None, found)]

    def pod_of(self, sandbox):
        [pod] = self.pods("id", sandbox.id)
        return pod

    def wait_warm(self):
        return eventually(lambda: self.pods("warmed-by"), "a warm Pod")[0]

    def create(self, **body):
        """The sandbox, and how its machine was started."""
        answer = self.http.post(
            "/v1/sandboxes", json={"template": "base", **body}, headers={"Prefer": "wait=300"}
        ).json()
        operation = self.http.get(f"/v1/operations/{answer['operation_id']}").json()
        assert answer["status"] == "ready", operation
        return self.client.connect(answer["sandbox_id"]), operation["result"]["controller_response"]["start"]

    def other(self, node):
        return next(other for other in self.cluster.nodes if other != node)

    def pod_on(self, component, node):
        pods = self.cluster.pods(component)
        return next(pod["metadata"]["name"] for pod in pods if pod["spec"].get("nodeName") == node)

    def machine_file(self, pod, controller, name):
        """Of the one machine in the Pod's cgroup."""
        pattern = f"*pod{pod['metadata']['uid']}/{'?' * 16}/{name}"
        find = ["find", f"/sys/fs/cgroup/{controller}/", "-path", pattern, "-exec", "cat", "{}", ";"]
        return self.cluster.on_node(pod["spec"]["nodeName"], *find, check=False).split()

    @contextmanager
    def cordoned(self, node):
        self.cluster.kubectl("cordon", node)
        try:
            yield
        finally:
            self.cluster.kubectl("uncordon", node)


@contextmanager
def running(directory, **settings):
    """The caller is in the control plane's network for as long as it lasts."""
    with kubernetes.running(directory) as cluster:
        cluster.install(settings=settings)
        headers = {"Authorization": f"Bearer {(key := cluster.api_key())}"}
        with (
            cluster.entered(),
            Client(cluster.api_url, key) as client,
            httpx.Client(
                base_url=cluster.api_url, headers=headers, timeout=WAIT_TIMEOUT_S, trust_env=False
            ) as http,
        ):
            installation = Installation(cluster, client, http)
            try:
                installation.wait_ready()
                installation.wait_warm()
                yield installation
            finally:
                (directory / "report").write_text(cluster.report())
