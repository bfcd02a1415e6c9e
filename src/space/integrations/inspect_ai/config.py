"""Turns each kind of Inspect's sandbox configuration into a Compose project."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_dockerfile
from pydantic import BaseModel, ConfigDict, model_validator

from space import InvalidRequest, policy
from space.client.templates import read_text
from space.integrations.environments import Options, Project, load_compose, warn_once
from space.model.template import DEFAULT_TEMPLATE, STOCK_NAMESPACE

_METADATA_PREFIX = "SAMPLE_METADATA_"
_SOURCES = ("template", "image", "file")
_KEEP_ALIVE = "tail -f /dev/null"
_DEFAULTS = Options(queue_timeout="1h")


class SpaceSandboxConfig(BaseModel):
    """Give at most one of `template`, `image` and `file`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    template: str | None = None
    image: str | None = None
    file: str | None = None
    """A Dockerfile or a Compose file. A relative path starts where the eval was launched."""
    network_policy: dict[str, Any] | None = None
    build_network_policy: dict[str, Any] | None = None
    runtime: str | None = None
    vcpu: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    queue_timeout: float | str | None = None
    max_lifetime: float | str | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(getattr(self, name) is not None for name in _SOURCES) > 1:
            raise ValueError("give at most one of template, image and file")
        return self

    def __hash__(self) -> int:
        """Inspect keeps configurations in sets, and a policy is a dict."""
        return hash((self.template, self.image, self.file))


def needs_metadata(config: SandboxEnvironmentConfigType | None) -> bool:
    """Whether only a sample can say what the project is."""
    file = config.file if isinstance(config, SpaceSandboxConfig) else config
    return isinstance(file, str) and _METADATA_PREFIX in read_text(Path(file))


def load(config: SandboxEnvironmentConfigType | None, metadata: Mapping[str, Any]) -> tuple[Project, Options]:
    if isinstance(config, ComposeConfig):
        document = config.model_dump(mode="json", by_alias=True, exclude_none=True)
        project, given = load_compose([document], directory=Path.cwd()), Options()
    elif isinstance(config, SpaceSandboxConfig | str | None):
        own = config if isinstance(config, SpaceSandboxConfig) else SpaceSandboxConfig(file=config)
        project, given = _project_of(own, metadata), Options(**own.model_dump(exclude=set(_SOURCES)))
    else:
        raise InvalidRequest(f"the sandbox space cannot use a {type(config).__name__} as its configuration")
    default_service(project)
    _check_extensions(project)
    options = given.over(_options_from_variables()).over(project.options).over(_DEFAULTS)
    if options.network_policy is None and any(map(project.wants_internet, project.services.values())):
        warn_once(
            "Docker would give this task the internet, and Space gives it no network. If it needs one, list "
            "the hosts, or *, in INSPECT_SPACE_ALLOW. Otherwise, set network_mode: none."
        )
    return project, options


def default_service(project: Project) -> str:
    marked = [name for name, each in project.services.items() if each.extensions.get("x-default")]
    if not marked and "default" not in project.services:
        raise InvalidRequest("name one service of the Compose file default, or give one x-default: true")
    return marked[-1] if marked else "default"


def _check_extensions(project: Project) -> None:
    """Refuses the keys of Inspect's Docker provider that rely on the user's machine."""
    for name, service in project.services.items():
        is_ours = service.build or (service.image or "").startswith(STOCK_NAMESPACE)
        if service.extensions.get("x-local") and not is_ours:
            raise InvalidRequest(
                f"Space cannot honour services.{name}.x-local, since it cannot see Docker's images. Use "
                "`docker save`, then `space template import NAME FILE`, and name the image space/NAME"
            )
    settings, key = project.extensions.get("x-inspect_docker_sandbox"), "unsafe_allow_writable_host_mounts"
    if isinstance(settings, dict) and settings.get(key):
        raise InvalidRequest(f"Space cannot honour x-inspect_docker_sandbox.{key}: a bind mount gets a copy")


def _project_of(config: SpaceSandboxConfig, metadata: Mapping[str, Any]) -> Project:
    path = Path(config.file).absolute() if config.file is not None else None
    if path and not is_dockerfile(path.name):
        named = {
            _METADATA_PREFIX + key.replace(" ", "_").upper(): str(value) for key, value in metadata.items()
        }
        return load_compose([path], directory=path.parent, variables={**os.environ, **named})
    # These are the Compose files that Inspect writes for Docker.
    service: dict[str, Any] = {} if config.network_policy else {"network_mode": "none"}
    if path:
        service |= {"build": {"dockerfile": path.name.replace("$", "$$")}, "command": _KEEP_ALIVE}
    elif config.image:
        service |= {"image": config.image, "command": _KEEP_ALIVE}
    else:
        service |= {"image": STOCK_NAMESPACE + (config.template or DEFAULT_TEMPLATE), "entrypoint": []}
    return load_compose(
        [{"services": {"default": service}}], directory=path.parent if path else Path(os.devnull)
    )


def _options_from_variables() -> Options:
    """These reach tasks that the user did not write."""
    run, build = (os.environ.get(f"INSPECT_SPACE_{name}", "").split() for name in ("ALLOW", "BUILD_ALLOW"))
    return Options(policy(run) if run else None, policy(build) if build else None)
