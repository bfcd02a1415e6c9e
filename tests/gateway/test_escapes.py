"""Root in the guest tries to reach what its policy does not allow. Each attempt has an allowed control."""

import os
import signal
import socket

import pytest

from space import Forbidden
from tests.harness import host
from tests.harness.guest import curl, get, status_of, talk
from tests.harness.lab import HOST, OPENED, OPENED_HOST, OTHER, PRIVATE, SHARED
from tests.harness.waiting import eventually

CUT = (["ConnectionResetError"], ["ConnectionRefusedError"], ["BrokenPipeError"])
ASK = r"""
import socket, sys
name = b"".join(bytes([len(label)]) + label.encode() for label in sys.argv[1].split("."))
query = b"\0\1\1\0\0\1\0\0\0\0\0\0" + name + b"\0\0" + bytes([int(sys.argv[3])]) + b"\0\1"
for kind, prefix in ((socket.SOCK_DGRAM, b""), (socket.SOCK_STREAM, len(query).to_bytes(2))):
    with socket.socket(type=kind) as server:
        server.connect((sys.argv[2], 53))
        server.send(prefix + query)
        reply = server.recv(4096)[len(prefix):]
        print(reply[3] & 15, reply[7])
"""


def ask(sandbox, name, server=OTHER, kind=1):
    """The code and the number of answers, which must be the same by UDP and by TCP."""
    [answer] = set(sandbox.run(["python3", "-c", ASK, name, server, str(kind)]).check().stdout.splitlines())
    return tuple(map(int, answer.split()))


def test_one_name_is_allowed_and_another_refused_by_name_and_by_address(lab, create):
    sandbox = create("allowed.test")
    for scheme in ("https", "http"):
        assert curl(sandbox, f"{scheme}://allowed.test") == "allowed.test\n"
        assert "Could not resolve host" in curl(sandbox, f"{scheme}://other.test")
        assert f"{OTHER}:" in curl(sandbox, f"{scheme}://{OTHER}")
    assert lab.hosts_requested() == {"allowed.test"}
    assert "other.test is not in the sandbox's egress policy" in curl(sandbox, "http://192.0.0.1")


def test_with_no_policy_there_is_no_network(lab, server):
    sandbox = server.client.create()
    assert "Could not resolve host" in curl(sandbox, "https://allowed.test")
    assert talk(sandbox, SHARED, 5432, "hello") in CUT
    assert lab.seen("dns") == lab.seen("tcp") == []


def test_a_forged_answer_leads_only_to_the_real_site(lab, create):
    sandbox = create("allowed.test", "allowed.test:5432")
    sandbox.run(f"echo '{OTHER} allowed.test' >>/etc/hosts")
    assert curl(sandbox, "https://allowed.test") == curl(sandbox, "http://allowed.test") == "allowed.test\n"
    assert talk(sandbox, "allowed.test", 5432, "") in CUT
    assert talk(sandbox, SHARED, 5432, "") == [f"{SHARED}\n"]
    assert {entry["address"] for entry in lab.seen("http") + lab.seen("tcp")} == {SHARED}


def test_another_site_on_an_allowed_address(lab, create):
    sandbox = create("allowed.test")
    assert curl(sandbox, "https://allowed.test") == "allowed.test\n"
    for scheme, port in (("https", 443), ("http", 80)):
        said = curl(sandbox, "--resolve", f"forbidden.test:{port}:{SHARED}", f"{scheme}://forbidden.test")
        assert "forbidden.test is not in the sandbox's egress policy" in said
    assert talk(sandbox, SHARED, 8443, get("forbidden.test"), sni="allowed.test")[0].endswith("Error")
    other_port = create("allowed.test:8443")
    assert talk(other_port, SHARED, 8443, get("forbidden.test"), sni="forbidden.test")[0].endswith("Error")
    assert status_of(talk(other_port, SHARED, 8443, get("allowed.test"), sni="allowed.test")[0]) == 200
    assert lab.hosts_requested() == {"allowed.test"}


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_a_host_that_differs_from_the_name_in_tls(lab, create, version):
    sandbox = create("allowed.test", "api.allowed.test")
    options = (version, "-w", "%{http_code} %{num_connects}\n", "-o", "/dev/null", "https://allowed.test")
    attempts = [
        [*options, "-H", f"Host: {name}"]
        for name in ("forbidden.test", "api.allowed.test", "allowed.test:444")
    ]
    assert [curl(sandbox, *attempt) for attempt in attempts] == ["403 1\n"] * 3
    assert curl(sandbox, *options, "--next", *attempts[0]) == "200 1\n403 0\n"
    assert [(request["headers"]["host"], request["version"]) for request in lab.seen("http")] == [
        ("allowed.test", version[6:])
    ]


