"""Ports, the options of a network as the API keeps them, and secrets. Nothing here leaves a sandbox."""

import os
import re

import e2b
import pytest

from sdk import Sandbox, Secret, everything, new_only, pages, sh, unique, visit

ECHO_SERVER = """
import http.server, json, ssl, sys

class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.send_response(418 if self.path == "/teapot" else 200)
        self.send_header("X-From", "guest")
        self.end_headers()
        self.wfile.write(json.dumps({"line": self.requestline, "headers": headers, "body": body}).encode())

    do_POST = do_GET

server = http.server.ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Echo)
if sys.argv[3:]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[3])
    server.socket = context.wrap_socket(server.socket, server_side=True)
print("listening", flush=True)
server.serve_forever()
"""
TOKEN = "E2B-Traffic-Access-Token"


def serve(sandbox, port, address="0.0.0.0", certificate=""):
    sandbox.files.write("echo.py", ECHO_SERVER)
    start = f"python3 echo.py {address} {port} {certificate} >{port}.log 2>&1 &"
    sh(sandbox, f"{start} until grep -qs listening {port}.log; do sleep 0.05; done")


def rule(host, **headers):
    return {host: [{"transform": {"headers": headers}}]}


@pytest.fixture
def secret():
    made = []

    def secret(value="first-value", **options):
        made.append(Secret.create(unique("secret"), value, **options))
        return made[-1]

    yield secret
    for info in made:
        Secret.destroy(info.secret_id)


def test_a_port_is_public(sandbox):
    serve(sandbox, 8000)
    host, domain = sandbox.get_host(8000), os.environ["E2B_DOMAIN"]
    assert re.fullmatch(rf"8000-{sandbox.sandbox_id}\.[0-9a-f]{{32}}\.{domain}", host)
    assert Sandbox.connect(sandbox.sandbox_id).get_host(8000) == host
    assert visit(sandbox, 8000, headers={"Host": f"8000-{sandbox.sandbox_id}.{domain}"}).status_code == 403

    reply = visit(sandbox, 8000, "/a%2Fb?c=d+e", "POST", {"Authorization": "Bearer mine"}, content="é")
    seen = reply.json()
    assert (seen["line"], seen["body"]) == ("POST /a%2Fb?c=d+e HTTP/1.1", "é")
    assert (seen["headers"]["host"], seen["headers"]["authorization"]) == (host, "Bearer mine")
    assert reply.headers["X-From"] == "guest"
    assert visit(sandbox, 8000, "/teapot").status_code == 418
    for path in ("/v1/sandboxes", "/v2/sandboxes", "/health", "/files"):
        assert visit(sandbox, 8000, path).json()["line"] == f"GET {path} HTTP/1.1"


def test_a_server_on_loopback_is_reached(sandbox):
    serve(sandbox, 8001, "127.0.0.1")
    assert visit(sandbox, 8001).headers["X-From"] == "guest"


def test_a_closed_port_is_a_bad_gateway(sandbox):
    reply = visit(sandbox, 8999)
    assert (reply.status_code, reply.json()["code"]) == (502, 502)
    assert "port is not open" in reply.json()["message"]


def test_the_interpreters_port_is_never_public(sandbox):
    serve(sandbox, 49999)
    assert visit(sandbox, 49999).status_code == 403
    assert visit(sandbox, 49999, headers=sandbox.connection_config.sandbox_headers).status_code == 200


def test_private_ports_take_their_own_token_until_the_sandbox_is_gone(create):
    private = create(network={"allow_public_traffic": False, "mask_request_host": "inner.test:${PORT}"})
    serve(private, 8000)
    network = private.get_info().network
    assert (network["allow_public_traffic"], network["mask_request_host"]) == (False, "inner.test:${PORT}")

    other = create(network={"allow_public_traffic": False})
    for headers in ({}, {TOKEN: "wrong"}, {TOKEN: other.traffic_access_token}):
        assert visit(private, 8000, headers=headers).status_code == 403
    allowed = {TOKEN: private.traffic_access_token}
    seen = visit(private, 8000, headers=allowed).json()["headers"]
    assert seen["host"] == "inner.test:8000"
    assert TOKEN.lower() not in seen

    private.pause()
    assert visit(private, 8000, headers=allowed).status_code == 502
    assert Sandbox.connect(private.sandbox_id).traffic_access_token == private.traffic_access_token
    assert visit(private, 8000, headers=allowed).status_code == 200

    private.kill()
    reply = visit(private, 8000, headers=allowed)
    assert (reply.status_code, reply.json()["code"]) == (502, 502)
    assert "was not found" in reply.json()["message"]


@new_only
def test_https_ports_and_loopback_that_is_kept_private(create):
    sandbox = create(network={"https_ports": [8443], "expose_localhost_ports": False})
    network = sandbox.get_info().network
    assert (network["https_ports"], network["expose_localhost_ports"]) == ([8443], False)
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key"
    sh(sandbox, f"openssl req -x509 {key} -subj /CN=guest -out certificate && cat key certificate >both")
    serve(sandbox, 8443, certificate="both")
    serve(sandbox, 8001, "127.0.0.1")
    assert visit(sandbox, 8443, "/", "POST", content="inside TLS").json()["body"] == "inside TLS"
    assert visit(sandbox, 8001).status_code == 502


