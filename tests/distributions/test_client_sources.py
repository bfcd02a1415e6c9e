"""The files that sdk/python takes need no others, no package that it lacks, and nothing of POSIX."""

import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.harness.distributions import ROOT, run

FULL = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
HATCH = tomllib.loads((ROOT / "sdk/python/pyproject.toml").read_text())["tool"]["hatch"]
PACKAGES = HATCH["metadata"]["hooks"]["custom"]
SOURCE_PATHS = HATCH["build"]["hooks"]["custom"]["sources"]
SOURCES = [f"space/{path}".removesuffix(".py").replace("/", ".") for path in SOURCE_PATHS]
WITHOUT_POSIX = """
import asyncio, importlib, os, select, signal, socket, subprocess, sys
for name in "fcntl grp pty pwd resource termios tty".split():
    sys.modules[name] = None
for module, names in (
    (os, "getuid geteuid getgid getegid fork uname O_NOFOLLOW O_DIRECTORY O_NONBLOCK O_CLOEXEC O_PATH"),
    (select, "poll epoll"),
    (signal, "SIGHUP SIGQUIT SIGKILL SIGPIPE SIGWINCH SIGUSR1 SIGUSR2 SIGALRM SIGSTOP SIGCONT SIGCHLD"),
    (socket, "AF_UNIX"),
):
    for name in names.split():
        delattr(module, name)
for name in sys.argv[1:]:
    importlib.import_module(name)
"""


def is_shipped(module):
    return any(source == f"{module}.__init__" or f"{module}.".startswith(f"{source}.") for source in SOURCES)


def part_of(module):
    return f"{module}.".split(".")[1]


def names_in(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


@pytest.fixture(scope="module")
def imports():
    """What each shipped module imports, at any time."""
    graph = grimp.build_graph("space", include_external_packages=True, cache_dir=None)
    return {each: graph.find_modules_directly_imported_by(each) for each in graph.modules if is_shipped(each)}


def test_only_the_command_line_imports_the_server(imports):
    """That does so late, and then says what to install."""
    importers = {
        module
        for module, imported in imports.items()
        if any(each.startswith("space.") and not is_shipped(each) for each in imported)
    }
    assert "space.cli.host" in importers
    assert {module for module in importers if part_of(module) != "cli"} == set()


def test_each_part_imports_only_packages_that_come_with_it(imports):
    of_extras = names_in(text for texts in FULL["optional-dependencies"].values() for text in texts)
    of_parts = PACKAGES["extras"] | {"integrations": of_extras}
    only_in_full, providers = (
        names_in(FULL["dependencies"]) - set(PACKAGES["dependencies"]),
        packages_distributions(),
    )
    for module, imported in imports.items():
        outside = {each for each in imported if "." not in each} - {"space", *sys.stdlib_module_names}
        needed = {canonicalize_name(name) for each in outside for name in providers.get(each, [each])}
        needed -= {*PACKAGES["dependencies"], *of_parts.get(part_of(module), ())}
        # These two also import what their extras' packages bring with them.
        assert not (needed & only_in_full if part_of(module) in ("integrations", "mcp") else needed), module


def test_the_client_is_imported_without_the_server_or_posix(imports):
    modules = [each for each in imports if part_of(each) not in ("__main__", "integrations", "mcp")]
    loaded = run(sys.executable, "-c", f"{WITHOUT_POSIX}print(*sys.modules)", *modules).split()
    assert "space.cli.foreground" in loaded
    assert [each for each in loaded if each.startswith("space.") and not is_shipped(each)] == []


def test_a_bad_value_is_named_without_typer():
    # -S leaves out every installed package.
    argv = [sys.executable, "-S", "-m", "space", "run", "--memory", "lots", "true"]
    done = subprocess.run(argv, cwd=ROOT / "src", capture_output=True, text=True)
    assert (done.returncode, "invalid value for --memory: write" in done.stderr) == (125, True), done.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_the_client_uses_only_what_other_systems_have(tmp_path, system):
    # The integrations are left out, since their frameworks are not installed here.
    paths = [f"src/space/{path}" for path in SOURCE_PATHS if path not in ("integrations", "py.typed")]
    options = ["--platform", system, "--follow-imports", "silent", "--cache-dir", tmp_path]
    run(sys.executable, "-m", "mypy", *options, *paths, cwd=ROOT)
