"""One service of a Compose file, with every key either understood or refused."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from space.client.templates import read_dockerfile
from space.integrations.environments.documents import read_variables
from space.integrations.environments.health import HealthCheck, health_check_of, read_health_check
from space.integrations.environments.mounts import Mount, read_mounts
from space.integrations.environments.values import Section

# Docker honours these inside a sandbox, and a sandbox alone has nothing like them.
_DOCKER_KEYS = """
    cap_add cap_drop depends_on dns_search domainname extra_hosts group_add hostname ipc links pid privileged
    read_only security_opt shm_size sysctls tmpfs ulimits volumes_from
""".split()  # noqa: SIM905
# These hold in a sandbox as it is: it has an init and no swap, and `expose` and `labels` only describe.
_SATISFIED_KEYS = ("container_name", "expose", "init", "labels", "stop_grace_period", "stop_signal")
_PORT = re.compile(r"(?:(?:(?:[0-9.]+|\[[0-9a-f:]+\]):)?[0-9]*:)?([0-9]{1,5})(?:/tcp)?")


@dataclass(frozen=True)
class Build:
    context: Path
    dockerfile: Path
    args: dict[str, str]
    target: str | None
    platform: str | None
    no_cache: bool


@dataclass(frozen=True)
class ServiceSpec:
    name: str
    image: str | None
    build: Build | None
    pull: str
    """`missing`, `always` or `never`."""
    platform: str | None
    entrypoint: list[str] | None
    command: list[str] | None
    env: dict[str, str]
    user: str | None
    working_dir: str | None
    has_tty: bool
    has_stdin: bool
    health_check: HealthCheck | None
    cpus: float | None
    memory_bytes: int | None
    """These two are its limits."""
    reserved_cpus: float
    reserved_bytes: int
    network_mode: str | None
    networks: dict[str, Any]
    ports: list[int]
    mounts: list[Mount]
    docker_keys: dict[str, Any]
    """Those that need Docker, as they were given."""
    satisfied_keys: dict[str, Any]
    extensions: dict[str, Any]
    """Its `x-` keys."""


def read_service(name: str, section: Section, directory: Path, variables: Mapping[str, str]) -> ServiceSpec:
    image, platform = section.text("image"), section.text("platform")
    build, inherited_check = None, dict[str, Any]()
    if section.take("build") is not None:
        build, inherited_check = _read_build(section.section("build"), directory, variables, platform)
    elif not image:
        raise section.invalid("image", "given, or else build")
    resources = section.section("deploy").section("resources")
    limits, reserved = resources.section("limits"), resources.section("reservations")
    section.take("memswap_limit")
    user, working_dir = section.text("user"), section.text("working_dir")
    if working_dir and not working_dir.startswith("/"):
        raise section.invalid("working_dir", "an absolute path")
    return ServiceSpec(
        name=name,
        image=image,
        build=build,
        pull=_read_pull_policy(section),
        platform=platform,
        entrypoint=section.words("entrypoint"),
        command=section.words("command"),
        env=_read_environment(section, directory, variables),
        user=user or None,
        working_dir=working_dir or None,
        has_tty=section.flag("tty"),
        has_stdin=section.flag("stdin_open"),
        health_check=read_health_check(section, inherited_check),
        cpus=min(filter(None, (section.number("cpus"), limits.number("cpus"))), default=None),
        memory_bytes=min(
            filter(None, (section.size_bytes("mem_limit"), limits.size_bytes("memory"))), default=None
        ),
        reserved_cpus=reserved.number("cpus") or 0,
        reserved_bytes=max(section.size_bytes("mem_reservation") or 0, reserved.size_bytes("memory") or 0),
        network_mode=_read_network_mode(section),
        networks=_read_networks(section.section("networks")),
        ports=_read_ports(section),
        mounts=read_mounts(section, directory),
        docker_keys=_read_docker_keys(section),
        satisfied_keys=section.take_all(_SATISFIED_KEYS),
        extensions=section.take_all([key for key in section if key.startswith("x-")]),
    )


def _read_build(
    section: Section, directory: Path, variables: Mapping[str, str], platform: str | None
) -> tuple[Build, dict[str, Any]]:
    """Returns the build and its Dockerfile's health check."""
    where, name, target = section.text("context") or ".", section.text("dockerfile"), section.text("target")
    if "://" in where or where.startswith("git@"):
        raise section.invalid("context", "a local directory")
    context = (directory / where).absolute()
    path, text = read_dockerfile(context, context / name if name else None)
    section.take_all(("pull", "labels"))  # Each build asks the registry for its base.
    args = _with_values(_texts(section.section("args")), variables)
    build = Build(context, path, args, target, platform, section.flag("no_cache"))
    return build, health_check_of(text, target)


def _read_pull_policy(section: Section) -> str:
    policy = section.text("pull_policy") or "missing"
    if policy not in ("always", "never", "missing", "if_not_present", "build"):
        section.refuse("pull_policy", "it must be always, never, missing or build")
    return policy if policy in ("always", "never") else "missing"


def _read_environment(section: Section, directory: Path, variables: Mapping[str, str]) -> dict[str, str]:
    env: dict[str, str | None] = {}
    for at, entry in enumerate(section.items("env_file")):
        file = section.adopt({"path": entry} if isinstance(entry, str) else entry, f"env_file.{at}")
        path = directory / (file.text("path") or "")
        if "required" not in file or file.flag("required") or path.exists():
            env |= read_variables(path, variables)
    return _with_values(env | _texts(section.section("environment")), variables)


def _texts(section: Section) -> dict[str, str | None]:
    return {name: section.text(name) for name in section}


def _with_values(given: Mapping[str, str | None], variables: Mapping[str, str]) -> dict[str, str]:
    """A name without a value takes that of the variable, or else is left out."""
    found = {name: variables.get(name) if value is None else value for name, value in given.items()}
    return {name: value for name, value in found.items() if value is not None}


def _read_network_mode(section: Section) -> str | None:
    mode = section.text("network_mode")
    if mode and mode not in ("none", "bridge") and not mode.startswith("service:"):
        section.refuse("network_mode", "it must be none, bridge or service:NAME")
    return mode or None


def _read_networks(section: Section) -> dict[str, Any]:
    return {name: section.section(name).take_all(("aliases", "ipv4_address", "priority")) for name in section}


def _read_ports(section: Section) -> list[int]:
    """Returns the container's side. Many copies run at once, so none can have a fixed port of the host's."""
    ports = []
    for at, entry in enumerate(section.items("ports")):
        if isinstance(entry, dict):
            long = section.adopt(entry, f"ports.{at}")
            long.take_all(("published", "host_ip", "mode", "name", "app_protocol"))
            entry = f"{long.text('target')}/{long.text('protocol') or 'tcp'}"
        if (port := _PORT.fullmatch(str(entry))) and 0 < int(port[1]) < 65_536:
            ports.append(int(port[1]))
        else:
            section.refuse(f"ports.{at}", "it must be one TCP port")
    return list(dict.fromkeys(ports))


def _read_docker_keys(section: Section) -> dict[str, Any]:
    keys = {key: value for key, value in section.take_all(_DOCKER_KEYS).items() if value}
    if "host-gateway" in str(keys.get("extra_hosts")):
        section.refuse("extra_hosts", "a sandbox cannot reach the host")
    for key in ("ipc", "pid"):
        if keys.get(key) == "host":
            section.refuse(key, "a sandbox shares nothing with the host")
    restart = section.text("restart")
    return keys | ({"restart": restart} if restart not in (None, "no", "false") else {})
