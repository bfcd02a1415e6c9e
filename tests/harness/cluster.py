"""Two hosts in the lab's namespaces: `local`, which has the api, and `far`, whose cable can be pulled."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

from space import Client
from space.host import postgres
from space.linux.netns import NetworkNamespace
from tests.harness.lab import HOST, RESOLVER, ip, running_lab
from tests.harness.loopback import wait_answering
from tests.harness.server import SPACE, installed
from tests.harness.waiting import eventually

NEAR, FAR = "10.7.0.1", "10.7.0.2"
CONTROLLER, SECOND_CONTROLLER = f"{NEAR}:7070", f"{NEAR}:7072"


class Cluster:
    def __init__(self, lab, directory, local, far, far_network):
        self.lab, self.directory, self.local, self.far, self.far_network = (
            lab,
            directory,
            local,
            far,
            far_network,
        )

    @property
    def client(self):
        return self.local.client

    def nodes(self):
        return {node.name: node for node in self.client.nodes.list()}

    def wait_state(self, name, state):
        eventually(lambda: self.nodes()[name].state == state, f"{name} to be {state}")

    def start_far(self, *arguments):
        with self.far_network.entered():
            return self.far.up(*arguments)

    @contextmanager
    def only_on(self, name):
        others = self.nodes().keys() - {name}
        for other in others:
            self.client.nodes.cordon(other)
        try:
            yield
        finally:
            for other in others:
                self.client.nodes.uncordon(other)

    def create(self, node, *arguments, **options):
        with self.only_on(node):
            sandbox = self.client.create(*arguments, **options)
        assert sandbox.info().node == node
        return sandbox

    @contextmanager
    def partitioned(self):
        ip(self.lab.host, "link set far down")
        try:
            yield
        finally:
            ip(self.lab.host, "link set far up")

    @contextmanager
    def api(self, port, *, invitation=None):
        """Another api's process and a client of it. With an invitation, it is only a data plane."""
        keys = self.directory / f"api-{port}" / "keys"
        shutil.copytree(self.local.installation.keyring_file.parent, keys, dirs_exist_ok=True)
        env = self.local.env | {
            "SPACE_DATA_DIR": str(keys.parent),
            "SPACE_DATABASE_URL": postgres.url(self.local.installation),
            "SPACE_PORT": str(port),
            "SPACE_CONTROLLER_LISTEN": SECOND_CONTROLLER,
        }
        if invitation:
            (keys / "cluster.pem").unlink()
            (keys / "invitation").write_text(invitation)
            env["SPACE_API_ROLE"] = "data"
        url = f"http://127.0.0.1:{port}"

        with (keys.parent / "log").open("w") as log:
            process = subprocess.Popen([*SPACE, "serve", "api"], env=env, stderr=log)
        try:
            wait_answering(process, f"{url}/healthz", keys.parent / "log")
            with Client(url, self.local.api_key) as client:
                yield process, client
        finally:
            process.kill()
            process.wait()
        assert "Traceback" not in (keys.parent / "log").read_text()


@contextmanager
def two_hosts(directory, data_dirs, **settings):
    """The caller is inside the lab for as long as it lasts."""
    settings |= {"runtimes": "gvisor", "egress_resolvers": RESOLVER, "object_store": directory / "objects"}
    settings.setdefault("queue_timeout_s", 1)  # Tests cordon every node, and expect the refusal.
    with ExitStack() as stack:
        lab = stack.enter_context(running_lab(directory))
        stack.callback((network := NetworkNamespace.create()).close)
        ip(lab.host, f"link add far up type veth peer name near netns {network.path}")
        ip(lab.host, f"address add {NEAR}/24 dev far")
        ip(network, "link set lo up", "link set near up", f"address add {FAR}/24 dev near")
        ip(network, f"route add default via {NEAR}")
        ip(lab.internet, f"route add 10.7.0.0/24 via {HOST}")
        settings["egress_ca_file"] = lab.authority
        local = stack.enter_context(installed(data_dirs(), controller=CONTROLLER, **settings))
        far = stack.enter_context(
            installed(data_dirs(), controller=f"{CONTROLLER},{SECOND_CONTROLLER}", **settings)
        )
        # Out here, where a set-up that has something to build can reach the mirrors.
        local.cli("setup")
        stack.enter_context(lab.host.entered())
        with os.fdopen(os.open("/proc/sys/net/ipv4/ip_forward", os.O_WRONLY), "w") as forwarding:
            forwarding.write("1")
        local.up()
        cluster = Cluster(lab, directory, local, far, network)
        invitation = local.cli("admin", "nodes", "invite", "far").stdout
        (directory / "invitation").write_text(invitation, encoding="utf-8-sig", newline="\r\n")
        cluster.start_far("--join", directory / "invitation")
        for name in ("local", "far"):
            cluster.wait_state(name, "ready")
        eventually(lambda: local.sql("SELECT FROM templates WHERE is_stored"), "the base template")
        yield cluster
