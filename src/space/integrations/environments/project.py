"""A Compose project, checked, and the choice of how to run it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from space.integrations.environments.documents import Source, read_document, read_variables
from space.integrations.environments.options import Options, read_options
from space.integrations.environments.specs import ServiceSpec, read_service
from space.integrations.environments.values import Section
from space.model.errors import InvalidRequest
from space.model.limits import MAX_COMPOSE_SERVICES
from space.model.text import printable

# A task gets no variable that holds a key to Space, under any name.
_KEY_VARIABLES = ("SPACE_API_KEY", "SPACE_API_TOKEN", "SPACE_MCP_TOKEN")


@dataclass(frozen=True)
class Project:
    services: dict[str, ServiceSpec]
    networks: dict[str, Any]
    volumes: dict[str, Any]
    options: Options
    """From `x-space`."""
    extensions: dict[str, Any]
    """Its top-level `x-` keys."""

    @property
    def needs_docker(self) -> bool:
        """Sandboxes cannot reach each other, so services that may talk share one, under Docker."""
        services = self.services.values()
        return sum(each.network_mode != "none" for each in services) > 1 or any(
            each.docker_keys or each.mounts or ":" in (each.network_mode or "") or any(each.networks.values())
            for each in services
        )

    def wants_internet(self, service: ServiceSpec) -> bool:
        """Whether Docker would give it a route out."""
        if service.network_mode:  # With `service:NAME`, that other service counts.
            return service.network_mode == "bridge"
        names = service.networks or ["default"]
        return not all(self.networks.get(name, {}).get("internal") for name in names)


def load_compose(
    sources: Sequence[Source], *, directory: Path, variables: Mapping[str, str] | None = None
) -> Project:
    """Merges files or documents in order. It raises InvalidRequest for any key that cannot be honoured."""
    given = os.environ if variables is None else variables
    keys = {os.environ.get(name) for name in _KEY_VARIABLES} - {""}
    variables = {name: value for name, value in given.items() if value not in keys}
    if (directory / ".env").is_file():
        defaults = read_variables(directory / ".env", variables)
        variables = {name: value for name, value in defaults.items() if value is not None} | variables
    top = Section(read_document(sources, variables), "")
    top.take_all(("version", "name"))
    project = Project(
        services=_read_services(top.section("services"), directory, variables),
        networks=_read_definitions(top.section("networks"), "bridge", ("ipam", "attachable"), "internal"),
        volumes=_read_definitions(top.section("volumes"), "local", ()),
        options=read_options(top.section("x-space")),
        extensions=top.take_all([key for key in top if key.startswith("x-")]),
    )
    if refusals := top.refusals():
        raise InvalidRequest(f"Space cannot honour these Compose keys: {'; '.join(refusals[:50])}")
    _check_references(project)
    return project


def _read_services(section: Section, directory: Path, variables: Mapping[str, str]) -> dict[str, ServiceSpec]:
    if not 1 <= len(list(section)) <= MAX_COMPOSE_SERVICES:
        raise InvalidRequest(f"a Compose file must have from 1 to {MAX_COMPOSE_SERVICES} services")
    active = set(variables.get("COMPOSE_PROFILES", "").split(","))
    services = {}
    for name in section:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
            raise InvalidRequest(f"{section.name(name)}: a name is up to 63 letters, digits and ._-")
        profiles = Section(section.take(name), section.name(name)).words("profiles")
        if not profiles or active & {"*", *profiles}:
            (service := section.section(name)).take("profiles")
            services[name] = read_service(name, service, directory, variables)
    if not services:
        raise InvalidRequest("every service has a profile, and COMPOSE_PROFILES names none of them")
    # A service can run the image that another one builds.
    builds = {each.image: each.build for each in services.values() if each.build and each.image}
    return {
        name: replace(each, build=each.build or builds.get(each.image or ""))
        for name, each in services.items()
    }


def _read_definitions(section: Section, driver: str, keys: Sequence[str], *flags: str) -> dict[str, Any]:
    found = {}
    for name in section:
        definition = section.section(name)
        if definition.text("driver") not in (None, driver):
            definition.refuse("driver", f"it must be {driver}")
        if definition.flag("external"):
            definition.refuse("external", "nothing exists outside the project")
        found[name] = definition.take_all(("name", "labels", *keys))
        found[name] |= {flag: definition.flag(flag) for flag in flags}
    return found


def _check_references(project: Project) -> None:
    for name, service in project.services.items():
        for network in service.networks.keys() - {"default", *project.networks}:
            raise InvalidRequest(f"services.{name}.networks: there is no network {printable(network)}")
        needs = Section(service.docker_keys.get("depends_on"), f"services.{name}.depends_on")
        for other in needs:
            is_awaited = needs.section(other).text("condition") == "service_healthy"
            if is_awaited and other in project.services and not project.services[other].health_check:
                raise InvalidRequest(
                    f"{needs.name(other)}: {other} needs a healthcheck, since Space does not keep an image's"
                )
