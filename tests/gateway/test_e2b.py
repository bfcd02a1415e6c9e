"""E2B's network options, through its SDK, as the origins see them."""

import json
import subprocess
import textwrap

import pytest

from space.model import limits
from tests.harness import e2b
from tests.harness.lab import OTHER, SHARED
from tests.harness.waiting import eventually

_PRELUDE = """
from e2b import *

def curl(sandbox, url, *more):
    # Where the gateway need not read it, TLS goes to the lab, whose authority no guest knows.
    command = f"curl -ksS --max-time 120 {' '.join(more)} {url} 2>&1; true"
    return sandbox.commands.run(command, timeout=0).stdout

def reaches(sandbox, *names):
    return [name for name in names if '"headers"' in curl(sandbox, f"https://{name}/echo")]
"""
NAMES = '"allowed.test", "forbidden.test", "other.test", "private.test", "host.test"'


@pytest.fixture(scope="module", autouse=True)
def installed_sdk():
    """Installs it before a test enters the lab, which reaches no mirror."""
    e2b.python_of("new")


def run(server, program):
    argv = [e2b.python_of("new"), "-P", "-c", _PRELUDE + textwrap.dedent(program)]
    done = subprocess.run(argv, env=e2b.environment(server), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_internet_is_open_by_default_and_allow_wins(server):
    printed = run(
        server,
        f"""
        sandbox = Sandbox.create()
        print(*reaches(sandbox, {NAMES}))
        for network in (
            dict(deny_out=["{SHARED}"]),
            dict(deny_out=["11.22.0.0/24"], allow_out=["{OTHER}"]),
            dict(deny_out=["11.22.0.0/24"], allow_out=["allowed.test"]),
            dict(deny_out=[ALL_TRAFFIC], allow_out=["allowed.test"]),
            dict(allow_internet_access=False),
            dict(),
        ):
            sandbox.update_network(network)
            print(*reaches(sandbox, {NAMES}))
        print(*reaches(Sandbox.create(allow_internet_access=False), {NAMES}))
        """,
    )
    public = "allowed.test forbidden.test other.test"
    assert printed == [public, "other.test", "other.test", "allowed.test", "allowed.test", "", public, ""]


def test_headers_go_out_and_never_come_back(lab, server):
    printed = run(
        server,
        """
        secret = Secret.create("Token", "stored-value-1")
        headers = {"Authorization": "Bearer literal-value", "X-Key": f"k={Secret.fill(secret)}"}
        headers |= {"X-Env": "ho", "Accept": "application/json"}
        rules = {"Allowed.test": [{"transform": {"headers": headers}}]}
        sandbox = Sandbox.create(network={"rules": rules})
        print(curl(sandbox, "https://allowed.test/echo", "-H 'X-Env: own'").strip())
        print(sandbox.get_info())
        curl(sandbox, "https://forbidden.test/echo")
        Secret.update("token", "stored-value-2")
        [child] = sandbox.fork()
        moved = {"other.test": [{"transform": {"headers": {"X-Env": "moved-value"}}}]}
        sandbox.update_network({"rules": moved})
        for each, name in ((child, "allowed"), (sandbox, "allowed"), (sandbox, "other")):
            curl(each, f"https://{name}.test/echo")
        child.kill()
        closed = Sandbox.create(network={"rules": rules, "deny_out": [ALL_TRAFFIC]})
        assert not reaches(closed, "allowed.test")
        """,
    )
    assert [
        [request["headers"].get(name) for name in ("authorization", "x-key", "x-env")]
        for request in lab.seen("http")
    ] == [
        ["Bearer literal-value", "k=stored-value-1", "ho"],
        [None, None, None],
        ["Bearer literal-value", "k=stored-value-2", "ho"],
        [None, None, None],
        [None, None, "moved-value"],
    ]
    assert json.loads(printed[0])["headers"].keys() > {"host"}  # What is no secret garbles nothing.
    assert all("application/json" in line for line in printed)
    stored = str(server.sql("SELECT s::text FROM sandboxes s UNION ALL SELECT s::text FROM secrets s"))
    assert "-value" not in "".join(printed) + stored + server.logs()
    assert len([secret for secret in server.client.secrets() if secret.scope == "sandbox"]) == 1


def test_a_create_that_is_refused_late_leaves_no_sandbox(server):
    before = {info.id for info in server.client.list()}
    server.sql(
        """INSERT INTO secrets (id, organization_id, name, key_id, sealed)
        SELECT gen_random_uuid(), id, 'filler' || n, 'none', ''
        FROM organizations, generate_series(1, $1) n""",
        limits.MAX_SECRETS,
    )
    try:
        rules = {"allowed.test": [{"transform": {"headers": {"Authorization": "Bearer literal-value"}}}]}
        refused = server.http.post("/sandboxes", json={"templateID": "base", "network": {"rules": rules}})
    finally:
        server.sql("DELETE FROM secrets WHERE key_id = 'none'")
    assert f"{limits.MAX_SECRETS} secrets" in refused.text
    eventually(lambda: {info.id for info in server.client.list()} == before, "its deletion")
