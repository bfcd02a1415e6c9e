"""Arguments and variables that are not UTF-8."""

import os
import sys
import warnings
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
from typer.main import get_group

from space import Client, Sandbox
from space.cli import encoding, main
from space.cli.encoding import MAY_BE_BYTES
from space.model.errors import HostError, InvalidRequest
from space.settings import Settings, load_settings

BAD = os.fsdecode(b"caf\xe9")
# With a path that they accept, these would set up or change this machine.
OF_THE_HOST = {"up", "backup", "serve"}
VARIABLES = (
    "SPACE_API_URL SPACE_DATA_PLANE_URL SPACE_API_KEY SPACE_API_TOKEN SPACE_CONTEXT SPACE_CONFIG "
    "SPACE_DATA_DIR DOCKER_AUTH_CONFIG DOCKER_CONFIG HOME XDG_CONFIG_HOME MINE"
)


def commands(command, path=()):
    yield path, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, (*path, name))


def line_with(bad, path, command):
    """Returns a command line in which only that parameter is bad."""
    options, operands = [], []
    for parameter in command.params:
        value = BAD if parameter is bad else "1"
        if parameter.param_type_name == "argument":
            operands.append(value)
        elif parameter is bad or parameter.required:
            options += [parameter.opts[0], value]
    first_subcommand = {(): ["ls"], ("admin",): ["whoami"]}.get(path, [])
    return [*path, *options, *operands, *first_subcommand]


@pytest.fixture
def space(api, organization, monkeypatch, tmp_path, capfd):
    """Runs the command line in this process, so that a traceback is an exception."""
    variables = {"HOME": str(tmp_path), "SPACE_CONFIG": "/dev/null", "SPACE_DATA_DIR": str(tmp_path)}
    variables |= {"SPACE_API_URL": api.url, "SPACE_API_KEY": organization.admin["key"]}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(main, "gc", mock.Mock())
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def run(*line, **more):
        monkeypatch.setattr(sys, "argv", ["space", *line])
        with mock.patch.dict(os.environ, variables | more, clear=True), pytest.raises(SystemExit) as ended:
            main.main()
        return ended.value.code, capfd.readouterr().err

    return run


def test_every_parameter_of_every_command_is_refused_or_taken_as_a_path(space, monkeypatch):
    tree = get_group(main.build_app())
    monkeypatch.setattr(main, "build_app", cache(main.build_app))
    monkeypatch.setattr(encoding, "checked", cache(encoding.checked))
    refused = 0
    for path, command in commands(tree):
        for parameter in command.params:
            kind = parameter.bare_type()
            is_path = "Path" in kind or parameter.name in MAY_BE_BYTES
            if getattr(parameter, "is_flag", False) or (is_path and OF_THE_HOST & set(path)):
                continue
            code, said = space(*(line := line_with(parameter, path, command)))
            if is_path:
                assert "Invalid value" not in said or "UTF-8" not in said or parameter.name == "secret", line
            else:
                assert code == 2, (line, said)
                assert kind not in ("str", "list[str]") or "it is not UTF-8 text" in said, (line, said)
                refused += 1
    assert refused > 250


@pytest.mark.parametrize(
    "line",
    [
        f"file ls {BAD}:/tmp",
        f"cp {BAD}:/tmp .",
        f"create --secret {BAD}@example.com",
        f"create --secret key@{BAD}.example.com/{BAD}=X-{BAD}",
        f"template import {BAD}",
        f"template import name {BAD}",
        f"template import {BAD} debian",
    ],
)
def test_the_part_of_an_argument_that_is_no_path_is_refused(space, line):
    assert space(*line.split())[0] in (1, 2, 125)


def test_a_file_may_have_any_name(space, tmp_path):
    (tmp_path / BAD).write_text("no equals sign")
    assert "line 1: expected KEY=VALUE" in space("create", "--env-file", BAD)[1]
    assert "is not a policy in JSON" in space("create", "--policy", BAD)[1]


@pytest.mark.parametrize("name", VARIABLES.split())
def test_a_variable_gives_no_traceback(space, name):
    value = f"http://127.0.0.1:1/{BAD}" if name.endswith("URL") else BAD
    code, said = space("create", "--image", "127.0.0.1:1/app", "-e", "MINE", **{"MINE": BAD, name: value})
    assert (code, said[:7]) == (125, "space: ")


def test_a_proxy_variable_is_refused(monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://{BAD}")
    with pytest.raises(InvalidRequest, match="https_proxy is not UTF-8"):
        Client("https://space.invalid", "key")


def test_a_setting_is_refused_unless_it_is_a_path(monkeypatch):
    for name in Settings.model_fields:
        with mock.patch.dict(
            os.environ, {"SPACE_CONFIG": "/dev/null", f"SPACE_{name.upper()}": BAD}, clear=True
        ):
            try:
                value = getattr(load_settings(), name)
            except HostError:
                continue
        assert isinstance(value, Path), name


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.connect(BAD),
        lambda client: client.list(metadata={"key": BAD}),
        lambda client: client.events(metadata={BAD: "value"}),
        lambda client: client.delete_secret(BAD),
        lambda client: client.delete_secret("name", sandbox_id=BAD),
        lambda client: client.delete_snapshot(BAD),
        lambda client: client.volumes.get(BAD),
        lambda client: client.templates.delete(f"example.com/{BAD}"),
        lambda client: client.templates.prune(unused_for=BAD),
        lambda client: Sandbox(BAD, client),
        lambda client: Sandbox("id", client).process(BAD),
        lambda client: Client(f"http://{BAD}", "key"),
    ],
)
def test_the_sdk_raises_its_own_error(organization, call):
    with pytest.raises(InvalidRequest):
        call(organization.client)
