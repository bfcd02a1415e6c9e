"""What holds for every integration."""

import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.harness import frameworks
from tools import ROOT, locks
from tools.integrations import INTEGRATIONS

every_integration = pytest.mark.parametrize(
    "integration", [pytest.param(each, id=each.name) for each in INTEGRATIONS.values() if each.sources()]
)


def test_every_extra_is_an_integrations():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras.keys() == {each.extra for each in INTEGRATIONS.values()}


@every_integration
def test_the_lock_has_what_is_wanted(integration):
    locked = locks.versions(integration.lock)
    for wanted in map(Requirement, integration.requirements()):
        version = locked.get(canonicalize_name(wanted.name))
        assert version, f"run `bin/lock` for {wanted}"
        assert version in wanted.specifier, f"run `bin/lock` for {wanted}"


@pytest.mark.integrations
@pytest.mark.exhaustive
@every_integration
def test_types(integration):
    prefix = frameworks.installed(integration)
    argv = [prefix / "bin/mypy", "--strict", "--cache-dir", prefix / "mypy", *integration.sources()]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
