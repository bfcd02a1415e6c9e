import asyncio
import base64
import gzip
import json
import socket
import ssl
import subprocess
import time
from contextlib import ExitStack
from ipaddress import IPv4Address, ip_network

import httpx
import pytest

from space.builds import http_client, registry_endpoint
from space.builds.registry import AllowedAddresses, Registry, RemoteLayer
from space.model.egress.destinations import Destination
from space.model.egress.policy import PolicyLimits
from space.model.errors import FailedPrecondition, Forbidden, InvalidRequest
from space.model.images import ImageName, login_for
from space.settings import Settings
from tests.harness.mock_registry import mock_registry
from tests.harness.oci import ARCHITECTURE, INDEX, MANIFEST, described, digest, image, index, layer
from tests.harness.registry import registry

LOGIN = ("user", "hunter2-password")
BASIC = "Basic " + base64.b64encode(":".join(LOGIN).encode()).decode()
LAYERS = [gzip.compress(layer("a"), mtime=0), layer("b")]
DOCUMENT, BLOBS = image(LAYERS, {"config": {"Cmd": ["sh"]}})
TAGGED, FIRST_LAYER = "/v2/app/manifests/latest", f"/v2/app/blobs/{digest(LAYERS[0])}"
SHA = digest(b"")
LOOPBACK = [ip_network("127.0.0.0/8")]


def pull(
    name, *trusted, login=None, aliases=None, ca_file=None, mirror=None, architecture=ARCHITECTURE, **bounds
):
    async def run():
        reach = AllowedAddresses(PolicyLimits(**bounds), trusted, aliases or {}, ca_file, mirror=mirror)
        async with Registry(ImageName.parse(name, None), reach, login) as source:
            found = await source.image(architecture)
            return found, [b"".join([chunk async for chunk in source.blob(one)]) for one in found.layers]

    return asyncio.run(run())


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(registry_endpoint, "FIRST_PAUSE_S", 0)


