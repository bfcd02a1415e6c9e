"""Brings a project up under Docker Compose, in a sandbox that has its images."""

import asyncio
import json
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from space import AsyncSandbox, OperationFailed, Result, WaitTimedOut
from space.integrations.environments.container_service import ContainerService
from space.integrations.environments.docker_images import docker_name
from space.integrations.environments.images import Image, digest_of
from space.integrations.environments.mounts import SHARED_DIRECTORY, Mount
from space.integrations.environments.project import Project
from space.integrations.environments.service import BUSYBOX, Service
from space.integrations.environments.specs import ServiceSpec
from space.model.limits import COMPOSE_START_TIMEOUT_S
from space.model.text import printable

_FILE = "/srv/space/compose.json"
_COPIES = "/srv/space/copies"
_COMPOSE = ["docker", "compose", f"--file={_FILE}", "--ansi=never"]
_FIRST_PORT = 20_000
_CHECK_EVERY_S = 0.5
_CHECK_DURING_UP_S = 10
_NO_EXEC = "gVisor is too old"
_SHOWN_CHARS = 2000

Ports = dict[str, dict[int, int]]


async def bring_up(
    project: Project, images: Mapping[str, Image], sandbox: AsyncSandbox
) -> dict[str, Service]:
    """Returns the services that run, once all are healthy or have finished."""
    numbers = count(_FIRST_PORT)
    ports = {name: {port: next(numbers) for port in each.ports} for name, each in project.services.items()}
    await _copy_in(project, sandbox)
    document = json.dumps(compose_document(project, images, ports)).replace("$", "$$")
    await sandbox.files.as_user("root").write(_FILE, document, mode=0o600)

    checks = [each.health_check for each in project.services.values() if each.health_check]
    timeout_s = COMPOSE_START_TIMEOUT_S + sum(check.longest_s for check in checks)
    deadline = time.monotonic() + timeout_s
    # Not `--wait`, which fails if a service has finished.
    up = await sandbox.spawn([*_COMPOSE, "up", "--detach", "--pull=never"], user="root", timeout=timeout_s)
    while True:
        result = None
        with suppress(WaitTimedOut):  # It waits for health checks, even for those that cannot run.
            result = await up.wait(_CHECK_DURING_UP_S)
        states = await _states(project, sandbox)
        for name, state in states.items():
            await _require_not_failed(sandbox, project.services[name], state)
        if result is None:
            continue
        _check(result, "docker compose up")
        starting = [name for name, state in states.items() if _is_starting(state)]
        if not starting:
            break
        if time.monotonic() > deadline:
            raise OperationFailed(f"the service {starting[0]} was not ready within {timeout_s:g} s")
        await asyncio.sleep(_CHECK_EVERY_S)

    services: dict[str, Service] = {
        name: ContainerService(
            name, sandbox, spec.working_dir or images[name].info.cwd or "/", ports[name], _container(spec)
        )
        for name, spec in project.services.items()
        if states.get(name, {}).get("Running")
    }
    for service in list(services.values())[:1]:  # An old gVisor refuses this, and says what to do.
        _check(await service.run([BUSYBOX, "true"], cwd="/"), "docker exec")
    return services


def compose_document(project: Project, images: Mapping[str, Image], ports: Ports) -> dict[str, Any]:
    services = {name: _service(spec, images[name], ports[name]) for name, spec in project.services.items()}
    return {"name": "task", "services": services, "networks": project.networks, "volumes": project.volumes}


