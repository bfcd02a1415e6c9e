"""Changing policies, reading the log, and the operator's settings."""

import json
import pwd
import signal
from pathlib import Path

import pytest

from space import Client, Forbidden, policy
from tests.harness import host
from tests.harness.guest import curl, talk
from tests.harness.lab import OTHER, PRIVATE, RESOLVER, SHARED
from tests.harness.server import installed
from tests.harness.waiting import eventually

TICKING = """
import socket, sys, time
connection = socket.create_connection((sys.argv[1], 5432))
while connection.recv(99):
    print("tick", flush=True)
    time.sleep(0.1)
    connection.send(b"x")
"""


def test_a_change_cuts_only_the_connections_that_it_forbids(create):
    sandbox = create("allowed.test", "other.test", f"{SHARED}:5432", f"{OTHER}:5432")
    streams = [
        sandbox.stream(["curl", "-sSN", f"https://{name}/events"]) for name in ("allowed.test", "other.test")
    ]
    streams += [sandbox.stream(["python3", "-c", TICKING, address]) for address in (SHARED, OTHER)]
    assert all(b"tick" in next(iter(stream)).data for stream in streams)
    sandbox.set_network_policy(policy(["other.test", OTHER]))
    assert all(stream.wait().exit_code for stream in streams[::2])
    assert {process.id for process in sandbox.processes()} == {stream.id for stream in streams[1::2]}
    assert sandbox.network_policy()["egress"]["allow"] == [{"domain": "other.test"}, {"ip": OTHER}]

    sandbox.set_network_policy(None)
    assert all(stream.wait().exit_code for stream in streams[1::2])
    assert (sandbox.network_policy(), sandbox.info().state) == (None, "running")


def test_an_empty_policy_allows_nothing_whatever_the_templates_does(server):
    inheriting, closed = server.client.create("tools"), server.client.create("tools", network_policy={})
    fetch = ["curl", "-sSf", "https://allowed.test/"]
    inheriting.run(fetch).check()
    assert closed.run(fetch).exit_code
    inheriting.set_network_policy({})
    assert inheriting.run(fetch).exit_code


def test_a_new_deny_cuts_what_was_passing_unread(create):
    sandbox = create("*")
    stream = sandbox.stream(["curl", "-ksSN", "https://forbidden.test/events"])
    assert b"tick" in next(iter(stream)).data
    sandbox.set_network_policy(policy(["*"], deny=["forbidden.test"]))
    assert stream.wait().exit_code != 0


@pytest.mark.parametrize("service", ["api", "worker"])
def test_traffic_and_its_record_outlive_a_killed_service(server, create, service):
    sandbox = create("allowed.test")
    stream = sandbox.stream(["curl", "-sSN", "https://allowed.test/events"])
    assert b"tick" in next(iter(stream)).data
    server.kill(service)
    eventually(lambda: server.http.get(f"/v1/sandboxes/{sandbox.id}/processes").is_success, "the server")
    assert [process.id for process in sandbox.processes()] == [stream.id]
    assert "http" in [event.kind for event in sandbox.egress_events()]
    sandbox.set_network_policy(policy(["other.test"]))
    assert curl(sandbox, "https://other.test") == "other.test\n"


def test_denials_become_a_policy_that_works(server, create, tmp_path):
    sandbox = create("allowed.test", deny=["forbidden.test"])
    for name in ("other.test", "forbidden.test"):
        curl(sandbox, f"https://{name}")
    for address in (OTHER, PRIVATE):
        talk(sandbox, address, 5432, "")
    suggested = server.cli("egress", "suggest", sandbox.id).stdout
    assert json.loads(suggested)["egress"]["allow"] == [
        {"domain": "allowed.test"},
        {"domain": "other.test"},
        {"ip": OTHER, "ports": [5432]},
    ]
    (tmp_path / "policy.json").write_text(suggested, "utf-16", newline="\r\n")
    server.cli("egress", "set", sandbox.id, "--policy", tmp_path / "policy.json")
    assert server.cli("egress", "show", sandbox.id).stdout == suggested
    assert (curl(sandbox, "https://other.test"), talk(sandbox, OTHER, 5432, "")) == (
        "other.test\n",
        [f"{OTHER}\n"],
    )


