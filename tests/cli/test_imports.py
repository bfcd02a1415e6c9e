"""What a command imports, since that is most of its time."""

import subprocess
import sys

import pytest
from typer.main import get_group

from space.cli.main import build_app, module_for

SANDBOX_ID = "sbx_01a2cf31-e66a-7a58-a886-cf028d95d4d6"
# What `run`, `exec` and `ls` may import of Space.
CLIENT_PACKAGES = {"cli", "client", "installation", "model", "startup", "tasks"}
HEAVY = {
    "asyncpg",
    "click",
    "cryptography",
    "fastapi",
    "mcp",
    "httpx",
    "pydantic_settings",
    "pygments",
    "rich",
}
# `run` and `exec` need none of these, and each takes milliseconds to import.
TOO_SLOW_FOR_EXEC = {
    "asyncio",
    "httptools",
    "logging",
    "pydantic",
    "space.client.exports",
    "space.model.template",
    "typer",
    "websockets",
}


def test_each_command_is_found_in_the_module_that_the_table_gives():
    names = list(get_group(build_app()).commands)
    modules = {name: module_for([name]) for name in names}
    assert None not in modules.values()
    for module in set(modules.values()):
        found = set(get_group(build_app(module)).commands)
        assert found == {name for name in names if modules[name] == module}


@pytest.mark.parametrize(
    ("line", "module"),
    [
        ("exec ls", "commands"),
        ("--context ls --data-dir=up exec", "commands"),
        ("--data-dir", None),
        ("--help ls", None),
        ("list", None),
        ("", None),
    ],
)
def test_the_command_is_the_first_word_after_the_roots_options(line, module):
    assert module_for(line.split()) == module


@pytest.mark.parametrize(
    "line", ["ls", f"exec {SANDBOX_ID} true", "exec -u user work -- true", "run --template missing true"]
)
def test_a_command_imports_neither_the_server_nor_other_commands(api, line):
    done = api.cli(*line.split(), PYTHONVERBOSE="1")
    loaded = {each.split("'")[1] for each in done.stderr.splitlines() if each.startswith("import '")}
    assert "http.client" in loaded  # It got as far as a request.
    assert line == "ls" or not loaded & TOO_SLOW_FOR_EXEC
    assert {name.split(".")[1] for name in loaded if name.startswith("space.")} <= CLIENT_PACKAGES
    assert not loaded & HEAVY
    assert not loaded & {f"space.cli.{name}" for name in ("admin", "files", "host", "lifecycle", "templates")}


def test_exec_opens_no_websocket_for_input_that_never_comes(server, sandbox, monkeypatch):
    monkeypatch.setitem(server.env, "PYTHONPROFILEIMPORTTIME", "1")
    with server.spawn("exec", sandbox.id, "echo", "hi", stdin=subprocess.PIPE, text=True) as cli:
        loaded = {line.rpartition("|")[2].strip() for line in cli.stderr}
        assert (cli.stdout.read(), cli.wait()) == ("hi\n", 0)
    assert "http.client" in loaded
    assert not loaded & TOO_SLOW_FOR_EXEC


def test_click_can_still_be_imported_after_httpx():
    code = "from space import startup; startup.import_httpx(); import httpx, uvicorn; httpx.URL('/')"
    subprocess.run([sys.executable, "-c", code], check=True)