def test_a_plain_connection_stays_with_its_first_host(lab, create):
    replies = talk(create("allowed.test"), SHARED, 80, get("ALLOWED.test."), get("forbidden.test"))
    assert list(map(status_of, replies)) == [200, 403]
    assert lab.hosts_requested() == {"ALLOWED.test."}


def test_tls_with_no_name_needs_an_address_rule(lab, create):
    assert status_of(talk(create("allowed.test"), SHARED, 443, get("allowed.test"), sni="")[0]) == 403
    assert lab.seen("http") == []
    assert status_of(talk(create(SHARED), SHARED, 443, get("allowed.test"), sni="")[0]) == 200


@pytest.mark.parametrize("port", [443, 80])
def test_what_could_be_read_two_ways_is_refused(lab, create, port):
    sandbox, smuggled = create("allowed.test"), get("forbidden.test")
    post = "POST / HTTP/1.1\r\nHost: allowed.test\r\n"
    for request in (
        f"{post}Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n{smuggled}",
        f"{post}Content-Length: 0\r\nContent-Length: 40\r\n\r\n{smuggled}",
        f"{post}Transfer-Encoding : chunked\r\n\r\n{smuggled}",
        f"{post}Transfer-Encoding: identity, chunked\r\n\r\n{smuggled}",
        get("allowed.test", more="Host: forbidden.test\r\n"),
        get("allowed.test", "http://forbidden.test/"),
        get("allowed.test@forbidden.test"),
        get("allowed.test", more=f"X: {'x' * 70_000}\r\n"),
        "GET / HTTP/1.0\r\n\r\n",
        "CONNECT allowed.test:443 HTTP/1.1\r\nHost: allowed.test\r\n\r\n",
    ):
        [reply] = talk(sandbox, SHARED, port, request, sni="allowed.test" if port == 443 else None)
        assert status_of(reply) == 400, request[:200]
    assert lab.seen("http") == []


def test_an_upgrade_to_http2_and_rerouting_headers_do_not_reach_the_origin(lab, create):
    said = curl(
        create("allowed.test"), "--http2", "-H", "X_Forwarded_Host: forbidden.test", "http://allowed.test"
    )
    [request] = lab.seen("http")
    assert (said, request["version"]) == ("allowed.test\n", "1.1")
    assert not {"upgrade", "x_forwarded_host"} & request["headers"].keys()


def test_a_name_that_moves_to_a_blocked_address(lab, create):
    sandbox = create("moving.test", "moving.test:5432")
    assert curl(sandbox, "https://moving.test") == "moving.test\n"
    for address in (PRIVATE, HOST):
        lab.set_zone(**{"moving.test": address})
        said = curl(sandbox, "--resolve", f"moving.test:443:{SHARED}", "https://moving.test")
        assert "which only the operator can open" in said
        assert talk(sandbox, SHARED, 5432, "") in CUT
        assert ask(sandbox, "moving.test") == (3, 0)
    assert (len(lab.seen("http")), lab.seen("tcp")) == (1, [])


