"""A server whose only way out is a company's proxy."""

import asyncio
import base64
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from space import SpaceError, credential, policy
from space.gateway.egress_networks import EgressNetwork
from space.gateway.proxy import ProxyClient
from space.gateway.resolver import Resolver
from space.gateway.upstream import Upstream
from space.model.egress.decision import ConnectionTarget
from space.model.proxies import Proxies, Proxy
from tests.harness import proxy
from tests.harness.images import busybox_layer
from tests.harness.lab import GRPC, OPENED, OTHER, PRIVATE, RESOLVER, SHARED, ZONE
from tests.harness.server import Server, hub_at, installed
from tests.harness.waiting import eventually

CURL = "curl -sS --max-time 60"
TOKEN = base64.b64encode(f"staff:{proxy.PASSWORD}".encode()).decode()


@pytest.fixture(scope="module")
def company(shared_lab, tmp_path_factory):
    with proxy.company(shared_lab, tmp_path_factory.mktemp("proxy")) as made:
        yield made


@pytest.fixture(scope="module")
def proxied_server(shared_lab, company, data_dirs):
    settings = {
        "runtimes": "gvisor",
        "listen": proxy.HOST,  # Not loopback, and not in NO_PROXY.
        "egress_resolvers": RESOLVER,
        "egress_ca_file": shared_lab.authority,
        "egress_private_cidr": f"10.9.0.0/24,{proxy.PROXY}/32",
        "egress_permit_exemptions": True,
        "gateway_processes": 1,
        "package_mirrors": json.dumps({"others": ["http://api.allowed.test"]}),
        "proxy_trusted_destinations": "other.test:5432",
        "registry_aliases": hub_at("allowed.test"),
    }
    with installed(data_dirs(), **settings) as server:
        server.cli("setup")
        use_proxy(server, proxy.URL)
        with company.host.entered():
            server.up()
        yield server
        assert proxy.PASSWORD not in server.logs()
        assert TOKEN not in server.logs()


def use_proxy(server, url):
    others = {name: value for name, value in server.env.items() if not name.lower().endswith("_proxy")}
    server.env = others | {"HTTPS_PROXY": url, "no_proxy": "::1, .grpc.test"}


@pytest.fixture
def lab(shared_lab, company):
    shared_lab.reset()
    company.reset()
    with company.host.entered():
        yield shared_lab


@pytest.fixture
def server(lab, proxied_server):
    yield proxied_server
    for info in proxied_server.client.list():
        proxied_server.client.connect(info.id).delete()


@pytest.fixture
def without_dns(lab):
    lab.set_zone(**dict.fromkeys(ZONE))


def said(sandbox, command):
    done = sandbox.run(command)
    text = done.stdout + done.stderr
    assert proxy.PASSWORD not in text
    assert TOKEN not in text
    return text


def first_line(host, port):
    connection = f"socket.create_connection(('{host}', {port}), 60)"
    return f'''python3 -c "import socket; print({connection}.makefile().readline(), end='')"'''


@pytest.mark.parametrize("resolves", [True, False], ids=["the host resolves", "only the proxy resolves"])
def test_the_policy_is_judged_here_and_a_secret_is_added(lab, company, server, create, resolves):
    if not resolves:
        lab.set_zone(**dict.fromkeys(ZONE))
    server.client.set_secret("token", "the-secret-value", hosts="allowed.test")
    sandbox = create("other.test", credentials=[credential("token", "allowed.test")])
    assert said(sandbox, f"{CURL} https://other.test/") == "other.test\n"
    assert "Bearer ****" in said(sandbox, f"{CURL} https://allowed.test/echo")
    assert lab.seen("http")[-1]["headers"]["authorization"] == "Bearer the-secret-value"
    assert "Could not resolve" in said(sandbox, f"{CURL} https://forbidden.test/")
    fronted = f"{CURL} --connect-to ::allowed.test: https://forbidden.test/"
    assert "forbidden.test is not in the sandbox's egress policy" in said(sandbox, fronted)
    assert "proxy" not in said(sandbox, "env").lower()
    assert company.requests() == {"CONNECT other.test:443", "CONNECT allowed.test:443"}
    assert not any("proxy-authorization" in request["headers"] for request in lab.seen("http"))


