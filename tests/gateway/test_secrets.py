import base64
import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlencode

import pytest

from space import Client, NotFound, Sandbox, credential, policy
from space.host import postgres
from tests.harness import host
from tests.harness.guest import curl
from tests.harness.terminal import until

SECRET = "s3cret/Token+0123456789"
HOSTS = ["allowed.test:443,8443", "other.test", "impostor.test"]
BOTH_VERSIONS = pytest.mark.parametrize("name", ["allowed.test", "other.test"], ids=["http2", "http1"])


def sent(lab, sandbox, *arguments, header="authorization"):
    """The header as the origin received it."""
    count = len(lab.seen("http"))
    said = curl(sandbox, *arguments)
    assert len(lab.seen("http")) > count, said
    return lab.seen("http")[-1]["headers"].get(header)


@BOTH_VERSIONS
def test_a_secret_goes_only_where_its_rule_says(lab, server, create, name):
    server.client.set_secret("token", f"\ufeff{SECRET}\r\n", hosts=HOSTS)
    sandbox = create(
        "api.allowed.test", credentials=[credential("token", name, path_prefix="/v1", methods=["get"])]
    )
    assert (
        sent(lab, sandbox, "-H", "Authorization: a", "-H", "authorization: b", f"https://{name}/v1/x?y")
        == f"Bearer {SECRET}"
    )
    for arguments in (
        [f"https://{name}/v10"],
        ["--path-as-is", f"https://{name}/v1/../admin"],
        ["--path-as-is", f"https://{name}/v1/%2e%2e/admin"],
        ["-X", "DELETE", f"https://{name}/v1/x"],
        [f"http://{name}/v1/x"],
        ["https://api.allowed.test/v1/x"],
        ["-L", f"https://{name}/v1/redirect?to=https://api.allowed.test/v1/x"],
    ):
        assert sent(lab, sandbox, *arguments) is None
    used = [(event.method, event.path, event.secrets) for event in sandbox.egress_events() if event.secrets]
    assert used == [("GET", "/v1/x", ["token"]), ("GET", "/v1/redirect", ["token"])]


@BOTH_VERSIONS
def test_an_echo_is_masked(lab, server, create, name):
    server.client.set_secret("token", SECRET, hosts=HOSTS, headers="X-Key")
    rules = [credential("token", name, basic_user="me"), credential("token", name, header="X-Key")]
    sandbox, basic = create(credentials=rules), base64.b64encode(f"me:{SECRET}".encode()).decode()
    for path in ("echo", "pieces", "gzip"):
        echoed = json.loads(curl(sandbox, "--compressed", f"https://{name}/{path}"))["headers"]
        for shown, value in (
            (echoed["authorization"].removeprefix("Basic "), basic),
            (echoed["x-key"], SECRET),
        ):
            start = len(value) // 2 if path == "pieces" else 0  # The origin could stall there.
            assert shown[start:] == "*" * len(value[start:])
    assert lab.seen("http")[-1]["headers"]["authorization"] == f"Basic {basic}"
    assert "x-echo: Basic ****" in curl(sandbox, "-i", f"https://{name}/echo")
    assert "cannot be masked" in curl(sandbox, f"https://{name}/br")


@BOTH_VERSIONS
def test_a_stream_that_pauses_on_the_start_of_a_secret_shows_all_but_a_secret(server, create, name):
    server.client.set_secret("token", SECRET, hosts=HOSTS)
    sandbox = create(credentials=[credential("token", name)])
    for sent_text, shown in ((f"<{SECRET[:4]}", f"<{SECRET[:4]}"), (f"<{SECRET[:-1]}", "<")):
        stream = sandbox.stream(["curl", "-sSN", f"https://{name}/pause?{urlencode({'after': sent_text})}"])
        assert until(stream, shown.encode()) == shown.encode()


@BOTH_VERSIONS
def test_a_secret_goes_in_the_query_and_the_guest_and_the_logs_never_have_it(lab, server, create, name):
    server.client.set_secret("token", SECRET, hosts=HOSTS, query_parameters=[])
    sandbox = create(credentials=[credential("token", name, query_parameter="key", path_prefix="/v1")])
    url = f"https://{name}/v1/echo?a=%20&KEY=mine&b"
    assert "may not go in the query parameter key; store it with --query key" in curl(sandbox, url)
    assert lab.seen("http") == []

    server.client.bind_secret("token", HOSTS, query_parameters="key")
    escaped = quote(SECRET, safe="")
    assert json.loads(curl(sandbox, url))["query"] == f"key={'*' * len(escaped)}&a=%20&b"
    curl(sandbox, f"https://{name}/v2?key=mine")
    assert "without #" in curl(sandbox, "--request-target", "/v1/a#b", f"https://{name}")
    assert [each["query"] for each in lab.seen("http")] == [f"key={escaped}&a=%20&b", "key=mine"]
    events = sandbox.egress_events(decision="allow")
    assert [(event.path, event.secrets) for event in events if event.secrets] == [("/v1/echo", ["token"])]
    assert "0123456789" not in str(sandbox.egress_events()) + server.logs()

    server.client.set_secret("token", "a rotated value")
    curl(sandbox, f"https://{name}/v1")
    assert lab.seen("http")[-1]["query"] == "key=a%20rotated%20value"


