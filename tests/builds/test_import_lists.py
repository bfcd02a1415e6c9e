"""`space template import` of a list, and the SDK's `import_images`."""

import asyncio
import json
import signal
import subprocess
import threading
from contextlib import contextmanager

import pytest

from space import AsyncClient
from space.cli import image_lists
from space.model.errors import InvalidRequest
from tests.harness.images import busybox_layer
from tests.harness.oci import layer
from tests.harness.terminal import Window
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually

LIST = "# Tasks\n\npython:3.12\n  ghcr.io/a/b:1  # pinned\npython:3.12\nnode\n"


@pytest.mark.parametrize(
    "raw",
    [
        LIST.encode(),
        LIST.rstrip().encode(),
        LIST.replace("\n", "\r\n").encode("utf-8-sig"),
        LIST.replace("\n", "\r\n").encode("utf-16"),
        LIST.replace("\n", "\r").encode(),
        b'"python:3.12",,\r\n,,\r\n"ghcr.io/a/b:1";\r\nnode\t\r\n',
    ],
)
def test_a_list_is_read_as_people_save_it(tmp_path, raw):
    (path := tmp_path / "images.txt").write_bytes(raw)
    assert image_lists.names_from([], [str(path)]) == ["python:3.12", "ghcr.io/a/b:1", "node"]


@pytest.mark.parametrize(
    ("raw", "words"), [(b"a\n\xe9\n", "line 2"), (b"# none\n", "no image"), (b"a\0b", "not a list")]
)
def test_a_file_that_is_no_list_is_refused(tmp_path, raw, words):
    (path := tmp_path / "images.txt").write_bytes(raw)
    with pytest.raises(InvalidRequest, match=words):
        image_lists.names_from([], [str(path)])
    with pytest.raises(InvalidRequest, match="--file"):
        image_lists.names_from([str(path)], [])


@pytest.fixture
def push(server, local_registry):
    def push(name):
        own = layer(("which", name))
        local_registry.push(f"library/{name}", [busybox_layer(server, "sh", "cat"), own], {})

    return push


def builds_of(server, repository):
    query = "SELECT id, state FROM builds WHERE template LIKE $1 ORDER BY template"
    return server.sql(query, f"docker.io/library/{repository}:%")


def test_a_list_goes_on_past_a_failure_and_creates_find_its_images(server, push):
    push("listed:1")
    push("listed:2")
    text = "listed:absent\r\nme:hunter222@listed\r\nlisted:1\r\n# a comment\r\nlisted:2\r\nlisted:1\r\n"
    with server.spawn("template", "import", "-f", "-", stdin=subprocess.PIPE) as process:
        stdout, stderr = map(bytes.decode, process.communicate(text.encode("utf-8-sig")))
    assert process.returncode == 125
    assert [line.split()[0] for line in stdout.splitlines()] == ["listed:1", "listed:2"]
    assert stderr.endswith("space: 2 imported, 0 already present, 2 failed:\n  listed:absent\n  ...@listed\n")
    assert "hunter222" not in stderr
    assert "\x1b" not in stderr
    with server.client.create(image="docker.io/listed:2", pull="never") as sandbox:
        assert sandbox.run("cat /which").stdout == "listed:2"

    done = server.cli("template", "import", "--images", "--json", "listed:1", "listed:2")
    assert [f"{each['image']} {each['digest']}" for each in json.loads(done.stdout)] == stdout.splitlines()
    assert done.stderr.endswith("0 imported, 2 already present, 0 failed\n")

    with Window(server, "template", "import", "listed:1") as window:
        assert b"1 of 1 images" in window.until("0 failed")

    async def again():
        async with AsyncClient(server.url, server.api_key) as client:
            return await client.templates.import_images(["listed:1"], pull="always")

    assert [each.state for each in asyncio.run(again())] == ["imported"]


@contextmanager
def stalled(mirror):
    """Every pull from Docker Hub waits at this mirror."""
    released = threading.Event()
    mirror.guard = lambda _: released.wait(WAIT_TIMEOUT_S) and None
    try:
        yield
    finally:
        mirror.guard = lambda _: None
        released.set()


def test_ctrl_c_cancels_the_lists_own_imports_and_starts_no_more(server, hub_mirrors):
    with stalled(hub_mirrors[0]):
        others = server.http.post("/v1/templates:import", json={"image": "stalled:1"}).json()["build_id"]
        names = ("stalled:1", "stalled:2", "stalled:3")
        with server.spawn("template", "import", "--parallel=2", *names) as process:
            eventually(lambda: len(builds_of(server, "stalled")) == 2, "the second import")
            process.send_signal(signal.SIGINT)
            assert process.wait(WAIT_TIMEOUT_S) == 130
        assert [row["state"] == "canceled" for row in builds_of(server, "stalled")] == [False, True]
    eventually(lambda: server.http.get(f"/v1/template-builds/{others}").json()["completed_at"], "its end")
