"""Starts the cluster, and runs kubectl and helm against it."""

import base64
import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from space.host.postgres import installed_versions
from space.linux import commands
from tests.harness import s3
from tests.harness.kubernetes import image, members, network, tools
from tests.harness.kubernetes.network import CONTROL, NODES, ORIGIN, POD_RANGES, PODS, SERVICES
from tests.harness.lab import RESOLVER, ip
from tests.harness.postgres import PASSWORD
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually

CHART = image.ROOT / "deploy/helm/space"
RELEASE = NAMESPACE = "space"
SANDBOXES = "space-sandboxes"
CONTROLLER, API, DATA_PLANE = "10.79.0.70", "10.79.0.80", "10.79.0.81"

_SMALL = {"requests": {"cpu": "10m", "memory": "64Mi"}}


class Cluster:
    nodes = tuple(NODES)
    origin = ORIGIN
    """Serves HTTP on port 80, under any name that ends in .test."""
    api_url, data_plane_url = f"http://{API}:8080", f"http://{DATA_PLANE}:8080"
    database_url = f"postgresql://space:{PASSWORD}@{CONTROL}:5432/postgres"
    s3_url = f"http://{CONTROL}:9000"

    def __init__(self, directory, control, pids, env):
        self.directory = directory
        self._control, self._pids, self._env = control, pids, env
        self.values = {
            "image": {"repository": image.REPOSITORY, "tag": image.TAG, "pullPolicy": "Never"},
            "database": {"url": self.database_url},
            "objectStore": {
                "url": "s3://space",
                "endpoint": self.s3_url,
                "region": "us-east-1",
                "accessKeyId": s3.KEY_ID,
                "secretAccessKey": s3.SECRET_KEY,
            },
            "controller": {"clusterIP": CONTROLLER},
            "api": {"service": {"clusterIP": API}, "resources": _SMALL},
            "dataPlane": {"service": {"clusterIP": DATA_PLANE}, "resources": _SMALL},
            "worker": {"resources": _SMALL},
            "sandboxes": {"cpuShare": 0.1},
            "settings": {"egress_resolvers": [RESOLVER]},
        }

    def entered(self):
        """Sockets, threads and children that this thread makes in the block reach Services and Pods."""
        return self._control.entered()

    def kubectl(self, *arguments, stdin=None, check=True):
        """Returns kubectl's output. The default namespace is the release's."""
        with self.entered():
            return self._run(["kubectl", *arguments], stdin, check)

    def helm(self, *arguments, stdin=None, check=True):
        with self.entered():
            return self._run([tools.helm(), *arguments], stdin, check)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "--output=json", *arguments))

    def apply(self, *objects):
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("apply", "--filename=-", stdin=json.dumps(listed))

    def pods(self, component):
        namespace = SANDBOXES if component == "sandbox" else NAMESPACE
        selector = f"--selector=app.kubernetes.io/component={component}"
        return self.get("pods", f"--namespace={namespace}", selector)["items"]

    def install(self, *options, **values):
        """Installs or upgrades, with `values` merged over the lab's, and waits until all is ready."""
        (path := self.directory / "values.json").write_text(json.dumps(self.values))
        argv = ["upgrade", "--install", RELEASE, CHART, f"--values={path}", "--values=-"]
        try:
            self.helm(*argv, "--wait", f"--timeout={WAIT_TIMEOUT_S}s", *options, stdin=json.dumps(values))
        except AssertionError as error:
            error.add_note(self.report())
            raise

    def api_key(self):
        return base64.b64decode(self.get("secret", f"{RELEASE}-api-key")["data"]["api-key"]).decode().strip()

    def on_node(self, node, *argv, stdin=None, check=True):
        return self._run(["nsenter", "--all", f"--target={self._pids[node]}", *argv], stdin, check)

    def cut(self, node):
        ip(self._control, f"link set {node} down")

    def restore(self, node):
        ip(self._control, f"link set {node} up")

    def seen(self):
        """The origin's requests so far, each with `source`, `path` and `headers`."""
        return [json.loads(line) for line in (self.directory / "control/seen").read_text().splitlines()]

    def report(self):
        """Describes the Pods, warnings and logs, for a failure's message."""
        logs = ("logs", "--selector=app.kubernetes.io/name=space", "--prefix", "--tail=60", "--ignore-errors")
        warnings = ("get", "events", "--all-namespaces", "--field-selector=type=Warning")
        queries = [("get", "pods", "--all-namespaces", "--output=wide"), warnings, logs]
        return "\n".join(
            self.kubectl(*arguments, "--request-timeout=20s", check=False) for arguments in queries
        )

    def _run(self, argv, stdin, check):
        done = subprocess.run(
            argv, input=stdin or "", env=self._env, text=True, capture_output=True, timeout=3 * WAIT_TIMEOUT_S
        )
        assert not (check and done.returncode), f"{argv} failed:\n{done.stdout}{done.stderr}"
        return done.stdout