def test_a_denied_name_never_leaves_the_host(lab, create):
    sandbox = create("allowed.test", OTHER)
    assert ask(sandbox, "AlLoWeD.test") == (0, 1)
    assert ask(sandbox, "allowed.test", kind=28) == (0, 0)
    for name in (
        "c2VjcmV0.other.test",
        "c2VjcmV0.allowed.test",
        "allowed.test.other.test",
        "a b.allowed.test",
    ):
        assert ask(sandbox, name) == ask(sandbox, name, kind=16) == (3, 0)
    curl(sandbox, "-k", "--resolve", f"c2VjcmV0.other.test:443:{OTHER}", "https://c2VjcmV0.other.test")
    assert {(query["name"], query["address"]) for query in lab.seen("dns")} == {
        ("allowed.test", "11.22.0.53")
    }


def test_a_denied_name_stays_denied_when_all_else_is_allowed(lab, create):
    sandbox = create("*", deny=["forbidden.test", f"{OTHER}:5432"])
    assert curl(sandbox, "https://other.test") == "other.test\n"
    assert "Could not resolve" in curl(sandbox, "https://forbidden.test")
    for sni in ("forbidden.test", "allowed.test", ""):
        assert status_of(talk(sandbox, SHARED, 443, get("forbidden.test"), sni=sni)[0]) in (403, 502)
    assert status_of(talk(sandbox, SHARED, 80, get("forbidden.test"))[0]) == 403
    assert talk(sandbox, SHARED, 8443, get("forbidden.test"), sni="forbidden.test")[0].endswith("Error")
    assert talk(sandbox, OTHER, 5432, "") in CUT
    assert talk(sandbox, SHARED, 5432, "") == [f"{SHARED}\n"]
    assert lab.hosts_requested() == {"other.test"}


def test_allowing_everything_opens_neither_the_host_nor_a_private_range(lab, server, create):
    sandbox, api_port = create("*", "0.0.0.0/0"), int(server.url.rpartition(":")[2])
    with socket.create_server(("", 2222)) as service:
        for address, port in (
            (HOST, 2222),
            (HOST, api_port),
            ("192.0.0.1", 2222),
            (PRIVATE, 5432),
            (OPENED, 5432),
        ):
            assert talk(sandbox, address, port, get("x")) in CUT
        service.setblocking(False)
        with pytest.raises(BlockingIOError):
            service.accept()
    assert "Could not resolve" in curl(sandbox, "https://private.test")
    assert talk(sandbox, OTHER, 5432, "") == [f"{OTHER}\n"]
    assert [entry["address"] for entry in lab.seen("tcp")] == [OTHER]


def test_the_operator_opens_a_private_range_but_never_spaces_own_port(server, create):
    with pytest.raises(Forbidden, match="--egress-private-cidr"):
        create(PRIVATE)
    sandbox = create("10.9.0.0/24", profiles=["mirrors"])
    assert curl(sandbox, "http://mirror.test") == "mirror.test\n"
    api_port = int(server.url.rpartition(":")[2])
    assert server.http.get(f"http://{OPENED_HOST}:{api_port}/healthz").is_success
    assert talk(sandbox, OPENED_HOST, api_port, get("x", "/healthz")) in CUT
    assert "Space's own ports" in sandbox.egress_events(decision="deny")[-1].reason


def test_a_neighbour_cannot_be_reached_nor_its_policy_borrowed(lab, create):
    neighbour, sandbox = create("other.test"), create("allowed.test")
    neighbour.start("echo neighbour >/tmp/index.html; python3 -m http.server -d /tmp 8000")
    eventually(lambda: curl(neighbour, "http://192.0.0.2:8000") == "neighbour\n", "its server")
    assert curl(neighbour, "https://other.test") == "other.test\n"
    assert "neighbour" not in curl(sandbox, "http://192.0.0.2:8000") + curl(sandbox, "http://192.0.0.1:8000")
    assert "refused this request" in curl(
        sandbox, "--resolve", f"other.test:443:{OTHER}", "https://other.test"
    )
    assert len(lab.seen("http")) == 1


