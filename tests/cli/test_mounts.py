"""What `--volume` means, and what the server says to a bad mount."""

import pytest
import typer

from space.cli.mounts import mount_options, working_directory
from space.client.host_mounts import Mount, parse
from space.model.errors import InvalidRequest


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    for name in ("data/inner", "a:b"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path.resolve()


def test_a_bare_name_is_a_volume_even_if_a_directory_has_it():
    assert mount_options(["data:/data:ro"]) == {"volumes": {"/data": "data:ro"}}


@pytest.mark.parametrize(
    ("text", "directory", "is_read_only", "mode"),
    [
        (".:/src", "", False, None),
        ("data/:/src/", "data", False, None),
        ("~/data/inner/..:/src:RO", "data", True, None),
        ("./a:b:/src:sync,ro", "a:b", True, "sync"),
    ],
)
def test_a_path_is_a_directory(here, text, directory, is_read_only, mode):
    assert parse(mount_options([text])) == [Mount(str(here / directory), "/src", is_read_only, mode)]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["./missing:/src"], "No such file"),
        (["./file:/src"], "only a directory"),
        ([".:/src:cached"], "'cached' is none of"),
        ([".:/src:live,sync"], "contradict"),
        ([".:src"], "or a directory"),
        ([".:/etc/app"], "outside"),
        ([".:/src", "./data:/src"], "twice"),
        ([".:/src", "data:/src/cache"], "inside another mount"),
        ([f".:/m{number}" for number in range(9)], "at most 8"),
    ],
)
def test_a_bad_mount_is_refused_with_its_cause(given, cause):
    with pytest.raises((InvalidRequest, typer.BadParameter), match=cause):
        mount_options(given)


def test_a_command_starts_in_the_innermost_mount_of_the_working_directory(monkeypatch):
    assert working_directory(mount_options(["./data:/data"])) is None
    monkeypatch.chdir("data/inner")
    assert working_directory(mount_options(["../..:/all", "..:/data"])) == "/data/inner"


@pytest.mark.parametrize(
    ("mount", "status", "cause"),
    [
        ({"host_path": "relative"}, 400, "absolute path"),
        ({"host_path": "/srv/../etc"}, 400, "no .."),
        ({"mount": "/proc/x"}, 400, "outside"),
        ({"read_only": True}, 400, "read_only"),
        ({}, 412, "in a cluster"),
    ],
)
def test_the_api_refuses_a_mount_before_it_stores_a_sandbox(organization, mount, status, cause):
    body = {"template": "base", "host_mounts": [{"host_path": "/srv", "mount": "/src"} | mount]}
    reply = organization.http.post("/v1/sandboxes", json=body)
    assert (reply.status_code, cause in reply.text) == (status, True), reply.text
    assert organization.client.list() == []
