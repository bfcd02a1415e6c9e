"""The console's files, without a browser."""

import re
from pathlib import Path

import pytest

import space
from space.host import xterm
from space.host.terminal import Terminal
from space.settings import load_settings

SOURCE = Path(space.__file__).with_name("console")


@pytest.fixture
def anyone(api):
    with api.http_with(None) as http:
        yield http


def test_every_file_is_served_under_a_strict_policy(shared_server):
    anyone = shared_server.http_with(None)  # Only an installation has the terminal.
    assert anyone.get("/").headers["location"] == anyone.get("/console").headers["location"] == "/console/"
    own = [path.relative_to(SOURCE).as_posix() for path in SOURCE.rglob("*.*")]
    for name in ("", *own, "xterm/xterm.js"):
        answer = anyone.get(f"/console/{name}")
        assert answer.status_code == 200, name
        policy = answer.headers["content-security-policy"]
        assert {"default-src 'none'", "frame-ancestors 'none'", "trusted-types 'none'"} < set(
            policy.split("; ")
        )
        assert not re.search(r"unsafe|\*|:", policy)
        assert answer.headers["x-content-type-options"] == "nosniff"
        assert answer.headers["referrer-policy"] == "no-referrer"
        assert answer.headers["content-type"].startswith("text/javascript") == name.endswith(".js")
    assert (
        anyone.get(f"/console/{name}", headers={"If-None-Match": answer.headers["etag"]}).status_code == 304
    )


def test_only_the_consoles_files_are_served(anyone):
    for path in (
        "missing.js",
        "sandbox",  # A directory.
        "%2e%2e/installation.py",
        "..%2finstallation.py",
        "/etc/passwd",
        "%00",
        "x" * 300,
    ):
        assert anyone.get(f"/console/{path}").status_code == 404, path


def test_a_foreign_name_gets_no_console(anyone):
    for path in ("/", "/console/", "/console/index.html"):
        assert anyone.get(path, headers={"Host": "example.com"}).status_code == 403
        assert anyone.get(path, headers={"Origin": "https://example.com"}).status_code == 403
        assert anyone.get(path, headers={"Host": "localhost"}).status_code in (200, 307)


def test_set_up_goes_on_without_the_terminal_and_tries_again_only_when_asked(shared_server, tmp_path, capsys):
    (tmp_path / "data").mkdir()
    lacking = load_settings(
        data_dir=tmp_path / "data", cache_dir=tmp_path / "cache", debian_mirror=f"file://{tmp_path}/empty"
    )
    xterm.provide(lacking, Terminal())
    assert "cannot get the console's terminal" in capsys.readouterr().err

    whole = load_settings(data_dir=tmp_path / "data")
    xterm.provide(whole, Terminal())
    assert not list(whole.installation.xterm_dir.iterdir())
    xterm.provide(whole, Terminal(), again=True)
    assert (whole.installation.xterm_dir / "xterm.js").is_file()