def _service(spec: ServiceSpec, image: Image, ports: dict[int, int]) -> dict[str, Any]:
    check = spec.health_check
    settings = {
        **spec.docker_keys,
        **spec.satisfied_keys,
        "image": docker_name(image),
        "container_name": _container(spec),
        "command": image.argv(spec) or [BUSYBOX, "sleep", "infinity"],
        "environment": (image.info.env or {}) | spec.env,
        "user": spec.user or image.info.user,
        "working_dir": spec.working_dir or image.info.cwd,
        "tty": spec.has_tty,
        "stdin_open": spec.has_stdin,
        "cpus": spec.cpus,
        "mem_limit": spec.memory_bytes,
        "network_mode": spec.network_mode,
        "networks": spec.networks,
        "ports": [f"{published}:{port}" for port, published in ports.items()],
        "volumes": [f"{BUSYBOX}:{BUSYBOX}:ro", *map(_mount, spec.mounts)],
        "healthcheck": check
        and {
            "test": ["CMD", *check.argv],
            "interval": f"{check.interval_s:.3f}s",
            "timeout": f"{check.timeout_s:.3f}s",
            "start_period": f"{check.start_period_s:.3f}s",
            "start_interval": f"{check.start_interval_s:.3f}s",
            "retries": check.retries,
        },
    }
    return {key: value for key, value in settings.items() if value}


def _container(spec: ServiceSpec) -> str:
    return str(spec.satisfied_keys.get("container_name") or f"task-{spec.name}-1")


def _mount(mount: Mount) -> dict[str, Any]:
    return mount.settings | ({"source": _copy_of(mount.local)} if mount.local else {})


def _copy_of(local: Path) -> str:
    """It keeps the local layout, so a mount of a directory and one of a file in it see the same file."""
    return "/".join([_COPIES, digest_of(local.anchor), *local.parts[1:]])


async def _copy_in(project: Project, sandbox: AsyncSandbox) -> None:
    mounts = [mount for service in project.services.values() for mount in service.mounts]
    empty = {
        source
        for mount in mounts
        if (source := mount.settings.get("source", "")).startswith(SHARED_DIRECTORY)
    }
    for local in sorted({mount.local for mount in mounts if mount.local}):
        if local.exists():
            await sandbox.files.as_user("root").upload(local, _copy_of(local))
        else:
            empty.add(_copy_of(local))
    if empty:
        _check(await sandbox.run(["mkdir", "--parents", "--mode=777", *sorted(empty)], user="root"), "mkdir")


async def _states(project: Project, sandbox: AsyncSandbox) -> dict[str, dict[str, Any]]:
    """Returns Docker's `State` for each service that has a container."""
    names = {f"/{_container(spec)}": name for name, spec in project.services.items()}
    argv = ["docker", "container", "inspect", "--format={{.Name}} {{json .State}}", *names]
    lines = (line.partition(" ") for line in (await sandbox.run(argv, user="root")).stdout.splitlines())
    return {names[container]: json.loads(state) for container, _, state in lines if container in names}


def _is_starting(state: dict[str, Any]) -> bool:
    health = (state.get("Health") or {}).get("Status")
    return bool(state.get("Restarting") or (state.get("Running") and health == "starting"))


async def _require_not_failed(sandbox: AsyncSandbox, spec: ServiceSpec, state: dict[str, Any]) -> None:
    health = state.get("Health") or {}
    if state.get("Status") == "exited" and (code := state.get("ExitCode")):
        log = await sandbox.run(["docker", "logs", "--tail=20", _container(spec)], user="root")
        said = _end_of(log.stdout + log.stderr)
        raise OperationFailed(f"the service {spec.name} exited with code {code}: {said}")
    last = (health.get("Log") or [{}])[-1]
    said = _end_of(str(last.get("Output")))
    if _NO_EXEC in said:
        raise OperationFailed(f"cannot check the health of the service {spec.name}: {said}")
    if state.get("Running") and health.get("Status") == "unhealthy":
        how = f"its check exited with code {last.get('ExitCode')}: {said}"
        raise OperationFailed(f"the service {spec.name} is unhealthy: {how}")


def _check(result: Result, what: str) -> None:
    if result.exit_code:
        how = "timed out" if result.status == "timed_out" else "failed"
        raise OperationFailed(f"{what} {how}: {_end_of(result.stdout + result.stderr)}")


def _end_of(output: str) -> str:
    return printable(output.strip()[-_SHOWN_CHARS:], _SHOWN_CHARS)
