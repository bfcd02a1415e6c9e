"""Work on a joined host, and between two."""

import asyncio
import hashlib
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from space import Sandbox, credential, policy
from space.certificates import Authority, new_authority
from space.model.errors import CapacityUnavailable, Conflict, Forbidden, Unauthorized
from space.model.nodes import HostPort, Peer, PeerRole
from space.rpc.cluster.identity import ClusterCredentials, ClusterIdentity, new_pair
from space.rpc.cluster.tls import TlsConnection
from tests.harness.cluster import CONTROLLER, FAR
from tests.harness.counter import Counter
from tests.harness.guest import curl
from tests.harness.images import busybox_layer, load
from tests.harness.waiting import eventually

pytestmark = pytest.mark.slow

RELAY = f"{FAR}:7071"


def test_commands_files_ports_and_egress_cross_the_link(cluster):
    cluster.client.set_secret("token", "hunter222", hosts="allowed.test")
    rules = policy(credentials=[credential("token", "allowed.test")])
    sandbox, data = cluster.create("far", network_policy=rules), os.urandom(20_000_000)
    sandbox.files.write("/tmp/data", data)
    assert sandbox.run("sha256sum </tmp/data").stdout.split()[0] == hashlib.sha256(data).hexdigest()
    assert sandbox.files.read("/tmp/data") == data
    assert sandbox.run("tr a-z A-Z", input="input").stdout == "INPUT"

    # It answers only after the end of its input, which TLS itself cannot carry.
    accept = "import socket; c = socket.create_server(('', 7)).accept()[0]"
    server = f"{accept}; c.sendall(c.makefile('rb').read()[::-1])"
    sandbox.start(["python3", "-c", server])
    eventually(lambda: ":0007 " in sandbox.run("cat /proc/net/tcp").stdout, "the server")
    with sandbox.ports.forward(7) as way, socket.create_connection(("127.0.0.1", way.port)) as connection:
        connection.sendall(b"abc")
        connection.shutdown(socket.SHUT_WR)
        assert connection.makefile("rb").read() == b"cba"

    curl(sandbox, "https://allowed.test/", "https://other.test/")
    assert [request["headers"]["authorization"] for request in cluster.lab.seen("http")] == [
        "Bearer hunter222"
    ]
    decisions = {(event.name, event.decision) for event in sandbox.egress_events()}
    assert decisions == {("allowed.test", "allow"), ("other.test", "deny")}


def test_a_drained_sandbox_wakes_on_the_other_host_with_its_process_stream_and_network(cluster):
    sandbox = cluster.create("far", network_policy=policy(["allowed.test"]))
    counter, [child] = Counter(sandbox), sandbox.fork()
    assert child.info().node == "far"
    cluster.local.cli("admin", "nodes", "drain", "FAR")
    assert cluster.nodes()["far"].state == "drained"
    assert {each.info().state for each in (sandbox, child)} == {"suspended"}
    sandbox.wake()
    assert sandbox.info().node == "local"
    counter.assert_counts_on(sandbox)
    curl(sandbox, "https://allowed.test/")
    assert cluster.lab.hosts_requested() == {"allowed.test"}

    cluster.client.nodes.cordon("local")
    with pytest.raises(CapacityUnavailable, match="no node"):
        child.wake()
    cluster.client.nodes.uncordon("far")
    assert child.run("echo back").stdout == "back\n"
    assert child.info().node == "far"


@pytest.mark.parametrize("node", [pytest.param("local", marks=pytest.mark.exhaustive), "far"])
def test_a_template_and_a_volume_made_on_one_host_work_on_the_other(
    cluster, tmp_path, tmp_path_factory, node
):
    """Both ways round, so that once the upload is on another host than the build's sandbox."""
    (tmp_path / "Dockerfile").write_text("FROM tiny\nCOPY note /note\nRUN echo built >>/note\n")
    (tmp_path / "note").write_text(f"{node}\n")
    cluster.client.volumes.create(node, size_mib=64)
    with cluster.only_on(node):
        load(
            cluster.local,
            tmp_path_factory.mktemp("tiny"),
            "tiny",
            busybox_layer(cluster.local, "sh", "cat", "cp"),
        )
        cluster.local.cli("template", "build", node, tmp_path)
        with cluster.client.create(node, volumes={"/data": node}) as writer:
            writer.run("cp /note /data/").check()
    reader = cluster.create({"local": "far", "far": "local"}[node], node, volumes={"/data": node})
    assert reader.run("cat /note /data/note").stdout == f"{node}\nbuilt\n" * 2