@pytest.fixture
def mock():
    """Starts one that serves the image `app`."""

    def start(tls=None):
        server = stack.enter_context(mock_registry(tls))
        server.serve("app", DOCUMENT, BLOBS)
        return server

    with ExitStack() as stack:
        yield start


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A context and certificate for registry.example.com. Every name leads to loopback."""

    async def resolve(host):
        return [IPv4Address("127.0.0.1")]

    monkeypatch.setattr(http_client, "_resolve", resolve)
    argv = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", "key", "-out", "cert"]
    argv += ["-subj", "/CN=tests", "-addext", "subjectAltName=DNS:registry.example.com"]
    subprocess.run(argv, cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    return context, tmp_path / "cert"


def redirect(url):
    return 307, {"Location": url}, b""


def challenge(realm):
    return (
        401,
        {"WWW-Authenticate": f'Bearer realm="{realm}",service="a, b",scope="repository:app:push"'},
        b"",
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("python", "docker.io/library/python:latest"),
        ("python:3.12-slim", "docker.io/library/python:3.12-slim"),
        ("docker.io/python:3.12-slim", "docker.io/library/python:3.12-slim"),
        ("index.docker.io/python", "docker.io/library/python:latest"),
        ("registry-1.docker.io/library/python", "docker.io/library/python:latest"),
        ("bitnami/redis", "docker.io/bitnami/redis:latest"),
        ("example.com:5000", "docker.io/library/example.com:5000"),
        (f"node@{SHA}", f"docker.io/library/node@{SHA}"),
        ("ghcr.io/app", "ghcr.io/app:latest"),
    ],
)
def test_a_name_means_what_it_means_to_docker(text, expected):
    assert str(ImageName.parse(text, Settings.model_fields["default_registry"].default)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("debian", "hub.example.com/library/debian:latest"),
        ("debian:12.1", "hub.example.com/library/debian:12.1"),
        ("docker://team/app:V1", "hub.example.com/team/app:V1"),
        ("localhost/app", "localhost/app:latest"),
        ("host:5000/a/b__c", "host:5000/a/b__c:latest"),
        (f"R.example.com/app@{SHA}", f"r.example.com/app@{SHA}"),
        (f"r.example.com/app:1@{SHA}", f"r.example.com/app:1@{SHA}"),
    ],
)
def test_a_name_is_completed(text, expected):
    name = ImageName.parse(text, "hub.example.com")
    assert str(name) == expected
    assert ImageName.parse(expected, None) == name


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (SHA, "an image's ID"),
        (SHA[7:], "an image's ID"),
        ("", "a repository is"),
        ("example.com/App", "lower-case"),
        ("example.com/a/../b", "a repository is"),
        ("example.com/app:1?x", "a tag is"),
        ("example.com/app:1\n", "a tag is"),
        ("example.com:70000/app", "not HOST"),
        ("https://example.com/app", "no scheme"),
        ("user:hunter2@example.com/app", "a login does not go in the name"),
        ("a" * 2000, "limit of 1024"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_name_is_refused(text, reason):
    with pytest.raises(InvalidRequest, match=reason) as refused:
        ImageName.parse(text, None)
    assert "hunter2" not in refused.value.message


def test_a_real_registry_serves_by_tag_digest_and_alias(tmp_path):
    with registry(tmp_path) as local:
        pushed = local.push("team/app:1", LAYERS, {"config": {"Cmd": ["sh"]}})
        for name in (f"{local.host}/team/app:1", f"{local.host}/team/app@{pushed}", "example.com/team/app:1"):
            found, contents = pull(name, local.host, aliases={"example.com": local.host})
            assert (found.digest, found.config["config"], contents) == (pushed, {"Cmd": ["sh"]}, LAYERS)
            assert found.layers == [RemoteLayer(digest(data), len(data)) for data in LAYERS]
        with pytest.raises(InvalidRequest, match="team/app:2 does not exist"):
            pull(f"{local.host}/team/app:2", local.host)


def test_a_real_registry_checks_the_login(tmp_path):
    with registry(tmp_path, LOGIN) as local:
        local.push("app", LAYERS, {})
        assert pull(f"{local.host}/app", local.host, login=LOGIN)[1] == LAYERS
        with pytest.raises(InvalidRequest, match="needs a login"):
            pull(f"{local.host}/app", local.host)
        with pytest.raises(InvalidRequest, match="login failed") as refused:
            pull(f"{local.host}/app", local.host, login=("user", "hunter3"))
        assert "hunter" not in refused.value.message


@pytest.mark.parametrize("login", [None, LOGIN])
def test_a_token_is_fetched_and_renewed(mock, login):
    server, realm, uses = mock(), mock(), []

    def guard(request):
        uses.append(token := request.headers["Authorization"])
        if token != f"Bearer t{len(realm.seen)}" or uses.count(token) > 2:
            return challenge(f"http://{realm.host}/token")
        return None

    server.guard = guard
    realm.guard = lambda request: json.dumps({"access_token": f"t{len(realm.seen)}"}).encode()
    assert pull(f"{server.host}/app", server.host, realm.host, login=login)[1] == LAYERS
    assert server.authorizations() == {None, "Bearer t1", "Bearer t2"}
    assert realm.authorizations() == {BASIC if login else None}
    assert realm.seen[0][0] == "/token?scope=repository%3Aapp%3Apull&service=a%2C+b"


@pytest.mark.parametrize(
    ("answer", "error", "reason"),
    [
        ((401, {}, LOGIN[1].encode()), InvalidRequest, "login failed"),
        ((500, {}, LOGIN[1].encode()), FailedPrecondition, "answered 500"),
        (b'{"token": "hunter2\\r\\nX: y"}', FailedPrecondition, "no usable token"),
        (b'{"token": "hunter2"}', InvalidRequest, "login failed"),
    ],
)
def test_a_login_that_fails_shows_no_secret(mock, answer, error, reason):
    server = mock()
    server.routes |= {TAGGED: challenge("/token"), "/token": answer}
    with pytest.raises(error, match=reason) as refused:
        pull(f"{server.host}/app", server.host, login=LOGIN)
    assert "hunter2" not in refused.value.message


def test_credentials_follow_a_redirect_only_within_the_origin(mock):
    server, store = mock(), mock()
    server.guard = lambda request: (
        not request.headers["Authorization"] and (401, {"WWW-Authenticate": "Basic"}, b"")
    )
    server.routes |= {
        FIRST_LAYER: redirect("/moved"),
        "/moved": redirect(f"http://{store.host}{FIRST_LAYER}"),
    }
    assert pull(f"{server.host}/app", server.host, store.host, login=LOGIN)[1] == LAYERS

    store.routes[FIRST_LAYER] = challenge(f"http://{store.host}/token")
    with pytest.raises(FailedPrecondition, match="answered 401"):
        pull(f"{server.host}/app", server.host, store.host, login=LOGIN)
    assert [path for path, _ in store.seen] == [FIRST_LAYER] * 2
    assert store.authorizations() == {None}


@pytest.mark.parametrize("pointer", [redirect, challenge])
@pytest.mark.parametrize(
    ("scheme", "opened", "reason"), [("https", [], "loopback"), ("http", LOOPBACK, "plain HTTP")]
)
def test_where_a_registry_points_is_judged_too(mock, pointer, scheme, opened, reason):
    server = mock()
    with socket.create_server(("127.0.0.1", 0)) as other:
        server.routes[TAGGED] = pointer(f"{scheme}://127.0.0.1:{other.getsockname()[1]}/?signature=hunter2")
        with pytest.raises(Forbidden, match=f"{reason}.*`trusted_registries`") as refused:
            pull(f"{server.host}/app", server.host, login=LOGIN, opened=opened)
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    assert "hunter2" not in refused.value.message


def test_only_a_trusted_registry_is_asked_on_loopback_or_in_plain_http(mock):
    server = mock()
    for host in (server.host, f"localhost:{server.server_port}"):
        with pytest.raises(Forbidden, match=r"loopback.*`trusted_registries`"):
            pull(f"{host}/app", "127.0.0.1", "localhost")
    with pytest.raises(FailedPrecondition, match=r"does not speak TLS.*`trusted_registries`"):
        pull(f"{server.host}/app", opened=LOOPBACK)
    assert not server.seen


@pytest.mark.parametrize(
    ("address", "is_own", "bounds", "reason"),
    [
        ("11.0.0.1", False, PolicyLimits(), None),
        ("11.0.0.1", True, PolicyLimits(), "this host's address"),
        ("10.0.0.1", False, PolicyLimits(), "private"),
        ("10.0.0.1", False, PolicyLimits(opened=[ip_network("10.0.0.0/8")]), None),
        ("169.254.169.254", False, PolicyLimits(opened=[ip_network("0.0.0.0/0")]), "metadata"),
        ("11.0.0.1", False, PolicyLimits(ceiling=[Destination(domain="other.example.com")]), "ceiling"),
        ("11.0.0.1", False, PolicyLimits(ceiling=[Destination(wildcard_domain="*.example.com")]), None),
    ],
)
def test_addresses_are_judged_by_the_operators_bounds(address, is_own, bounds, reason):
    found = http_client.refusal(bounds, "registry.example.com", 443, IPv4Address(address), is_own)
    assert reason in found if reason else found is None


def test_the_judged_address_is_dialled_under_the_registrys_name(mock, tls, monkeypatch):
    context, ca_file = tls
    names = set()
    context.sni_callback = lambda _socket, name, _context: names.add(name)
    server, proxy = mock(context), mock()
    monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy.host}")
    host = f"registry.example.com:{server.server_port}"
    assert pull(f"{host}/app", ca_file=ca_file, opened=LOOPBACK)[1] == LAYERS
    assert names == {"registry.example.com"}
    assert {headers["Host"] for _, headers in server.seen} == {host}

    server.routes[TAGGED] = redirect(f"https://other.example.com:{server.server_port}/")
    with pytest.raises(FailedPrecondition, match=r"other\.example\.com.*certificate"):
        pull(f"{host}/app", ca_file=ca_file, opened=LOOPBACK)
    with pytest.raises(FailedPrecondition, match="certificate"):  # Even a trusted one.
        pull(f"{host}/app", host)


def test_a_registry_that_spoke_tls_is_not_asked_in_plain_http(mock, tls):
    server = mock(tls[0])
    host = f"registry.example.com:{server.server_port}"

    def drop_tls(request):
        server.get_request = lambda: socket.socket.accept(server.socket)
        return 401, {"WWW-Authenticate": "Basic"}, b""

    server.guard = drop_tls
    with pytest.raises(FailedPrecondition, match="cannot reach"):
        pull(f"{host}/app", host, login=LOGIN, ca_file=tls[1])
    assert server.authorizations() == {None}


def test_a_name_beyond_the_ceiling_is_not_looked_up(monkeypatch):
    monkeypatch.setattr(http_client, "_resolve", None)
    with pytest.raises(Forbidden, match="ceiling"):
        pull("registry.example.com/app", ceiling=[])


def test_the_platform_is_picked_from_nested_indexes(mock):
    server = mock()
    ours = {"os": "linux", "architecture": ARCHITECTURE}
    others = [
        described(MANIFEST, b"1", platform={"os": "unknown", "architecture": "unknown"}),
        described(MANIFEST, b"2", platform={"os": "linux", "architecture": "s390x"}),
    ]
    newer = described(MANIFEST, b"3", platform=ours | {"variant": "v9"})
    inner = index(*others, newer, described(MANIFEST, DOCUMENT, platform=ours))
    server.routes |= {f"/v2/app/manifests/{digest(data)}": data for data in (inner, DOCUMENT)}
    server.routes[TAGGED] = index(described(INDEX, inner))
    assert pull(f"{server.host}/app", server.host)[0].digest == digest(DOCUMENT)

    server.routes[TAGGED] = index(*others)
    with pytest.raises(InvalidRequest, match=r"\(it has linux/s390x\); use another tag"):
        pull(f"{server.host}/app", server.host)


def changed(**fields):
    return json.dumps(json.loads(DOCUMENT) | fields).encode()


def endless():
    while True:
        yield bytes(65_536)


def trickle():
    while True:
        time.sleep(0.05)
        yield b" "


CONFIG_PATH = f"/v2/app/blobs/{digest(BLOBS[0])}"
ELSEWHERE, (WINDOWS, *_) = image([], {"os": "windows"})
FAULTS = [
    (InvalidRequest, "malformed", {TAGGED: b"[" * 10_000}),
    (InvalidRequest, "layers.0.digest", {TAGGED: changed(layers=[{"digest": "../x", "size": 1}])}),
    (InvalidRequest, "at most 256", {TAGGED: changed(layers=[{"digest": SHA, "size": 1}] * 257)}),
    (InvalidRequest, "at most 1024", {TAGGED: index(*[{}] * 2000)}),
    (InvalidRequest, "more than 20000 values", {TAGGED: index(*[{}] * 100_000)}),
    (InvalidRequest, "schema 2", {TAGGED: changed(schemaVersion=1)}),
    (InvalidRequest, "not a container image", {TAGGED: changed(config=described("text/plain", b""))}),
    (InvalidRequest, "limit of 4194304", {TAGGED: (200, {}, endless())}),
    (InvalidRequest, "manifest .* its digest", {TAGGED: (200, {"Docker-Content-Digest": SHA}, DOCUMENT)}),
    (
        InvalidRequest,
        "manifest .* its digest",
        {TAGGED: index(described(MANIFEST, b"")), f"/v2/app/manifests/{SHA}": DOCUMENT},
    ),
    (InvalidRequest, "configuration .* its digest", {CONFIG_PATH: b"{}"}),
    (InvalidRequest, "is for windows", {TAGGED: ELSEWHERE, f"/v2/app/blobs/{digest(WINDOWS)}": WINDOWS}),
    (FailedPrecondition, "layer .* its digest", {FIRST_LAYER: bytes(len(LAYERS[0]))}),
    (FailedPrecondition, "shorter", {FIRST_LAYER: b"x"}),
    (FailedPrecondition, "longer", {FIRST_LAYER: (200, {}, endless())}),
    (FailedPrecondition, "broke off", {FIRST_LAYER: (200, {"Content-Length": "50"}, b"x")}),
    (FailedPrecondition, "429 Too Many Requests", {TAGGED: (429, {}, b"")}),
    (FailedPrecondition, "more than 5 times", {TAGGED: redirect(TAGGED)}),
    (FailedPrecondition, "not HTTP", {TAGGED: redirect("file:///nothing")}),
    (FailedPrecondition, "malformed URL", {TAGGED: redirect("https://127.0.0.1:port/")}),
]


@pytest.mark.parametrize(("error", "reason", "routes"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_a_faulty_registry_is_reported(mock, error, reason, routes):
    server = mock()
    server.routes |= routes
    with pytest.raises(error, match=reason):
        pull(f"{server.host}/app", server.host)


def test_a_foreign_layers_url_is_not_followed(mock):
    server, foreign = mock(), mock()
    server.routes[TAGGED] = changed(layers=[{"digest": SHA, "size": 0, "urls": [f"http://{foreign.host}/"]}])
    with pytest.raises(InvalidRequest, match=r"layer .* does not exist"):
        pull(f"{server.host}/app", server.host, foreign.host)
    assert not foreign.seen


def test_every_wait_ends(mock, monkeypatch):
    """The limit is short only for the wait that never ends, or it could cut off the steps before that."""
    monkeypatch.setattr(registry_endpoint, "MAX_ATTEMPTS", 1)
    server = mock()

    def stall(request):
        briefly.setattr(http_client, "ANSWER_WITHIN_S", 0.5)
        return 200, {}, trickle()

    server.guard = stall
    with monkeypatch.context() as briefly, pytest.raises(FailedPrecondition, match="stalled"):
        pull(f"{server.host}/app", server.host)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(FailedPrecondition, match="refused"):
            pull(f"{host}/app", host)
        silent.listen()
        monkeypatch.setattr(http_client, "ANSWER_WITHIN_S", 0.5)
        with pytest.raises(FailedPrecondition, match="did not answer within"):
            pull(f"{host}/app", host)


@pytest.mark.parametrize("key", ["docker.io", "https://index.docker.io/v1/", "Registry-1.docker.io:443"])
def test_a_login_for_the_hub_counts_in_any_spelling_and_for_no_other_host(key):
    assert login_for("docker.io", {key: LOGIN}) == LOGIN
    assert login_for("https://mirror.docker.io", {key: LOGIN}) is None


def test_docker_hub_is_asked_at_its_api_host(monkeypatch):
    async def resolve(host):
        raise LookupError(host)

    monkeypatch.setattr(http_client, "_resolve", resolve)
    with pytest.raises(LookupError, match=r"^registry-1\.docker\.io$"):
        pull("python:3.12-slim")


def test_an_identity_token_is_posted_as_a_refresh_token(mock):
    server, realm = mock(), mock()
    server.guard = lambda request: (
        request.headers["Authorization"] != "Bearer granted" and challenge(f"http://{realm.host}/token")
    )
    realm.routes["/token"] = b'{"access_token": "granted"}'
    assert pull(f"{server.host}/app", server.host, realm.host, login=("<token>", "a&b"))[1] == LAYERS
    asked = {"scope": "repository:app:pull", "service": "a, b", "client_id": "space"}
    assert realm.forms == [asked | {"grant_type": "refresh_token", "refresh_token": "a&b"}]
    assert realm.authorizations() == {None}

    realm.routes["/token"] = redirect(f"http://{server.host}/elsewhere")
    with pytest.raises(InvalidRequest, match="login failed"):
        pull(f"{server.host}/app", server.host, realm.host, login=("<token>", "a&b"))
    assert not server.forms


def hang_up(request):
    request.connection.shutdown(socket.SHUT_RDWR)
    return b"unsent"


@pytest.mark.parametrize("path", [TAGGED, CONFIG_PATH, FIRST_LAYER, "/token"])
@pytest.mark.parametrize(
    "fault",
    [(503, {}, b""), (429, {"Retry-After": "0"}, b""), (200, {"Content-Length": "50"}, b""), hang_up],
    ids=["503", "429", "cut off", "hung up"],
)
def test_a_passing_fault_is_tried_again_a_bounded_number_of_times(mock, path, fault):
    server, left = mock(), [registry_endpoint.MAX_ATTEMPTS - 1]

    def guard(request):
        if request.path.startswith(path) and left[0]:
            left[0] -= 1
            return fault(request) if callable(fault) else fault
        is_let_in = request.headers["Authorization"] or request.path.startswith("/token")
        return not is_let_in and challenge("/token")

    server.guard, server.routes["/token"] = guard, b'{"token": "t"}'
    assert pull(f"{server.host}/app", server.host)[1] == LAYERS
    assert left == [0]
    left[0] = 100
    with pytest.raises(FailedPrecondition, match=r"try again later|log in"):
        pull(f"{server.host}/app", server.host)
    assert left == [100 - registry_endpoint.MAX_ATTEMPTS]


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_layer_that_keeps_breaking_off_goes_on_where_it_stopped(mock, monkeypatch, takes_ranges):
    monkeypatch.setattr("space.builds.registry.PROGRESS_BYTES", 1000)
    server, whole, starts = mock(), LAYERS[1], []

    def guard(request):
        if request.path.endswith(digest(whole)):
            starts.append(start := int(request.headers.get("Range", "bytes=0-")[6:-1]))
            first = start if takes_ranges else 0
            return 206 if first else 200, {"Content-Length": len(whole) - first}, whole[first : start + 1000]
        return None

    server.guard = guard
    assert pull(f"{server.host}/app", server.host)[1] == LAYERS
    assert starts == list(range(0, len(whole), 1000))
    assert len(starts) > registry_endpoint.MAX_ATTEMPTS


def test_the_hubs_rate_limit_says_how_to_log_in_or_set_a_mirror(mock):
    server = mock()
    server.guard = lambda request: (429, {"Retry-After": "21600"}, b"")
    words = r"429 .*library/python:3; .*`docker login` or --login USER@docker.io, .*`registry_mirrors`$"
    with pytest.raises(FailedPrecondition, match=words):
        pull("python:3", server.host, aliases={"docker.io": server.host})
    assert len(server.seen) == 1


def test_a_mirror_may_have_a_path_and_a_private_address_but_not_lose_its_tls(mock):
    server = mock()
    server.routes = {f"/hub{path}": answer for path, answer in server.routes.items()}
    assert pull("example.com/app", mirror=httpx.URL(f"http://{server.host}/hub"))[1] == LAYERS
    with pytest.raises(FailedPrecondition, match="does not speak TLS"):
        pull("example.com/app", mirror=httpx.URL(f"https://{server.host}/hub"))


@pytest.mark.parametrize(
    ("architecture", "platforms", "chosen"),
    [
        ("amd64", ["unknown/unknown", "windows/amd64", "linux/amd64/v3", "linux/amd64", "linux/386"], 3),
        ("amd64", ["linux/amd64/v4", "linux/amd64/v2", "linux/amd64/v3"], 1),
        ("arm64", ["linux/arm/v7", "linux/arm64/v9", "linux/arm64/v8", "unknown/unknown"], 2),
        ("arm64", ["linux/x86_64", "linux/aarch64"], 1),
    ],
)
def test_the_plainest_variant_is_picked_from_among_attestations(mock, architecture, platforms, chosen):
    server, entries = mock(), []
    for text in platforms:
        platform = dict(zip(("os", "architecture", "variant"), text.split("/"), strict=False))
        manifest, [config] = image([], platform)
        server.routes |= {
            f"/v2/app/manifests/{digest(manifest)}": manifest,
            f"/v2/app/blobs/{digest(config)}": config,
        }
        entries.append(described(MANIFEST, manifest, platform=platform))
    server.routes[TAGGED] = index(*entries)
    found, _ = pull(f"{server.host}/app", server.host, architecture=architecture)
    assert found.digest == entries[chosen]["digest"]
