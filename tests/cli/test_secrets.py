"""`space secret`, from a pipe and on a terminal."""

import subprocess
from contextlib import suppress

import pytest

from space import NotFound
from space.cli.main import FAILED
from tests.harness.terminal import Window

NAME = "from-the-command-line"
SET = ("secret", "set", NAME)
HOST = ("--host", "api.test")


@pytest.fixture
def stored(server):
    """Returns the secret's rows, with how often it has been given a value."""
    server.client.set_secret(
        NAME, "the first value", hosts="api.test", headers="X-A", rate_limit_per_minute=5
    )
    query = "SELECT version, rate_limit_per_minute, headers FROM secrets WHERE name = $1"
    yield lambda: [tuple(row) for row in server.sql(query, NAME)]
    with suppress(NotFound):
        server.client.delete_secret(NAME)


def piped(server, *arguments):
    with server.spawn(*SET, *arguments, stdin=subprocess.PIPE) as process:
        _, said = process.communicate(b"from a pipe\n")
    return process.returncode, said.decode()


def test_a_script_rotates_a_secret_and_is_told_of_a_revoked_one(server, stored):
    assert piped(server, "--no-clobber") == (FAILED, f"space: there is already a secret named {NAME}\n")
    assert piped(server, "--header", "") == (0, "")
    assert stored() == [(2, 5, [])]
    server.cli("secret", "limit", NAME, "0")
    assert stored() == [(2, None, [])]

    server.client.delete_secret(NAME)
    code, said = piped(server)
    assert (code, "was revoked" in said, stored()) == (FAILED, True, [])
    code, said = piped(server, *HOST)
    assert (code, "was revoked" in said, stored()) == (0, True, [(1, None, [])])


def test_a_terminal_asks_before_it_replaces_or_reinstates(server, stored):
    def answer(question, reply):
        with Window(server, *SET, *HOST) as window:
            window.until("Value of")
            window.type("a typed value\n")
            window.until(question)
            window.type(f"{reply}\n")
            return window.process.wait()

    assert (answer("Replace its value?", ""), stored()[0][0]) == (1, 1)
    assert (answer("Replace its value?", "y"), stored()[0][0]) == (0, 2)
    server.client.delete_secret(NAME)
    assert (answer("was revoked", "n"), stored()) == (1, [])