def test_a_second_api_shares_the_work_and_a_data_plane_only_streams(cluster):
    invitation = cluster.client.nodes.invite_data_plane()
    with cluster.api(8081) as (process, second), cluster.api(8082, invitation=invitation):
        sandbox = cluster.create("far", network_policy=policy(["allowed.test"]))
        through_second = Sandbox(sandbox.id, second)
        curl(through_second, "https://allowed.test/")
        with ThreadPoolExecutor() as threads:  # Both collect the same batch.
            list(threads.map(Sandbox.egress_events, [sandbox, through_second] * 4))
        assert sum(event.count for event in sandbox.egress_events() if event.kind == "http") == 1

        command = {"command": ["echo", "streamed"]}
        session = cluster.local.http.post(f"/v1/sandboxes/{sandbox.id}/commands", json=command).json()
        cluster.client.nodes.drain("far")
        cluster.wait_state("far", "drained")  # So the data plane must have it woken.
        with cluster.local.http_with(session["attach"]["token"]) as http:
            events = http.get(f"http://127.0.0.1:8082/v1/sessions/{session['session_id']}/events").text
        assert '"exit_code": 0' in events
        assert cluster.local.http.get("http://127.0.0.1:8082/v1/sandboxes").status_code == 404

        counter = Counter(sandbox)
        with cluster.local.http_with(cluster.local.api_key) as http:
            url = f"http://127.0.0.1:8081/v1/sandboxes/{sandbox.id}:suspend"
            assert http.post(url, headers={"Prefer": "respond-async"}).status_code == 202
        process.kill()
        eventually(lambda: sandbox.info().state == "suspended", "the first api to finish the suspend")
        sandbox.wake()
        counter.assert_counts_on(sandbox)


def ask(held, address, method, **arguments):
    async def call():
        identity = ClusterIdentity(held)
        link = await TlsConnection.open(identity, HostPort.parse(address), lambda _: True)
        try:
            await link.send({"method": method, "arguments": arguments})
            return await link.result()
        finally:
            link.hang_up()

    return asyncio.run(call())


def issue(cluster, role, *names, lasting=timedelta(1)):
    authority = Authority(cluster.local.installation.cluster_authority_file.read_bytes())
    return ClusterCredentials.issue(authority, Peer(role, *names), lasting, [])


@pytest.mark.parametrize("address", [RELAY, CONTROLLER])
def test_a_call_needs_a_current_certificate_of_the_clusters_own(cluster, address, monkeypatch):
    role, call = (PeerRole.CONTROLLER, "statuses") if address == RELAY else (PeerRole.DATA_PLANE, "renew")
    arguments = {"public_key": new_pair()[1]} if call == "renew" else {}
    ours = issue(cluster, role)
    assert ask(ours, address, call, **arguments) is not None

    theirs = ClusterCredentials.issue(
        Authority(b"".join(new_authority("Another"))), Peer(role), timedelta(1), []
    )
    trusting_us = ClusterCredentials([], ours.authority, theirs.certificate, theirs.key)
    for held in (trusting_us, issue(cluster, role, lasting=timedelta(seconds=-5))):
        with pytest.raises(ConnectionError):
            ask(held, address, call, **arguments)
    monkeypatch.setattr(
        "space.rpc.cluster.identity.load_chain", lambda *_: None
    )  # It then shows no certificate.
    with pytest.raises(ConnectionError):
        ask(ours, address, call, **arguments)


@pytest.mark.parametrize(
    ("address", "role", "call"),
    [
        *((RELAY, role, "statuses") for role in (PeerRole.WORKER, PeerRole.INVITED, PeerRole.DATA_PLANE)),
        (RELAY, PeerRole.WORKER, "connect"),
        (RELAY, PeerRole.DATA_PLANE, "gateway"),
        (RELAY, PeerRole.CONTROLLER, "extend"),
        *(
            (CONTROLLER, role, "greet")
            for role in (PeerRole.CONTROLLER, PeerRole.INVITED, PeerRole.DATA_PLANE)
        ),
        (CONTROLLER, PeerRole.INVITED, "renew"),
        (CONTROLLER, PeerRole.WORKER, "enrol"),
    ],
)
def test_a_role_makes_only_its_own_calls(shared_cluster, address, role, call):
    with pytest.raises(Forbidden, match=f"role {role}"):
        ask(issue(shared_cluster, role), address, call)


def test_certificates_are_renewed_under_an_open_stream(cluster):
    def certificate():
        return json.loads(cluster.far.installation.membership_file.read_text())["certificate"]

    sandbox, first = cluster.create("far"), certificate()
    counter = Counter(sandbox)
    eventually(lambda: certificate() != first, "a renewal")
    counter.assert_counts_on(sandbox)
    assert "lost" not in cluster.local.logs()


def test_an_invitation_works_once_and_only_an_operator_makes_one(cluster):
    used = ClusterCredentials.read(cluster.directory / "invitation")
    with pytest.raises(Unauthorized, match="has been used"):
        ask(used, CONTROLLER, "enrol", public_key=new_pair()[1], token=None)
    with pytest.raises(Unauthorized, match="removed or replaced"):
        ask(issue(cluster, PeerRole.WORKER, "far", "stale"), CONTROLLER, "renew", public_key=new_pair()[1])
    for change in (cluster.client.nodes.invite, cluster.client.nodes.remove):
        with pytest.raises(Conflict, match="wait until it is lost"):
            change("far")
    with cluster.local.http_with(cluster.local.key_for("tenant")) as tenant:
        assert tenant.get("/v1/nodes").status_code == 403
        assert tenant.post("/v1/nodes:invite", json={"name": "mine"}).status_code == 403
        assert tenant.post("/v1/nodes/far:drain").status_code == 403
    assert (
        "is not an invitation"
        in cluster.far.cli(
            "--data-dir", cluster.directory / "other", "up", "--join", __file__, check=False
        ).stderr
    )
