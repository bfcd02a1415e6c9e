"""Ordinary programs work through the gateway, with no extra flags."""

import hashlib
import io
import json
import os
import re
import shlex
import subprocess
import tarfile

import pytest

from space import credential
from tests.harness import host
from tests.harness.guest import curl
from tests.harness.lab import SHARED
from tests.harness.waiting import eventually
from tests.harness.wheels import write_wheel

SECRET = "s3cret/Token+0123456789"
HOSTS = ["allowed.test:443,9443", "other.test", "grpc.test"]


@pytest.fixture(scope="module")
def published(shared_lab):
    """A Python package, an npm package and a git repository."""
    files = shared_lab.directory / "files"
    (files / "simple/demo").mkdir(parents=True)
    wheel = write_wheel(files, "demo", "1.0", {"demo.py": "print('from pip')"})
    (files / "simple/demo/index.html").write_text(f'<a href="/{wheel}">demo</a>')
    package = {"name": "demo", "version": "1.0.0", "dist": {"tarball": "https://allowed.test/demo.tgz"}}
    with tarfile.open(files / "demo.tgz", "w:gz") as tar:
        for name, text in (("package.json", json.dumps(package)), ("index.js", "console.log('from npm')")):
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    (files / "demo").write_text(
        json.dumps({"name": "demo", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": package}})
    )
    (repository := shared_lab.directory / "git/clients").mkdir(parents=True)
    (repository / "blob").write_bytes(os.urandom(3_000_000))
    commit = "git -c user.name=t -c user.email=t@example.com commit -qm"
    # With many branches, git compresses its request.
    script = f"git init -q; git add .; {commit} a; "
    script += f"for n in $(seq 40); do {commit} $n --allow-empty; git branch b$n; done"
    subprocess.run(["sh", "-ec", script], cwd=repository, check=True)
    return hashlib.sha256((repository / "blob").read_bytes()).hexdigest()


def test_pip_npm_node_and_python_under_the_templates_own_policy(server, published):
    sandbox = server.client.create("tools")
    # The bundle is made anew from one authority, since each costs several processes.
    renew = "grep -m1 ^mozilla /etc/ca-certificates.conf >~/1; sudo update-ca-certificates --certsconf ~/1"
    fetch = "node -e 'fetch(`https://allowed.test`).then(reply => console.log(reply.status))'"
    for script, expected in {
        "pip install -q --index-url https://allowed.test/simple demo && python3 -m demo": "from pip\n",
        "npm install -s --no-audit --registry https://allowed.test demo && node -r demo -e 0": "from npm\n",
        fetch: "200\n",
        f"sudo {fetch}": "200\n",
        f"sudo su - user -c {shlex.quote(fetch)}": "200\n",
        "wget -qO- https://allowed.test": "allowed.test\n",
        "python3 -c 'import urllib.request as r; print(r.urlopen(\"https://allowed.test\").status)'": "200\n",
        "sudo curl -sS https://allowed.test": "allowed.test\n",
        f"{renew} >/dev/null && grep -c BEGIN $SSL_CERT_FILE": "2\n",
        "curl -sS https://allowed.test": "allowed.test\n",
    }.items():
        assert sandbox.run(script, user="user").check().stdout == expected
    assert {event.kind for event in sandbox.egress_events(decision="allow")} == {"dns", "tls", "http"}


@pytest.mark.parametrize("name", ["allowed.test", "other.test"], ids=["http2", "http1"])
def test_git_clone_and_a_compressed_post_with_a_credential(lab, server, create, published, name):
    server.client.set_secret("token", SECRET, hosts=HOSTS)
    sandbox = create(credentials=[credential("token", name)])
    assert (
        sandbox.run(f"git clone -q https://{name}/git/clients/.git copy && sha256sum <copy/blob")
        .check()
        .stdout[:64]
        == published
    )
    assert any(request["headers"].get("content-encoding") == "gzip" for request in lab.seen("http"))

    digest, size = sandbox.run(
        "gzip <copy/blob >body; sha256sum <body | cut -c-64; wc -c <body"
    ).stdout.split()
    for framing in ([], ["-H", "Transfer-Encoding: chunked"]):
        curl(sandbox, "--data-binary", "@body", "-H", "Content-Encoding: gzip", *framing, f"https://{name}/")
        request = lab.seen("http")[-1]
        assert request["sha256"] == digest
        assert request["headers"].get("content-length", framing and size) == size
    assert {request["headers"]["authorization"] for request in lab.seen("http")} == {f"Bearer {SECRET}"}


def test_grpc_and_websockets_go_both_ways_with_a_credential(server, create):
    server.client.set_secret("token", SECRET, hosts=HOSTS)
    sandbox = create(
        template="tools", credentials=[credential("token", name) for name in ("grpc.test", "allowed.test")]
    )
    script = """
import queue, grpc
from websockets.sync.client import connect
outbox = queue.Queue()
channel = grpc.secure_channel("grpc.test", grpc.ssl_channel_credentials())
replies = channel.stream_stream("/lab/Chat")(iter(outbox.get, None))
for message in (b"one ", b"x" * 2_000_000):
    outbox.put(message)
    print(next(replies)[-35:].decode())
outbox.put(b"fail")
try:
    next(replies)
except grpc.RpcError as error:
    print(error.code().name, error.details())
outbox.put(None)
with connect("wss://allowed.test", open_timeout=None) as socket:
    for message in ("two", "three"):
        socket.send(message)
        print(socket.recv())
"""
    masked = "Bearer " + "*" * len(SECRET)
    said = sandbox.run(["python3", "-c", script], timeout=120).check().stdout.splitlines()
    assert said == [
        f"one {masked}",
        f"xxxxx{masked}",
        "NOT_FOUND as asked",
        f"two {masked}",
        f"three {masked}",
    ]


def test_a_connection_is_kept_alive_and_http2_streams_run_side_by_side(lab, create):
    sandbox = create("allowed.test", "other.test")
    assert (
        curl(sandbox, "-w", "%{num_connects}", "-o", "/dev/null", "https://other.test/[1-20]")
        == "1" + "0" * 19
    )
    assert (
        curl(sandbox, "-I", "-w", "%{http_code}", "-o", "/dev/null", "https://other.test/echo?[1-2]")
        == "200200"
    )
    said = curl(
        sandbox,
        "-Z",
        "-w",
        "%{size_download}\n",
        "-o",
        "/dev/null",
        "https://allowed.test/zeros?mib=1&n=[1-40]",
    )
    assert said == "1048576\n" * 40


@pytest.mark.parametrize(
    "name", ["allowed.test", pytest.param("other.test", marks=pytest.mark.exhaustive)], ids=["http2", "http1"]
)
def test_a_large_download_to_a_slow_reader_takes_no_memory(server, create, name):
    sandbox = create(name)
    curl(sandbox, f"https://{name}")
    [process] = host.children(server.pid("gateway"))
    host.reset_peak_memory(process)
    before = host.resident_mib(process, "VmHWM")
    assert (
        sandbox.run(f"curl -sS 'https://{name}/zeros?mib=200' | (sleep 3; wc -c)").stdout
        == f"{200 * 2**20}\n"
    )
    assert host.resident_mib(process, "VmHWM") < before + 20


def test_what_needs_no_inspection_keeps_the_origins_own_certificate(create):
    def issuer(sandbox, url="https://allowed.test"):
        certificates = sandbox.run(["curl", "-sSk", "-o", "/dev/null", "-w", "%{certs}", url]).check().stdout
        return re.search(r"(?m)^Issuer:.*?CN ?= ?(\w+)", certificates)[1]

    assert issuer(create("allowed.test")) == "Space"
    assert issuer(create("*")) == "Lab"
    assert issuer(create("allowed.test:8443"), "https://allowed.test:8443") == "Lab"
    exempt = create("allowed.test", more={"tls_interception_exemptions": ["allowed.test"]})
    assert issuer(exempt) == "Lab"
    assert "refused this request" in curl(
        exempt, "--resolve", f"forbidden.test:443:{SHARED}", "https://forbidden.test"
    )


def test_other_tcp_goes_both_ways_and_may_close_one_half(create):
    script = """
import socket, threading
connection = socket.create_connection(("allowed.test", 5432))
def send():
    connection.sendall(bytes(30_000_000))
    connection.shutdown(socket.SHUT_WR)
threading.Thread(target=send).start()
print(len(connection.makefile("rb").read()))
"""
    assert (
        int(create("*.test:5432").run(["python3", "-c", script]).check().stdout)
        == 30_000_000 + len(SHARED) + 1
    )


def test_an_origin_that_leaves_in_good_order_finishes_its_answer(server, create):
    server.client.set_secret("token", SECRET, hosts=HOSTS)
    assert (
        curl(
            create(credentials=[credential("token", "allowed.test", port=9443)]), "https://allowed.test:9443"
        )
        == "whole"
    )


def test_a_request_that_the_guest_gave_up_on_is_let_go(lab, server, create):
    sandbox = create("other.test")
    curl(sandbox, "https://other.test")
    [process] = host.children(server.pid("gateway"))
    before = len(host.descriptors(process))
    waiting = sandbox.start(["curl", "-sZ", "--parallel-immediate", "https://other.test/silent?[1-10]"])
    eventually(lambda: len(lab.seen("http")) == 11, "its requests to reach the origin")
    assert len(host.descriptors(process)) > before
    waiting.kill()
    eventually(lambda: len(host.descriptors(process)) <= before, "its connections to close")


def test_an_international_name_in_any_spelling(create):
    assert curl(create("BÜCHER.test."), "https://xn--bcher-kva.test") == "xn--bcher-kva.test\n"


def test_a_flood_and_a_trickle_stall_no_other_sandbox(lab, create):
    flooder, neighbour = create("allowed.test"), create("allowed.test")
    script = f"""
import socket, time
held = []
for number in range(20_000):
    try:
        query = bytes.fromhex("000101000001000000000000") + b"\\6x%05d\\0\\0\\1\\0\\1" % number
        socket.socket(type=socket.SOCK_DGRAM).sendto(query, ("{SHARED}", 53))
        held.append(socket.create_connection(("{SHARED}", (80, 443)[number % 2]), 1))
        held[-1].send(b"\\x16")
    except OSError:
        pass
    del held[600:]
"""
    flood = flooder.start(["python3", "-c", script])
    eventually(
        lambda: any(event.ground == "limit" for event in flooder.egress_events(decision="deny")), "its limit"
    )
    for _ in range(5):
        assert curl(neighbour, "https://allowed.test") == "allowed.test\n"
    assert flooder.processes()
    flood.kill()
    eventually(lambda: curl(flooder, "https://allowed.test") == "allowed.test\n", "its connections to close")
