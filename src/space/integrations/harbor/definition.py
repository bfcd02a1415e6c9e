"""A task's environment as a Compose project, layered as Harbor's own Docker environment does it."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    should_use_prebuilt_docker_image,
)
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars

from space import InvalidRequest
from space.integrations.environments import SHARED_DIRECTORY, Options, Project, load_compose


@dataclass(frozen=True)
class Definition:
    directory: Path
    image: str | None
    extra_files: Sequence[Path]
    env: Mapping[str, str]
    cpus: float | None
    memory_mb: int | None
    log_dirs: Sequence[str]

    def load(self, *, force_build: bool) -> Project:
        is_prebuilt = should_use_prebuilt_docker_image(
            self.directory, docker_image=self.image, force_build=force_build
        )
        own_file = self.directory / COMPOSE_FILE_NAME
        sources: list[Path | dict[str, Any]] = [
            _for_main(self._defaults(is_prebuilt)),
            *([own_file] if own_file.exists() else []),
            *self.extra_files,
            _for_main({"environment": {name: _literal(value) for name, value in self.env.items()}}),
        ]
        # Only what task.toml declares, since Harbor asks the user before it passes those on.
        variables = {**self.env, **self._harbor_variables(is_prebuilt)}
        project = load_compose(sources, directory=self.directory, variables=variables)
        if shared := self._shared_log_dirs(project):
            sources.append(_for_main({"volumes": [f"{_shared(path)}:{path}" for path in shared]}))
            project = load_compose(sources, directory=self.directory, variables=variables)
        if MAIN_SERVICE_NAME not in project.services:
            raise InvalidRequest(f"the service {MAIN_SERVICE_NAME} must not have a profile")
        # The task's own settings are in task.toml, and the runtime is the user's to choose.
        return replace(project, options=Options())

    def _defaults(self, is_prebuilt: bool) -> dict[str, Any]:
        main: dict[str, Any] = {"command": ["sh", "-c", "sleep infinity"]}
        if is_prebuilt:
            main["image"] = _literal(self.image or "")
        elif (self.directory / DOCKERFILE_NAME).exists():
            main["build"] = {"context": "."}
        if self.cpus:
            main["cpus"] = self.cpus
        if self.memory_mb:
            main["mem_limit"] = f"{self.memory_mb}m"
        return main

    def _harbor_variables(self, is_prebuilt: bool) -> dict[str, str]:
        infrastructure = ComposeInfraEnvVars(
            main_image_name=f"hb__{MAIN_SERVICE_NAME}",
            context_dir=str(self.directory),
            prebuilt_image_name=self.image if is_prebuilt else None,
            cpus=self.cpus,
            memory=f"{self.memory_mb}M" if self.memory_mb else None,
        )
        return infrastructure.to_env_dict() | legacy_log_mount_env_vars(
            [{"type": "bind", "source": _shared(path), "target": path} for path in self.log_dirs],
            host_value="source",
        )

    def _shared_log_dirs(self, project: Project) -> list[str]:
        """Those that a service mounts, as by HOST_AGENT_LOGS_PATH. `main` must see the same files."""
        mounts = (mount for service in project.services.values() for mount in service.mounts)
        sources = [f"{mount.settings.get('source')}/" for mount in mounts]
        return [
            path for path in self.log_dirs if any(each.startswith(f"{_shared(path)}/") for each in sources)
        ]


def _for_main(settings: dict[str, Any]) -> dict[str, Any]:
    return {"services": {MAIN_SERVICE_NAME: settings}}


def _literal(text: str) -> str:
    return text.replace("$", "$$")


def _shared(log_dir: str) -> str:
    return posixpath.normpath(f"{SHARED_DIRECTORY}/{log_dir}")
