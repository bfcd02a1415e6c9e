"""What the agent does for Docker, without Docker. `tests/gateway/test_docker.py` has the real one."""

import asyncio
import random
import socket
from unittest import mock

import httpx
import pytest

from space.guest import java, keystores
from space.guest.docker import refusal, runc, service, trust
from space.guest.trust import VARIABLES

OURS, PUBLIC, OWN = (b"-----BEGIN-----\n%b\n-----END-----\n" % name for name in (b"ours", b"public", b"own"))
BUNDLE, OTHER, ANCHOR = "etc/ssl/certs/bundle.crt", "etc/ssl/cert.pem", "usr/local/share/anchors/space.crt"


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(trust, "BUNDLE", str(tmp_path / BUNDLE))
    monkeypatch.setattr(trust, "OTHER_BUNDLES", (str(tmp_path / OTHER),))
    monkeypatch.setattr(trust, "ANCHORS", (str(tmp_path / ANCHOR), str(tmp_path / "etc/pki/space.crt")))
    monkeypatch.setattr(java, "_stores", lambda: set(tmp_path.glob("cacerts")))
    return tmp_path


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def tree(root):
    return {
        str(path.relative_to(root)): (path.read_bytes(), path.stat().st_mtime_ns) if path.is_file() else None
        for path in root.rglob("*")
    }


@pytest.mark.parametrize("seed", range(40))
def test_an_image_trusts_the_gateway_and_is_then_as_it_was(root, seed):
    choose = random.Random(seed).choice
    for name in (BUNDLE, OTHER, "etc/pki/own.crt", "usr/local/share/anchors/own.crt"):
        if content := choose([None, OWN, OWN.rstrip(), OWN.replace(b"\n", b"\r\n")]):
            write(root / name, content)
    if choose([True, False]) and (root / BUNDLE).exists():
        (root / OTHER).unlink(missing_ok=True)
        (root / OTHER).symlink_to(root / BUNDLE)
    before = tree(root)

    made = trust.lend(OURS, PUBLIC + OURS)
    if choose([True, False]):  # A container whose sandbox crashed starts again with the first loan.
        trust.lend(OURS, PUBLIC + OURS)
    assert (root / ANCHOR).read_bytes() == OURS
    assert (listed := (root / BUNDLE).read_bytes()).count(b"\n" + OURS) == 1
    assert (b"own" if before.keys() & {BUNDLE, OTHER} else b"public") in listed

    trust.take_back(OURS, made)
    assert tree(root) == before


def test_a_loan_that_fails_halfway_leaves_nothing(root):
    write(root / "etc/ssl", b"not a directory")
    before = tree(root)
    with pytest.raises(NotADirectoryError):
        trust.lend(OURS, PUBLIC + OURS)
    assert tree(root) == before


@pytest.mark.parametrize("had", [b"", PUBLIC])
def test_what_a_step_adds_to_the_bundle_stays(root, had):
    if had:
        write(root / BUNDLE, had)
    made = trust.lend(OURS, PUBLIC + OURS)
    with (root / BUNDLE).open("ab") as bundle:
        bundle.write(OWN)
    trust.take_back(OURS, made)
    assert (root / BUNDLE).read_bytes() == had + OWN


def test_a_bundle_that_a_step_makes_anew_loses_only_the_gateway(root):
    made = trust.lend(OURS, PUBLIC + OURS)
    write(root / BUNDLE, PUBLIC + OURS + OWN)
    links = {"space.pem": root / ANCHOR, "1234.0": "space.pem", "own.pem": "/own.crt", "5678.0": "own.pem"}
    for name, target in links.items():
        (root / BUNDLE).with_name(name).symlink_to(target)
    trust.take_back(OURS, made)
    assert (root / BUNDLE).read_bytes() == PUBLIC + OWN
    assert {path.name for path in (root / BUNDLE).parent.iterdir()} == {"bundle.crt", "own.pem", "5678.0"}
    assert list((root / ANCHOR).parent.iterdir()) == []


def test_a_jdks_store_has_the_gateway_for_as_long(root):
    write(root / "cacerts", before := keystores.new_store({"public": b"public"}))
    certificate = b"-----BEGIN CERTIFICATE-----\nZ2F0ZXdheSdz\n-----END CERTIFICATE-----\n"
    made = trust.lend(certificate, PUBLIC + certificate)
    assert b"gateway's" in (root / "cacerts").read_bytes()
    trust.take_back(certificate, made)
    assert (root / "cacerts").read_bytes() == before


def test_a_containers_own_variables_win():
    runc.add_variables(process := {"env": ["SSL_CERT_FILE=/mine", "A=b"]})
    assert len(process["env"]) == len(VARIABLES) + 1
    found = dict(variable.split("=") for variable in process["env"])
    assert found == VARIABLES | {"SSL_CERT_FILE": "/mine", "A": "b"}


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        ("/workload/docker/1", "/workload/docker/1"),
        ("/mine/1", "/workload/docker/mine/1"),
        ("//mine/1", "/workload/docker/mine/1"),
        ("../../1", "/workload/docker/1"),
        ("/workload/docker/../../1", "/workload/docker/1"),
        ("/workload/dockers/1", "/workload/docker/workload/dockers/1"),
    ],
)
def test_no_cgroup_parent_leads_out_of_the_workload(asked, given):
    assert runc.within_workload(asked) == given


def test_a_client_is_told_why_there_is_no_daemon(tmp_path, monkeypatch):
    monkeypatch.setattr(refusal, "_REFUSING_S", None)
    monkeypatch.chdir(tmp_path)

    async def ask(listener):
        refusing = asyncio.ensure_future(refusal.refuse_clients(listener, 'no "bridge"'))
        async with httpx.AsyncClient(transport=httpx.AsyncHTTPTransport(uds="socket"), timeout=None) as http:
            replies = [await http.get("http://docker/info") for _ in range(2)]
        refusing.cancel()
        return [(reply.status_code, reply.json()) for reply in replies]

    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as listener:
        listener.bind("socket")
        listener.listen()
        assert asyncio.run(ask(listener)) == [(503, {"message": 'no "bridge"'})] * 2


@pytest.mark.parametrize(
    ("failure", "starts"),
    [("timeout waiting for containerd", 5), ("interface docker0 is not a bridge", 5), ("a bad option", 1)],
)
def test_only_a_passing_failure_is_repeated_before_clients_are_refused(monkeypatch, failure, starts):
    monkeypatch.setattr(service, "refuse_clients", mock.AsyncMock(side_effect=EOFError))

    async def serve(listener):
        docker = service.DockerService(is_gvisor=False)
        docker._listener, docker._clean_up = listener, mock.AsyncMock()
        docker._run_daemon = mock.AsyncMock(return_value=failure)
        with pytest.raises(EOFError):
            await docker._serve()
        return docker._run_daemon.await_count

    listener, client = socket.socketpair()
    with listener, client:
        client.send(b"waiting")
        assert asyncio.run(serve(listener)) == starts
    service.refuse_clients.assert_awaited_once_with(listener, f"Docker could not start: {failure}")


def test_the_daemons_error_is_found_among_containerds_records():
    record = 'time="2027-01-02T12:22:42Z" level=info msg="loading plugin"'
    assert service.error_in(f"a warning\n{record}\nfailed to start\n{record}\n") == "failed to start"
    assert service.error_in(f"{record}\n") == record