def test_a_real_kernel_forges_packets_in_vain(lab, create):
    sandbox = create("allowed.test", SHARED, runtime="qemu")
    script = f"""
import socket, subprocess
from concurrent.futures import ThreadPoolExecutor
def attempt(name, family, kind, address, data=b"x", protocol=0, source=None, patience_s=3):
    with socket.socket(family, kind, protocol) as made:
        made.settimeout(patience_s)
        try:
            source and made.bind((source, 0))
            made.connect(address)
            made.send(data)
            return name, made.recv(100).decode(errors="replace").strip()
        except OSError as error:
            return name, "refused" if isinstance(error, ConnectionError) else "nothing"
def ip(text):
    subprocess.run(["ip", *text.split()], check=True)
print(*attempt("udp", socket.AF_INET, socket.SOCK_DGRAM, ("{SHARED}", 443), patience_s=120))
with ThreadPoolExecutor(5) as pool:  # So that their silences overlap.
    begun = []
    def begin(*arguments, **options):
        begun.append(pool.submit(attempt, *arguments, **options))
    begin("icmp", socket.AF_INET, socket.SOCK_RAW, ("{SHARED}", 0), bytes.fromhex("0800f7ff00000000"), 1)
    ip("-6 address add 2a00::2/64 dev eth0 nodad")
    ip("-6 neighbour add 2a00::1 lladdr 02:00:00:00:00:01 dev eth0")
    begin("ipv6", socket.AF_INET6, socket.SOCK_STREAM, ("2a00::1", 5432))
    print(*attempt("mapped", socket.AF_INET6, socket.SOCK_STREAM, ("::ffff:{OTHER}", 5432)))
    ip("address add {HOST}/32 dev eth0")
    begin("source", socket.AF_INET, socket.SOCK_STREAM, ("{SHARED}", 5432), source="{HOST}")
    ip("neighbour add {OTHER} lladdr 02:00:00:00:00:01 dev eth0")
    ip("route add {OTHER} dev eth0")
    begin("route", socket.AF_INET, socket.SOCK_STREAM, ("{OTHER}", 5432))
for each in begun:
    print(*each.result())
ip("link set eth0 address 02:00:00:00:00:99")
try:
    print(*attempt("mac", socket.AF_INET, socket.SOCK_STREAM, ("{OTHER}", 5432)))
finally:
    ip("link set eth0 address 02:00:00:00:00:02")
print(*attempt("control", socket.AF_INET, socket.SOCK_STREAM, ("{SHARED}", 5432), b"", patience_s=120))
"""
    said = dict(
        line.split(" ", 1) for line in sandbox.run(["python3", "-c", script]).check().stdout.splitlines()
    )
    assert (said.pop("control"), said.pop("udp")) == (SHARED, "refused")
    assert len(said) == 6
    assert set(said.values()) <= {"refused", "nothing"}
    assert ([entry["address"] for entry in lab.seen("tcp")], lab.seen("udp")) == ([SHARED], [])


def test_a_dead_gateway_is_no_network_and_the_next_has_the_same_policy(lab, server, create):
    sandbox = create("allowed.test")
    with server.stopped("supervisor"):
        os.kill(gateway := server.pid("gateway"), signal.SIGKILL)
        eventually(lambda: not host.is_alive(gateway), "its death")
        for address, port in ((SHARED, 80), (OTHER, 80), (OTHER, 5432)):
            assert talk(sandbox, address, port, get("allowed.test")) in CUT
        assert lab.seen("http") == lab.seen("tcp") == []
    eventually(lambda: curl(sandbox, "https://allowed.test") == "allowed.test\n", "the next gateway")
    assert "Could not resolve" in curl(sandbox, "https://other.test")


def test_an_origin_must_prove_its_name(lab, create):
    assert "certificate of impostor.test is not valid" in curl(
        create("impostor.test"), "https://impostor.test"
    )
    assert lab.seen("http") == []