def test_with_everything_allowed_an_unresolved_name_must_prove_itself(without_dns, lab, company, create):
    sandbox = create("*")
    assert said(sandbox, f"{CURL} https://allowed.test/") == "allowed.test\n"
    lab.reset()
    lab.set_zone(**dict.fromkeys(ZONE))
    # The proxy finds each of these at a private address.
    assert "certificate of inside.example is not valid" in said(sandbox, f"{CURL} https://inside.example/")
    assert "`proxy_trusted_destinations`" in said(sandbox, f"{CURL} http://inside.example/")
    assert PRIVATE not in said(sandbox, first_line("inside.example", 5432))
    assert "Could not resolve" in said(sandbox, f"{CURL} https://wiki.internal/")
    unread = create("inside.example", more={"tls_interception": "off"})
    assert "`proxy_trusted_destinations`" in said(unread, f"{CURL} -k https://inside.example/")
    assert lab.seen("http") == lab.seen("tcp") == []
    assert company.requests() == {"CONNECT allowed.test:443", "CONNECT inside.example:443"}


def test_no_policy_lets_a_guest_speak_to_the_proxy(company, create):
    sandbox = create(f"{proxy.PROXY}:{proxy.PORT}")
    said(sandbox, f"{CURL} --proxy {proxy.PROXY}:{proxy.PORT} https://forbidden.test/")
    assert company.requests() == set()
    eventually(lambda: "is the company's proxy" in str(sandbox.egress_events()), "the refusal's record")


def test_what_is_not_verified_goes_to_the_address_that_was_judged(lab, company, create):
    sandbox = create("moving.test:80,5432", "private.test", f"{OTHER}:443")
    # The proxy would find moving.test at a private address.
    assert said(sandbox, first_line("moving.test", 5432)) == f"{SHARED}\n"
    assert "answered 403 for its address" in said(sandbox, f"{CURL} http://moving.test/")
    assert said(sandbox, f"{CURL} -k https://{OTHER}/") == f"{OTHER}\n"
    for url in ("https://private.test/", f"http://{PRIVATE}/", f"http://{proxy.PROXY}:{proxy.PORT}/"):
        said(sandbox, f"{CURL} {url}")
    assert company.requests() == {f"CONNECT {SHARED}:5432", f"CONNECT {SHARED}:80", f"CONNECT {OTHER}:443"}


def test_a_denied_range_holds_when_the_address_is_unknown(without_dns, company, create):
    sandbox = create("allowed.test", deny=["11.22.0.0/24"])
    assert "Could not resolve" in said(sandbox, f"{CURL} https://allowed.test/")
    assert "the rule 11.22.0.0/24 may deny it" in said(sandbox, "curl -s http://192.0.0.1")
    assert company.requests() == set()
    sandbox.set_network_policy(policy(["allowed.test"], deny=["10.0.0.0/8"]))
    assert said(sandbox, f"{CURL} https://allowed.test/") == "allowed.test\n"


@pytest.mark.parametrize("resolves", [True, False], ids=["the host resolves", "only the proxy resolves"])
def test_mirrors_and_trusted_names_are_left_to_the_proxy(lab, company, create, resolves):
    if not resolves:
        lab.set_zone(**dict.fromkeys(ZONE))
    named = create("api.allowed.test", "other.test:5432")
    assert said(named, first_line("other.test", 5432)) == f"{OTHER}\n"
    for sandbox in (named, create("*")):
        twice = f"{CURL} http://api.allowed.test/a?b http://api.allowed.test/c"
        assert said(sandbox, twice) == "api.allowed.test\n" * 2
    assert "proxy-authorization" not in said(named, f"{CURL} http://api.allowed.test/echo")
    assert "not sent through the proxy" in said(named, f"{CURL} -X TRACE http://api.allowed.test/")
    requests = {f"GET http://api.allowed.test/{path}" for path in ("a?b", "c", "echo")}
    assert company.requests() == {"CONNECT other.test:5432", *requests}


def test_an_error_page_that_may_be_the_proxys_is_left_out(create):
    command = f"{CURL} -w '%{{http_code}}' http://api.allowed.test/missing"
    assert said(create("api.allowed.test"), command) == "404"


