"""What holds for every integration."""

import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.harness import frameworks
from tools import ROOT, locks
from tools.integrations import INTEGRATIONS


def test_every_extra_is_an_integrations():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras.keys() == {each.extra for each in INTEGRATIONS.values() if each.extra}


@pytest.mark.parametrize("name", INTEGRATIONS)
def test_the_lock_has_what_is_wanted(name):
    integration = INTEGRATIONS[name]
    locked = locks.versions(integration.lock)
    for wanted in map(Requirement, integration.requirements()):
        version = locked.get(canonicalize_name(wanted.name))
        assert version, f"run `bin/lock` for {wanted}"
        assert version in wanted.specifier, f"run `bin/lock` for {wanted}"


@pytest.mark.integrations
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name, each in INTEGRATIONS.items() if each.extra])
def test_types(name):
    integration = INTEGRATIONS[name]
    prefix = frameworks.installed(integration)
    argv = [prefix / "bin/mypy", "--strict", "--cache-dir", prefix / "mypy", *integration.sources()]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
