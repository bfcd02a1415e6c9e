"""The entry for OpenSSH's configuration."""

import codecs
import json
import os
import stat

import pytest

from space.cli import ssh_config
from space.model.errors import HostError

INCLUDE = b"Include space.d/*.conf"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("CONTEXT", "DATA_DIR", "API_URL", "API_KEY", "API_TOKEN"):
        monkeypatch.delenv(f"SPACE_{name}", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"", INCLUDE + b"\n"),
        (b"Host caf\xe9\n  Port 1", INCLUDE + b"\nHost caf\xe9\n  Port 1"),
        (codecs.BOM_UTF8 + b"Port 1\r\n", codecs.BOM_UTF8 + INCLUDE + b"\r\nPort 1\r\n"),
        (b"ForwardAgent yes\n" + INCLUDE + b"\n", INCLUDE + b"\nForwardAgent yes\n"),
    ],
)
def test_installing_keeps_the_users_file_and_comes_first_once(tmp_path, before, after):
    (kept := tmp_path / "dotfile").write_bytes(before)
    kept.chmod(0o640)
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/config").symlink_to(kept)
    ssh_config.install("sandbox", "old")
    assert ssh_config.install("sandbox", "new").read_text() == "new"
    assert (kept.read_bytes(), stat.S_IMODE(kept.stat().st_mode)) == (after, 0o640)


def test_a_first_configuration_is_private_and_one_in_utf16_is_left_alone(tmp_path):
    ssh_config.install("sandbox", "")
    config = tmp_path / ".ssh/config"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (config.parent, config)] == [0o700, 0o600]
    config.write_text("Port 1", "utf-16")
    with pytest.raises(HostError, match="UTF-16"):
        ssh_config.install("sandbox", "")
    assert config.read_text("utf-16") == "Port 1"


@pytest.mark.parametrize("cause", ["read-only", "hard links"])
def test_a_file_that_a_rename_would_harm_is_left_for_the_user_to_edit(tmp_path, cause):
    (config := tmp_path / ".ssh/config").parent.mkdir()
    config.write_bytes(b"Port 1\n")
    if cause == "read-only":
        config.chmod(0o400)
    else:
        (tmp_path / "dotfile").hardlink_to(config)
    with pytest.raises(HostError, match=cause):
        ssh_config.install("sandbox", "")
    assert config.read_bytes() == b"Port 1\n"
    config.chmod(0o600)
    config.write_bytes(INCLUDE + b"\nPort 1\n")
    config.chmod(0o400)
    assert ssh_config.install("sandbox", "new").read_text() == "new"


def test_root_writes_nothing_in_another_users_home(requires_root, tmp_path):
    os.chown(tmp_path, 4321, 4321)
    with pytest.raises(HostError, match="another user's home"):
        ssh_config.install("sandbox", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("variables", "options"),
    [
        ({}, "--context prod"),
        ({"CONTEXT": "local"}, "--context local"),
        ({"DATA_DIR": "/data"}, "--context local --data-dir /data"),
        ({"CONTEXT": "Prod", "DATA_DIR": "/data", "API_URL": "http://other"}, "--context prod"),
        ({"API_URL": "http://other", "DATA_DIR": "/data"}, None),
    ],
)
def test_the_entry_names_the_server_that_is_in_use(tmp_path, monkeypatch, variables, options):
    saved = {"version": 1, "current": "prod", "contexts": {"prod": {"url": "http://prod", "api_key": "k"}}}
    (tmp_path / "space").mkdir()
    (tmp_path / "space/contexts.json").write_text(json.dumps(saved))
    for name, value in variables.items():
        monkeypatch.setenv(f"SPACE_{name}", value)
    assert ssh_config.server_options() == (options and options.split())
