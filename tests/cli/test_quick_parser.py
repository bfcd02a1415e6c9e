"""The parser that `run` and `exec` start with, against typer's reading of the same words."""

import random

import pytest
from typer.core import TyperOption
from typer.main import get_group

from space.cli import launch, quick_parser, values
from space.cli.main import build_app

WORDS = [
    "--",
    "-",
    "--help",
    "-h",
    "-ny",
    "-eA",
    "-e=1",
    "--en",
    "--tty=1",
    "",
    "a b",
    "2",
    "-2",
    "never",
    "A=b",
]


@pytest.fixture(scope="module")
def group():
    return get_group(build_app("commands"))


@pytest.mark.parametrize("name", quick_parser.OPTIONS)
def test_it_knows_every_option(group, name):
    options = [each for each in group.commands[name].params if isinstance(each, TyperOption)]
    assert {word: option.parameter for word, option in quick_parser.OPTIONS[name].items()} == {
        word: option.name for option in options for word in option.opts
    }


@pytest.mark.parametrize(
    "line",
    [
        "run true",
        "--context=prod run -t base --vcpu 2 --pull never -e A -e B=1 -n -- ls -l",
        "exec box ls --help",
        "--data-dir /data exec -u me box --cwd=/tmp -- ls",
    ],
)
def test_the_usual_lines_need_no_typer(line):
    assert quick_parser.parse(line.split())


def test_whatever_it_accepts_means_the_same_to_typer(group, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    calls, generator, accepted = [], random.Random(20), 0
    monkeypatch.setattr(values, "use_server", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(launch, "launch", lambda arguments: calls.append(arguments) or 0)

    def words(options, most):
        for _ in range(generator.randint(0, most)):
            option, word = generator.choice(options), generator.choice(WORDS)
            yield from generator.choice([[option], [word], [option, word], [f"{option}={word}"]])

    for _ in range(3000):
        options = list(quick_parser.OPTIONS[name := generator.choice(["run", "exec"])])
        line = [*words(["--context", "--data-dir"], 1), name, *words(options, 3), "box", *words(options, 3)]
        if found := quick_parser.parse(line):
            calls.clear()
            group.main(list(line), standalone_mode=False)
            root = found.root.get("data_dir"), found.root.get("context")
            assert calls == [root, launch.Arguments(**found.command)], line
            accepted += 1
    assert accepted > 300
