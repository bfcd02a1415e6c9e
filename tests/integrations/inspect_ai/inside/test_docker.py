"""Evals whose services share a sandbox, under Docker."""

import anyio
import pytest
from contract import *  # noqa: F403
from evals import answers, evaluate, eventually, started, write
from inspect_ai.dataset import Sample
from inspect_ai.util import SandboxUnavailableError

from space import Client

# All of these projects have the same images and size, and so the same checkpoint.
SIZE = "x-space: {vcpu: 2, memory_mib: 2048}"
WEB = """
FROM greeter
HEALTHCHECK --start-period=3m \\
    CMD ["wget", "-qO-", "127.0.0.1:8000/flag"]
"""
SEVERAL = f"""
{SIZE}
services:
  seed:
    image: tools
    command: sh -c 'echo "$$FLAG" >/data/flag'
    environment: [FLAG=$SAMPLE_METADATA_FLAG]
    volumes: [data:/data]
    network_mode: none
  web:
    build: .
    command: sh -c 'sleep 2; httpd -f -p 8000 -h /data'
    volumes: ["data:/data:ro"]
    depends_on: {{seed: {{condition: service_completed_successfully}}}}
    networks: [front, back]
    mem_limit: 256m
  vault:
    image: tools
    command: httpd -f -p 8000 -h /etc
    networks: {{back: {{ipv4_address: 10.77.0.9}}}}
  default:
    image: tools
    tty: true
    user: app
    working_dir: /given
    volumes: ["./given:/given:ro"]
    depends_on: {{web: {{condition: service_healthy}}}}
    networks: [front]
  offline:
    image: tools
    command: sleep 999
    network_mode: none
networks:
  front: {{internal: true}}
  back: {{ipam: {{config: [{{subnet: 10.77.0.0/24}}]}}}}
volumes:
  data:
"""
PAIR = f"""
{SIZE}
services:
  default: {{image: tools, user: app, command: sleep 999, init: true, %s}}
  web: {{build: ., command: httpd -f -p 8000 -h /given, volumes: ["./given:/given"], ports: ["8000"]}}
"""


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    directory = tmp_path_factory.mktemp("task")
    (directory / "given").mkdir()
    write(directory / "given", flag="copied\n")
    write(directory, Dockerfile=WEB, **{".dockerignore": "*"})
    return directory


@pytest.fixture(scope="module")
async def services(task):
    async with started(write(task, compose=PAIR % "")) as environments:
        yield environments


@pytest.fixture
def service(services):
    return services["default"]


@pytest.mark.anyio
async def test_files_are_copied_in_and_out(services, tmp_path):
    service = services["default"]._service
    (tmp_path / "in/deep").mkdir(parents=True)
    write(tmp_path / "in/deep", kept="kept", dropped="dropped")
    (tmp_path / "in/deep/kept").chmod(0o751)
    (tmp_path / "in/escape").symlink_to("/etc/passwd")
    await service.upload(tmp_path / "in", "/new/tree")
    await service.upload(tmp_path / "in/deep/kept", "/new/alone/file")
    await service.download("/new", tmp_path / "out", exclude=["dropped"])
    await service.download("/new/alone/file", tmp_path / "one")
    files = [path for path in (tmp_path / "out").rglob("*") if not path.is_dir()]
    found = {str(path.relative_to(tmp_path)): path.stat().st_mode & 0o777 for path in files}
    assert found == {"out/tree/deep/kept": 0o751, "out/alone/file": 0o751}
    assert ((tmp_path / "one").read_text(), (tmp_path / "one").stat().st_mode & 0o777) == ("kept", 0o751)
    with pytest.raises(FileNotFoundError):
        await service.download("/missing", tmp_path / "missing")


@pytest.mark.anyio
async def test_a_port_is_forwarded_and_a_service_that_has_ended_is_unavailable(services):
    [port] = (await services["web"].connection()).ports
    async with await anyio.connect_tcp(port.mappings[0].host_ip, port.mappings[0].host_port) as stream:
        await stream.send(b"GET /flag HTTP/1.0\r\n\r\n")
        assert b"copied" in b"".join([part async for part in stream])
    await services["web"].sandbox.run("docker kill task-web-1")
    with pytest.raises(SandboxUnavailableError, match="web"):
        await services["web"].exec(["echo"])
    await eventually(services["default"], "true")


def test_several_services(task, tmp_path):
    reach = "wget -T 5 -qO- 10.77.0.9:8000/group 2>/dev/null | grep -c staff"
    calls = [
        f"wget -qO- web:8000/flag; cat flag; id -un; touch new 2>/dev/null || echo read-only; {reach}",
        ("web", f"id -un; pwd; head -c 6 /tmp/started; {reach}"),
        ("offline", reach),
    ]
    samples = [Sample("Go.", metadata={"flag": flag}) for flag in ("a$b", "c")]
    said = answers(evaluate(tmp_path, write(task, compose=SEVERAL), *calls, samples=samples))
    assert said == [f"{flag}\ncopied\napp\nread-only\n0\napp\n/tmp\nhi $5 1\n0\n" for flag in ("a$b", "c")]
    with Client() as client:
        assert sum(each.name.startswith("task-compose") for each in client.snapshots() if each.name) == 1


def test_an_unhealthy_service_fails_the_sample_with_the_cause(task, tmp_path):
    path = write(task, compose=PAIR % "healthcheck: {test: echo ill; exit 3, interval: 1s, retries: 1}")
    assert "default is unhealthy: its check exited with code 3: ill" in evaluate(tmp_path, path).error.message


def test_an_old_gvisor_is_refused_with_the_cure(tmp_path):
    path = write(tmp_path, compose="services: {default: {image: tools, command: sleep 999, hostname: a}}")
    assert "gVisor 20250707 or later" in evaluate(tmp_path, path).error.message