def test_a_secret_goes_to_another_port_and_under_an_open_policy(lab, server, create):
    server.client.set_secret("token", SECRET, hosts=HOSTS)
    sandbox = create("*", credentials=[credential("token", "allowed.test", port=8443)])
    assert sent(lab, sandbox, "https://allowed.test:8443") == f"Bearer {SECRET}"
    assert sent(lab, sandbox, "-k", "https://allowed.test") is None


def test_no_secret_goes_to_an_origin_that_cannot_prove_its_name(lab, server, create):
    server.client.set_secret("token", SECRET, hosts=HOSTS)
    assert "is not valid" in curl(
        create(credentials=[credential("token", "impostor.test")]), "https://impostor.test"
    )
    assert lab.seen("http") == []


def test_the_narrowest_scope_wins_and_changes_reach_a_running_sandbox(lab, server, create):
    sandbox, neighbour = (
        create(credentials=[credential("token", "allowed.test", format="{}")]) for _ in range(2)
    )
    scopes = [{"scope": "organization"}, {"scope": "project"}, {"scope": "sandbox", "sandbox_id": sandbox.id}]
    for scope in scopes:
        server.client.set_secret("token", f"of the {scope['scope']}", hosts=HOSTS, **scope)
        assert sent(lab, sandbox, "https://allowed.test") == f"of the {scope['scope']}"
    assert sent(lab, neighbour, "https://allowed.test") == "of the project"
    server.client.set_secret("token", "rotated value", **scopes[2])
    for scope, value in zip(
        scopes[::-1], ("rotated value", "of the project", "of the organization"), strict=True
    ):
        assert sent(lab, sandbox, "https://allowed.test") == value
        server.client.delete_secret("token", **scope)
    assert "token does not exist or has been revoked" in curl(sandbox, "https://allowed.test")
    with pytest.raises(NotFound):
        server.client.delete_secret("token")


@BOTH_VERSIONS
def test_revoking_a_secret_cuts_the_stream_that_it_opened(server, create, name):
    server.client.set_secret("token", "a wider one of the same name", scope="organization", hosts=HOSTS)
    server.client.set_secret("token", SECRET, hosts=HOSTS)
    stream = create(credentials=[credential("token", name)]).stream(
        ["curl", "-sSN", f"https://{name}/events"]
    )
    assert next(iter(stream)).data.startswith(b"d")
    server.client.delete_secret("token")
    assert stream.wait().exit_code != 0


@BOTH_VERSIONS
def test_no_policy_sends_a_secret_beyond_its_hosts(lab, server, create, name):
    server.client.set_secret("token", SECRET, hosts=[f"{name}:8443", f"*.{name}"])
    sandbox = create(credentials=[credential("token", name, methods=["get"])])
    assert f"token is not bound to {name}:443" in curl(sandbox, f"https://{name}")
    assert lab.seen("http") == []
    # Nor does the masking confirm a guess.
    assert SECRET in curl(sandbox, "-X", "POST", "-H", f"Authorization: {SECRET}", f"https://{name}/echo")

    server.client.bind_secret("token", name)
    assert sent(lab, sandbox, f"https://{name}") == f"Bearer {SECRET}"
    stream = sandbox.stream(["curl", "-sSN", f"https://{name}/events"])
    assert next(iter(stream)).data.startswith(b"d")
    server.client.bind_secret("token", "api.allowed.test")
    assert stream.wait().exit_code != 0


def test_no_policy_puts_a_secret_in_a_header_that_is_not_its_own(lab, server, create):
    server.client.set_secret("token", SECRET, hosts=HOSTS, headers=[])
    url, kept = "https://allowed.test", "x-amz-meta-a"
    usual = credential("token", "other.test", header="X-Api-Key")
    sandbox = create(credentials=[credential("token", "allowed.test", header=kept), usual])
    assert f"token may not go in the header {kept}" in curl(sandbox, url)
    assert lab.seen("http") == []
    assert sent(lab, sandbox, "https://other.test", header="x-api-key") == SECRET

    server.client.bind_secret("token", HOSTS, headers=kept.upper())
    assert sent(lab, sandbox, url, header=kept) == SECRET
    stream = sandbox.stream(["curl", "-sSN", f"{url}/events"])
    assert next(iter(stream)).data.startswith(b"d")
    server.client.bind_secret("token", HOSTS, headers=[])
    assert stream.wait().exit_code != 0