def test_run_allows_adds_secrets_and_repeats_denials(lab, server):
    with server.spawn("secret", "set", "key", "--host", "other.test", stdin=-1) as setting:
        assert setting.communicate(b"from-a-pipe\n") == (b"", b"")
    server.cli("secret", "bind", "key", "--host", "allowed.test,*.other.test:8443", "--header", "X-Key")
    assert "allowed.test *.other.test:8443" in server.cli("secret", "ls").stdout
    script = "curl -s https://allowed.test/v1; curl -s https://mirror.test; curl -s https://forbidden.test"
    done = server.cli(
        "run",
        "--secret",
        "key@allowed.test/v1=X-Key: k {}",
        "--profile",
        "mirrors",
        "sh",
        "-c",
        script,
        check=False,
    )
    assert (done.stdout, done.returncode) == ("allowed.test\nmirror.test\n", 6)
    assert done.stderr.endswith("egress policy; to allow it, add --allow forbidden.test\n")
    assert lab.seen("http")[0]["headers"]["x-key"] == "k from-a-pipe"
    assert server.cli("egress", "profiles").stdout == "mirrors: mirror.test other.test\n"
    assert (
        "write 'example.com'"
        in server.cli("run", "--allow", "https://example.com/x", "true", check=False).stderr
    )


def test_the_log_can_be_followed_and_outlives_its_sandbox_until_it_expires(server, create):
    sandbox = create("allowed.test")
    with server.spawn("egress", "log", "--follow", "--denied", sandbox.id) as log:
        curl(sandbox, "https://allowed.test/[1-30]", "https://other.test")
        assert b"deny  dns  other.test" in log.stdout.readline()
        log.send_signal(signal.SIGINT)
    sandbox.delete()
    events = [
        json.loads(line) for line in server.cli("egress", "log", "--json", sandbox.id).stdout.splitlines()
    ]
    requests = [event for event in events if event["kind"] == "http"]
    assert sum(event["count"] for event in requests) == 30
    assert {(event["name"], event["address"], event["port"], event["rule"]) for event in requests} == {
        ("allowed.test", SHARED, 443, "allowed.test")
    }

    server.sql("UPDATE egress_events SET at = at - interval '31 days' WHERE is_allowed")
    server.kill("api")
    eventually(
        lambda: {event.decision for event in server.client.egress_events(sandbox.id)} == {"deny"},
        "the pruning",
    )


def test_the_gateway_is_unprivileged_and_sees_neither_worker_nor_database(server):
    [process] = host.children(server.pid("gateway"))
    assert pwd.getpwuid(int(host.status(process)["Uid"][0])).pw_name == "space-gateway"
    assert Path(f"/proc/{process}/mem").stat().st_uid == 0
    installation = server.installation
    for path in (installation.worker_socket, installation.database_socket_dir, installation.data_dir):
        assert (path.exists(), Path(f"/proc/{process}/root{path}").exists()) == (True, False)


@pytest.fixture
def strict_server(shared_lab, data_dirs):
    settings = {
        "egress_ceiling": "*.allowed.test,allowed.test",
        "gateway_separates_organizations": True,
        "gateway_processes": 1,
    }
    with installed(
        data_dirs(),
        runtimes="gvisor",
        egress_resolvers=RESOLVER,
        egress_ca_file=shared_lab.authority,
        **settings,
    ) as made:
        made.cli("setup")
        with shared_lab.host.entered():
            made.up()
            yield made


def test_the_operators_ceiling_and_separate_processes(strict_server):
    client = strict_server.client
    with pytest.raises(Forbidden, match="test is beyond the operator's egress ceiling"):
        client.create(network_policy=policy(["other.test"]))
    with pytest.raises(Forbidden, match="egress_permit_exemptions"):
        client.create(network_policy=policy(["allowed.test"]) | {"tls_interception": "off"})
    sandbox = client.create(network_policy=policy(["*"]))
    assert curl(sandbox, "https://api.allowed.test") == "api.allowed.test\n"
    assert "ceiling" in curl(sandbox, "--resolve", f"forbidden.test:443:{SHARED}", "https://forbidden.test")
    assert "but a request named" in curl(sandbox, "-H", "Host: forbidden.test", "https://allowed.test")

    with Client(strict_server.url, strict_server.key_for("strangers")) as strangers:
        assert (
            curl(strangers.create(network_policy=policy(["allowed.test"])), "https://allowed.test")
            == "allowed.test\n"
        )
    assert len(host.children(strict_server.pid("gateway"))) == 2


def test_a_stored_profile_changes_under_running_sandboxes(server, create):
    def reached():
        return [curl(sandbox, f"https://{name}") == f"{name}\n" for name in ("allowed.test", "other.test")]

    server.cli("admin", "profiles", "set", "Partners", "allowed.test")
    sandbox = create(profiles=["partners"])
    assert reached() == [True, False]
    server.cli("admin", "profiles", "set", "partners", "other.test")
    assert reached() == [False, True]
    server.cli("admin", "profiles", "delete", "partners")
    assert reached() == [False, False]
    assert server.http.put("/v1/egress-profiles/mirrors", json={"allow": []}).status_code == 409
    assert (
        server.http.put("/v1/egress-profiles/inside", json={"allow": ["192.168.0.0/16"]}).status_code == 403
    )