@contextmanager
def running(directory):
    """The members' logs stay in `directory`."""
    if os.geteuid() != 0:
        pytest.fail("the cluster's nodes need root", pytrace=False)
    if not members.own_cgroups():
        pytest.fail(
            "the cluster's nodes need cgroup v1, and this host has only v2. Run these tests on Debian 12, "
            "booted with systemd.unified_cgroup_hierarchy=0",
            pytrace=False,
        )
    tools.install_host_packages()
    tools.helm()  # Now, since the cluster's network has no route to the packages.
    env = {"PATH": f"{tools.kubernetes()}:{commands.PATH}", "HOME": str(directory)}
    env |= {"KUBECONFIG": str(directory / "kubeconfig"), "PODS": PODS, "RESOLVER": RESOLVER}
    services = {
        "CONTROL": CONTROL,
        "SERVICES": SERVICES,
        "ORIGIN": ORIGIN,
        "PYTHON": sys.executable,
        "POSTGRES": str(max(installed_versions().items())[1]),
        "DATABASE_PASSWORD": PASSWORD,
        "MINIO": str(s3.program()),
        "MINIO_ROOT_USER": s3.KEY_ID,
        "MINIO_ROOT_PASSWORD": s3.SECRET_KEY,
    }
    images = image.containerd_root()
    (control := directory / "control").mkdir(parents=True)
    (control / "seen").touch()
    _write_credentials(directory)
    with ExitStack() as stack:
        namespaces, pids = network.wire(stack), {}
        stack.enter_context(members.member("control.sh", control, namespaces["control"], env | services))
        for name, address in NODES.items():
            (lib := directory / name / "lib").mkdir(parents=True)
            stack.callback(commands.run, ["rm", "-rf", "--one-file-system", lib], timeout_s=WAIT_TIMEOUT_S)
            image.clone(images, lib / "containerd")
            own = {"ADDRESS": address, "POD_RANGE": POD_RANGES[name], "PAUSE": image.PAUSE}
            pids[name] = stack.enter_context(
                members.member("node.sh", lib.parent, namespaces[name], env | own)
            )
        cluster = Cluster(directory, namespaces["control"], pids, env)
        _wait_ready(cluster)
        yield cluster


def _write_credentials(directory):
    """All of Kubernetes' own components share one administrator's token."""
    names = f"subjectAltName=IP:{CONTROL},IP:10.79.0.1,DNS:kubernetes.default.svc"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "tls.key"]
    certificate = ["-days", "7", "-subj", "/CN=lab", "-addext", names, "-out", "tls.crt"]
    commands.run(["openssl", "req", "-x509", *key, *certificate], cwd=directory)
    commands.run(["openssl", "genrsa", "-out", "accounts.key", "2048"], cwd=directory)
    token = secrets.token_hex(16)
    (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    server = {"server": f"https://{CONTROL}:6443", "certificate-authority": str(directory / "tls.crt")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab", "namespace": NAMESPACE}}],
        "clusters": [{"name": "lab", "cluster": server}],
        "users": [{"name": "lab", "user": {"token": token}}],
    }
    (directory / "kubeconfig").touch(0o600)
    (directory / "kubeconfig").write_text(json.dumps(config))


def _wait_ready(cluster):
    def is_listening(*address):
        with cluster.entered(), socket.socket() as probe:
            probe.settimeout(1)
            return probe.connect_ex(address) == 0

    # The last is the API server's Service, which answers once a node is registered and the proxy is at work.
    for address in ((CONTROL, 5432), (CONTROL, 9000), (ORIGIN, 80), ("10.79.0.1", 443)):
        eventually(lambda address=address: is_listening(*address), f"{address}; see {cluster.directory}")
    cluster.kubectl("create", "namespace", NAMESPACE)
    waiting = ("wait", "--for=create", f"--timeout={WAIT_TIMEOUT_S}s")
    cluster.kubectl(*waiting, "serviceaccount/default")
    for node in NODES:
        cluster.kubectl(*waiting, "--for=condition=Ready", f"node/{node}")