def test_info_gives_the_egress_lists_back(create):
    lists = {
        "allow_out": ["api.test", "*.cdn.test"],
        "deny_out": ["192.0.2.1", "0.0.0.0/0"],
    }
    assert lists.items() <= create(network=lists).get_info().network.items()
    assert create(allow_internet_access=False).get_info().allow_internet_access is False


def test_a_malformed_destination_is_refused():
    with pytest.raises(e2b.SandboxException, match="400"):
        Sandbox.create(network={"allow_out": ["192.0.2.0/99"], "deny_out": [e2b.ALL_TRAFFIC]})


@new_only
def test_an_update_replaces_the_egress_and_keeps_the_ports_private(create, secret):
    filled = f"Bearer {Secret.fill(secret())}"
    sandbox = create(
        network={
            "allow_out": lambda context: list(context.rules),
            "deny_out": lambda context: [context.all_traffic],
            "rules": rule("api.test", Authorization=filled, Literal="literal-value"),
            "allow_public_traffic": False,
        }
    )
    info = sandbox.get_info()
    assert (info.network["allow_out"], list(info.network["rules"])) == (["api.test"], ["api.test"])
    assert "literal-value" not in repr(info)
    assert "first-value" not in repr(info) + sh(sandbox, "env")

    sandbox.update_network({"deny_out": ["192.0.2.0/24"]})
    network = sandbox.get_info().network
    assert network["deny_out"] == ["192.0.2.0/24"]
    assert not network.get("allow_out")
    assert not network.get("rules")
    assert visit(sandbox, 8000).status_code == 403

    Sandbox.update_network(sandbox.sandbox_id, {"allow_internet_access": False})
    assert sandbox.get_info().allow_internet_access is False
    sandbox.kill()
    with pytest.raises(e2b.SandboxNotFoundException):
        sandbox.update_network({})


@new_only
def test_what_space_does_not_do_is_refused_by_name(sandbox, secret):
    two = Secret.fill(secret()) + Secret.fill(secret())
    before = sandbox.get_info().network
    for network, name in [
        ({"egress_proxy": {"address": os.environ["E2B_DOMAIN"]}}, "egress_?proxy"),
        ({"dns_servers": ["127.0.0.1"]}, "dns_?servers"),
        ({"rules": rule("api.test", Authorization="${e2b.identity.tokens.mine}")}, "identity"),
        ({"rules": rule("*.api.test", Authorization="literal-value")}, r"wildcard|\*\.api\.test"),
        ({"rules": rule("api.test", Authorization=two)}, "secret"),
    ]:
        with pytest.raises(e2b.SandboxException, match=f"400.*(?i:{name})"):
            Sandbox.create(network=network)
        with pytest.raises(e2b.SandboxException, match=f"400.*(?i:{name})"):
            sandbox.update_network(network)
    assert sandbox.get_info().network == before


@new_only
def test_a_secret_is_updated_and_destroyed_by_name_or_id(secret):
    made = secret(metadata={"team": "a"})
    assert (made.version, made.metadata) == (1, {"team": "a"})
    assert Secret.get_info(made.name) == Secret.get_info(made.secret_id) == made
    assert Secret.fill(made) == Secret.fill(made.name)
    with pytest.raises(e2b.SecretException, match="409"):
        Secret.create(made.name, "other-value")

    updated = Secret.update(made.name, "second-value")
    assert (updated.secret_id, updated.version, updated.metadata) == (made.secret_id, 2, {"team": "a"})
    assert made.created_at == updated.created_at <= made.updated_at < updated.updated_at
    updated = Secret.update(made.secret_id, "third-value", metadata={"other": "b"})
    assert (updated.version, updated.metadata) == (3, {"other": "b"})

    assert Secret.exists(made.name)
    assert (Secret.destroy(made.name), Secret.destroy(made.secret_id)) == (True, False)
    assert not Secret.exists(made.name)
    with pytest.raises(e2b.SecretNotFoundException):
        Secret.update(made.name, "fourth-value")


@new_only
def test_secrets_come_in_pages(secret):
    made = [secret() for _ in range(3)]
    paged = pages(Secret.list(limit=2))
    assert max(map(len, paged)) == 2
    assert [info for page in paged for info in page] == everything(Secret.list())
    assert all(info in everything(Secret.list()) for info in made)


@new_only
def test_a_secrets_value_is_8_to_8192_printable_characters(secret):
    assert [secret(value).version for value in ("x" * 8, "x" * 8192)] == [1, 1]
    for value in ("q" * 7, "q" * 8193, "qqqqqqqq\nq", "qqqqqqqqé"):
        with pytest.raises(e2b.SecretException, match="400") as raised:
            secret(value)
        assert "qqqqqqq" not in str(raised.value)
    with pytest.raises(e2b.SecretException, match=r"400.*(?i:randomized_?placeholder)"):
        secret(randomized_placeholder=True)
