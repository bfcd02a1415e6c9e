"""Hatch's hooks, which make the client's distribution out of the repository's source and pyproject.toml."""

import runpy
import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement

_IN_SDIST = "repository"
"""The directory in which an sdist has the repository's files."""


class RepositoryMetadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        repository = _repository(self.root)
        project = tomllib.loads((repository / "pyproject.toml").read_text("utf-8"))["project"]
        requirements = {Requirement(text).name: text for text in project["dependencies"]}
        version = runpy.run_path(str(repository / "src/space/__init__.py"))["__version__"]
        # With equal versions, pip would take either distribution for the other, and not replace it.
        metadata["version"] = f"{version}+client"
        metadata["dependencies"] = [requirements[name] for name in self.config["dependencies"]]
        metadata["optional-dependencies"] = project["optional-dependencies"] | {
            extra: [requirements[name] for name in names] for extra, names in self.config["extras"].items()
        }
        for field in ("requires-python", "scripts", "entry-points"):
            metadata[field] = project.get(field, {})


class RepositorySources(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        repository = _repository(self.root)
        sources = [f"space/{path}" for path in self.config["sources"]]
        if self.target_name == "sdist":
            paths = ["LICENSE", "pyproject.toml", *(f"src/{path}" for path in sources)]
            build_data["force_include"] |= {str(repository / path): f"{_IN_SDIST}/{path}" for path in paths}
        elif version != "editable":
            build_data["force_include"] |= {str(repository / "src" / path): path for path in sources}
            build_data["extra_metadata"][str(repository / "LICENSE")] = "LICENSE"


def _repository(root: str) -> Path:
    for directory in (Path(root, _IN_SDIST), Path(root).resolve().parent.parent):
        if (directory / "src/space").is_dir():
            return directory
    raise FileNotFoundError(
        "sdk/python has no source of its own: build it inside a whole checkout, or install its sdist or wheel"
    )
