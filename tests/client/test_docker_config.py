import base64
import json
import os
import pwd
import tempfile
from pathlib import Path

import pytest

from space.client.docker_config import logins_for

HUB = "https://index.docker.io/v1/"


def auth(login):
    return {"auth": base64.b64encode(login.encode()).decode()}


def add_helper(directory, name, script):
    directory.mkdir(parents=True, exist_ok=True)
    (program := directory / f"docker-credential-{name}").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)


def answering(username, secret):
    return f'''[ "$1" = get ] && printf '{{"Username": "%s", "Secret": "%s"}}' "{username}" "{secret}"'''


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Writes ~/.docker/config.json. Helpers are found in `tmp_path`."""
    for name in ("DOCKER_CONFIG", "DOCKER_AUTH_CONFIG", "SUDO_USER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")

    def write(directory=tmp_path / ".docker", encoding="utf-8", **document):
        directory.mkdir(exist_ok=True)
        (directory / "config.json").write_text(json.dumps(document, indent=1), encoding, newline="\r\n")

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_the_named_registries_logins_are_given(config, encoding):
    assert logins_for(["python"]) == {}
    auths = {
        f"{HUB}access-token": auth("me:for-the-website"),
        "docker.io": auth("me:older"),
        HUB: auth("me:pass:wörd"),
        "https://ghcr.io": {"username": "cat", "password": "meow"},
        "ghcr.io:8443": auth("other:port"),
        "a.azurecr.io": auth("00000000-0000-0000-0000-000000000000:") | {"identitytoken": "refresh"},
        "empty.example.com": {},
    }
    config(auths=auths, encoding=encoding, psFormat="table")
    assert logins_for(["python:3.12-slim", "index.docker.io/me/app"]) == {"docker.io": ("me", "pass:wörd")}
    assert logins_for(["ghcr.io/a/b", "a.azurecr.io/c", "empty.example.com/d", "quay.io/e", "${BAD}"]) == {
        "ghcr.io": ("cat", "meow"),
        "a.azurecr.io": ("<token>", "refresh"),
    }
    config(auths={f"{HUB}refresh-token": auth("me:for-the-website")})
    assert logins_for(["python"]) == {}


def test_the_variables_come_before_the_home_directory(config, tmp_path, monkeypatch):
    config(auths={HUB: auth("home:1"), "quay.io": auth("home:1")})
    config(tmp_path / "named", auths={HUB: auth("named:2"), "ghcr.io": auth("named:2")})
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "named"))
    monkeypatch.setenv("DOCKER_AUTH_CONFIG", json.dumps({"auths": {"ghcr.io": auth("inline:3")}}))
    assert logins_for(["a", "ghcr.io/b", "quay.io/c"]) == {
        "docker.io": ("named", "2"),
        "ghcr.io": ("inline", "3"),
    }


def test_a_registrys_helper_comes_before_the_store(config, tmp_path, caplog):
    add_helper(tmp_path, "store", answering("store", "$(cat)"))
    add_helper(tmp_path, "own", answering("<token>", "$(cat)"))
    add_helper(tmp_path, "none", "echo credentials not found in native keychain; exit 1")
    add_helper(tmp_path, "unasked", f"touch {tmp_path}/asked")
    helpers = {"ghcr.io": "own", "quay.io": "none", "gcr.io": "unasked", "file.example.com": ""}
    config(auths={HUB: {}, "file.example.com": auth("in:file")}, credsStore="store", credHelpers=helpers)
    assert logins_for(["a", "ghcr.io/b", "quay.io/c", "file.example.com/d"]) == {
        "docker.io": ("store", HUB),
        "ghcr.io": ("<token>", "ghcr.io"),
        "file.example.com": ("in", "file"),
    }
    assert not (tmp_path / "asked").exists()
    assert not caplog.text


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ({"auths": "hunter2"}, "not JSON as Docker writes it"),
        ({"auths": {HUB: auth("hunter2")}}, "not USER:PASSWORD"),
        ({"credsStore": "desktop.exe"}, "cannot run docker-credential-desktop.exe"),
        ({"credsStore": "../failing"}, "not a program's name"),
        ({"credsStore": "failing"}, "exit code 3"),
        ({"credsStore": "babbling"}, "did not answer in JSON"),
    ],
)
def test_what_cannot_be_read_is_a_warning_without_the_password(config, tmp_path, caplog, document, words):
    add_helper(tmp_path, "failing", "echo hunter2; echo hunter2 >&2; exit 3")
    add_helper(tmp_path, "babbling", "echo hunter2")
    config(**document)
    assert logins_for(["python"]) == {}
    assert words in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.usefixtures("requires_root")
def test_under_sudo_the_callers_logins_count_and_their_helper_runs_as_them(config, monkeypatch):
    nobody = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, nobody.pw_uid, nobody.pw_gid)
        caller = pwd.struct_passwd((*nobody[:5], home, nobody.pw_shell))
        monkeypatch.setattr(pwd, "getpwnam", {"nobody": caller}.__getitem__)
        add_helper(Path(home, "bin"), "mine", answering("$(id -u)", "$HOME"))
        Path(home, "bin").chmod(0o755)
        config(Path(home, ".docker"), credsStore="mine")
        config(auths={"ghcr.io": auth("root:own")})
        assert logins_for(["a", "ghcr.io/b"]) == {"ghcr.io": ("root", "own")}
        monkeypatch.setenv("SUDO_USER", "nobody")
        assert logins_for(["a", "ghcr.io/b"]) == {
            "docker.io": (str(nobody.pw_uid), home),
            "ghcr.io": ("root", "own"),
        }