def test_a_rate_limit_is_the_secrets_not_the_sandboxs(lab, server, create):
    server.client.set_secret("token", SECRET, rate_limit_per_minute=2, hosts=HOSTS)
    first, second = (
        create(credentials=[credential("token", name)]) for name in ("allowed.test", "other.test")
    )
    options = ("-w", "%{http_code} %header{retry-after}\n", "-o", "/dev/null")
    said = curl(first, *options, "https://allowed.test/[1-3]") + curl(second, *options, "https://other.test")
    assert [line.split()[0] for line in said.splitlines()] == ["200", "200", "429", "429"]
    assert 0 < int(said.split()[-1]) <= 30
    assert len(lab.seen("http")) == 2


def test_another_organization_has_its_own(lab, server):
    server.client.set_secret("token", SECRET, scope="organization", hosts=HOSTS)
    mine = server.client.create()
    curl(mine, "https://allowed.test")
    with Client(server.url, server.key_for("strangers")) as strangers:
        assert strangers.secrets() == strangers.egress_events() == strangers.egress_events(mine.id) == []
        with pytest.raises(NotFound):
            strangers.set_secret("token", SECRET, sandbox_id=mine.id, hosts=HOSTS)
        with pytest.raises(NotFound):
            Sandbox(mine.id, strangers).set_network_policy(policy(["*"]))
        with pytest.raises(NotFound):
            Sandbox(mine.id, strangers).suggest_network_policy()
        with strangers.create(
            network_policy=policy(credentials=[credential("token", "allowed.test")])
        ) as theirs:
            assert "does not exist" in curl(theirs, "https://allowed.test")


def test_the_key_can_be_rotated_under_a_running_sandbox(lab, server, create):
    server.client.set_secret("token", SECRET, hosts=HOSTS)
    [before] = server.sql("SELECT key_id, sealed FROM secrets")
    assert "new key: 1." in server.cli("secret", "rotate-key").stderr
    [after] = server.sql("SELECT key_id, sealed FROM secrets")
    assert before[0] != after[0]
    assert (
        sent(lab, create(credentials=[credential("token", "allowed.test")]), "https://allowed.test")
        == f"Bearer {SECRET}"
    )

    server.sql("UPDATE secrets SET name = 'renamed'")
    assert "does not exist" in curl(
        create(credentials=[credential("renamed", "allowed.test")]), "https://allowed.test"
    )


def holds(pid, text):
    """Whether any readable memory of the process holds it."""
    with Path(f"/proc/{pid}/mem").open("rb", 0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
            if line.split()[1].startswith("rw"):
                for at in range(start, end, 2**24):
                    memory.seek(at)
                    if text in memory.read(min(2**24 + len(text), end - at)):
                        return True
    return False


def test_after_use_the_secret_is_nowhere_that_it_should_not_be(lab, server, create):
    secret, control = SECRET.encode(), b"a-marker-that-the-guest-holds"
    replies = str(server.client.set_secret("token", SECRET, hosts=HOSTS))
    sandbox = create(runtime="qemu", credentials=[credential("token", "allowed.test")])
    sandbox.run(
        'curl -sSi https://allowed.test/echo?[1-3] -H "X: $M" >/kept; sync', env={"M": control.decode()}
    ).check()
    assert lab.seen("http")[-1]["headers"]["authorization"] == f"Bearer {SECRET}"

    directory, cgroup = server.machine(sandbox)
    vmm = max(cgroup.pids(), key=host.resident_mib)
    assert (holds(vmm, control), holds(vmm, secret)) == (True, False)
    assert (file_holds(directory / "disk", control), file_holds(directory / "disk", secret)) == (True, False)

    for path in (
        "secrets",
        "egress-events",
        f"sandboxes/{sandbox.id}",
        f"sandboxes/{sandbox.id}/network-policy",
    ):
        replies += server.http.get(f"/v1/{path}").raise_for_status().text
    dump = subprocess.check_output(
        [postgres.programs_for(server.installation) / "pg_dump", postgres.url(server.installation)], text=True
    )
    for text in (replies, dump):
        assert "token" in text
    assert not any(form in replies + dump + server.logs() for form in (SECRET, secret.hex()))


def file_holds(path, text):
    """It reads only what is not a hole."""
    with path.open("rb", 0) as file, suppress(OSError):
        at = 0
        while True:
            at = file.seek(at, os.SEEK_DATA)
            if text in file.read(2**22 + len(text)):
                return True
            at += 2**22
    return False