def test_no_proxy_and_opened_ranges_are_dialled_directly(company, create):
    sandbox = create("grpc.test:5432", "mirror.test:5432")
    assert said(sandbox, first_line("grpc.test", 5432)) == f"{GRPC}\n"
    assert said(sandbox, first_line("mirror.test", 5432)) == f"{OPENED}\n"
    assert company.requests() == set()


def test_an_image_is_pulled_through_it_and_the_command_line_goes_round_it(lab, company, server):
    lab.serve_image("library/python", "3.12-slim", [busybox_layer(server, "echo")])
    server.cli("template", "import", "pulled", "python:3.12-slim", HTTP_PROXY=proxy.URL)
    assert server.cli("run", "--template", "pulled", "--", "/bin/echo", "42").stdout == "42\n"
    for name, words in (
        ("inside.example/app", "certificate is not trusted"),
        ("wiki.internal/app", "cannot find an IPv4 address"),
        (f"{PRIVATE}/app", "a private address"),
        ("other.test:8443/app", "the proxy answered 403"),
    ):
        with pytest.raises(SpaceError, match=f"cannot pull {name}:latest: .*{words}"):
            server.client.templates.pull("refused", name, on_log=print)
    assert company.requests() == {
        f"CONNECT {to}" for to in ("allowed.test:443", "inside.example:443", "other.test:8443")
    }


def test_set_up_fetches_packages_through_it(lab, company, proxied_server, data_dirs, tmp_path):
    """The lab has no Debian mirror, so set-up gets only as far as asking for one."""
    mirror = "http://allowed.test/debian"
    server = Server(data_dirs(), runtimes="gvisor", cache_dir=tmp_path, debian_mirror=mirror)
    server.configure(database_url="postgresql://127.0.0.1:1/unused")
    use_proxy(server, proxy.URL)
    done = server.cli("setup", check=False)
    assert "mmdebstrap failed" in done.stderr
    assert proxy.PASSWORD not in done.stdout + done.stderr
    assert f"GET {mirror}/dists/trixie/InRelease" in company.requests()
    assert "allowed.test" in lab.hosts_requested()


@pytest.mark.parametrize(
    ("password", "words"), [(proxy.PASSWORD, "allowed.test"), ("hunter3", "wants a login")]
)
def test_a_download_goes_through_it(lab, password, words):
    code = "from space.images.downloads import read_text; print(read_text('https://allowed.test/'))"
    env = {"HTTPS_PROXY": proxy.URL.replace(proxy.PASSWORD, password), "SSL_CERT_FILE": str(lab.authority)}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert words in (done.stdout or done.stderr).strip().splitlines()[-1]
    assert "hunter" not in done.stdout + done.stderr


def dial(url, target):
    async def run():
        client = ProxyClient(Proxies(), Resolver.of_host([RESOLVER]), Upstream(None, []))
        (
            await client.dial(Proxy.parse(url), target, await EgressNetwork().new_socket(), tunnels=True)
        ).close()

    asyncio.run(run())


def test_why_the_proxy_failed_is_said_without_its_password(lab):
    dial(proxy.URL, ConnectionTarget("allowed.test", 443))
    for url, target, words in (
        (
            proxy.URL.replace(proxy.PASSWORD, "hunter3"),
            ConnectionTarget("allowed.test", 443),
            "wants a login",
        ),
        (
            proxy.URL.replace(str(proxy.PORT), "1"),
            ConnectionTarget("allowed.test", 443),
            "cannot reach the proxy",
        ),
    ):
        with pytest.raises(OSError, match=words) as failed:
            dial(url, target)
        assert "hunter" not in str(failed.value)


def test_a_resolver_that_drops_queries_is_waited_for_once(monkeypatch):
    monkeypatch.setattr("space.gateway.proxy._RESOLVE_TIMEOUT_S", 0.01)
    asked = []

    async def never_answer(name):
        asked.append(name)
        await asyncio.Event().wait()

    async def run():
        resolver = SimpleNamespace(addresses=never_answer)
        client = ProxyClient(Proxies(Proxy.parse(proxy.URL)), resolver, Upstream(None, []))
        return [await client.resolve("allowed.test", 443) for _ in range(2)]

    assert asyncio.run(run()) == [[ConnectionTarget("allowed.test", 443, is_left_to_proxy=True)]] * 2
    assert asked == ["allowed.test"]
