"""Pins the packages that each integration is tested with. `bin/lock` runs this. Other options go to uv."""

import argparse
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from tools import ROOT

_HATCH = tomllib.loads((ROOT / "sdk/python/pyproject.toml").read_text())["tool"]["hatch"]
_CLIENT = _HATCH["metadata"]["hooks"]["custom"]["dependencies"]
"""All that an integration may count on, beside its extra."""
_TOOLS = ["editables", "hatchling", "mypy", "pytest", "pytest-timeout"]


@dataclass(frozen=True)
class Integration:
    name: str
    """That of its folder in `tests/integrations`, and of its module in `space.integrations` if it has one."""
    extra: str | None
    """None for an older release of a framework than its extra installs."""
    python: str = "3.11"

    @property
    def tests(self) -> Path:
        return ROOT / "tests/integrations" / self.name

    @property
    def wanted(self) -> Path:
        """What its tests need beside the extra."""
        return self.tests / "requirements.in"

    @property
    def lock(self) -> Path:
        return self.tests / "requirements.txt"

    def sources(self) -> list[Path]:
        package = ROOT / "src/space/integrations"
        return sorted([*package.glob(f"{self.name}.py"), *package.glob(f"{self.name}/**/*.py")])

    def requirements(self) -> list[str]:
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        client = [each for each in project["dependencies"] if Requirement(each).name in _CLIENT]
        for_tests = [line.partition("#")[0].strip() for line in self.wanted.read_text().splitlines()]
        framework = project["optional-dependencies"][self.extra] if self.extra else []
        return [*client, *framework, *_TOOLS, *filter(None, for_tests)]


INTEGRATIONS = {
    each.name: each
    for each in (
        Integration("deepagents", extra="deepagents"),
        Integration("deepagents_0_6", extra=None),
        Integration("deepagents_code", extra="deepagents", python="3.14"),
        Integration("harbor", extra="harbor", python="3.12"),
        Integration("inspect_ai", extra="inspect"),
        Integration("openai_agents", extra="openai-agents"),
        Integration("pydantic_ai", extra="pydantic-ai"),
    )
}


def lock(integration: Integration, options: list[str]) -> None:
    argv = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--generate-hashes", "--no-header"]
    argv += ["--no-annotate", "--python-version", integration.python, "--output-file", str(integration.lock)]
    with tempfile.TemporaryDirectory() as scratch:
        (wanted := Path(scratch, "requirements.in")).write_text("\n".join(integration.requirements()))
        subprocess.run([*argv, str(wanted), *options], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--integration", choices=INTEGRATIONS, help="only this one")
    options, others = parser.parse_known_args()
    for integration in INTEGRATIONS.values():
        if options.integration in (None, integration.name) and integration.wanted.exists():
            lock(integration, others)


if __name__ == "__main__":
    main()
