"""Builds what a project needs once, and starts copies of it."""

import logging
import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Unpack

from space import AsyncClient, AsyncSandbox, SpaceError, policy
from space.client.build_log import to_stderr
from space.client.options import Metadata, SandboxOptions
from space.integrations.environments.docker_images import checkpoint_with
from space.integrations.environments.docker_project import bring_up
from space.integrations.environments.images import Image, Images, OnLog
from space.integrations.environments.options import Options
from space.integrations.environments.project import Project
from space.integrations.environments.running import Running
from space.integrations.environments.sandbox_service import start_service
from space.integrations.environments.specs import ServiceSpec
from space.model.limits import MAX_DISK_MIB, MIB, MIN_MEMORY_MIB

# Under Docker, a service without limits has the whole machine. A sandbox costs only the memory that it uses.
DEFAULT_VCPU = 2
DEFAULT_MEMORY_MIB = 2048
DOCKER_MEMORY_MIB = 512
_DOCKER_DISK_MIB = 2048
_DOCKER_SPARE_DISK_MIB = 20_480
_IDLE_TIMEOUT = "6h"  # The default, but naming it makes any use wake the sandbox.


@dataclass(frozen=True)
class Prepared:
    project: Project
    options: Options
    images: dict[str, Image]
    checkpoint: str | None
    """Set if the project needs Docker."""

    async def start(self, client: AsyncClient, *, metadata: Metadata | None = None) -> Running:
        """Returns once the services are healthy. If it fails or is cancelled, no sandbox is left."""
        running, services = Running(), self.project.services
        try:
            if self.checkpoint:
                sandbox = await self._create(
                    client, running, services.values(), snapshot=self.checkpoint, metadata=metadata
                )
                await _warn_of_shared_limits(sandbox, services.values())
                running.services = await bring_up(self.project, self.images, sandbox)
                return running
            for name, spec in services.items():
                image = self.images[name]
                more = size_of(spec, self.options, has_own_size=bool(image.template and not spec.build))
                more |= {"env": spec.env, "metadata": metadata}
                if image.imported:
                    more |= {"image": image.imported, "pull": "never"}
                sandbox = await self._create(client, running, [spec], image.template, **more)
                running.services[name] = await start_service(spec, image, sandbox)
            return running
        except BaseException:
            with suppress(SpaceError):
                await running.delete()
            raise

    async def _create(
        self,
        client: AsyncClient,
        running: Running,
        services: Collection[ServiceSpec],
        template: str | None = None,
        **more: Unpack[SandboxOptions],
    ) -> AsyncSandbox:
        is_connected = any(map(self.project.wants_internet, services))
        common: SandboxOptions = {
            # Never None, which would mean the template's own policy.
            "network_policy": (is_connected and self.options.network_policy) or policy(),
            "queue_timeout": self.options.queue_timeout,
            "max_lifetime": self.options.max_lifetime,
            "idle_timeout": _IDLE_TIMEOUT,
        }
        sandbox = await client.create(template, **(common | more))
        running.sandboxes.append(sandbox)
        running.connected += [sandbox] * is_connected
        return sandbox


async def prepare(
    client: AsyncClient,
    project: Project,
    options: Options | None = None,
    *,
    force_build: bool = False,
    on_log: OnLog = to_stderr,
) -> Prepared:
    """Builds and pulls the images. What this event loop has done before, or is doing, is not repeated."""
    options = (options or Options()).over(project.options)
    source, needs_docker = Images(client, options, on_log, force_build), project.needs_docker
    images = {
        name: await source.of(each, needs_template=needs_docker) for name, each in project.services.items()
    }
    if not needs_docker:
        return Prepared(project, options, images, None)
    sizes_mib = {image.info.digest: image.info.size_mib or 0 for image in images.values()}
    size = docker_size_of(project, options, sum(sizes_mib.values()))
    return Prepared(project, options, images, await checkpoint_with(client, images.values(), size, on_log))


@cache
def warn_once(message: str) -> None:
    logging.getLogger("space").warning(message)


async def _warn_of_shared_limits(sandbox: AsyncSandbox, services: Collection[ServiceSpec]) -> None:
    limited = [each.name for each in services if each.cpus or each.memory_bytes]
    if limited and (await sandbox.info()).isolation == "userspace-kernel":
        warn_once(
            f"gVisor cannot limit one container, so the cpus and memory limits of {', '.join(limited)} apply "
            "only as a sum, to all services together. A virtual machine enforces each."
        )


def size_of(service: ServiceSpec, options: Options, *, has_own_size: bool) -> SandboxOptions:
    """The size of a service's own sandbox. A template of Space's keeps its size unless there are limits."""
    keeps_vcpu = has_own_size and not (service.cpus or service.reserved_cpus)
    keeps_memory = has_own_size and not (service.memory_bytes or service.reserved_bytes)
    return {
        "runtime": options.runtime,
        "vcpu": options.vcpu or (None if keeps_vcpu else _vcpu_of(service)),
        "memory_mib": options.memory_mib or (None if keeps_memory else _memory_mib_of(service)),
        "disk_mib": options.disk_mib,
    }


def docker_size_of(project: Project, options: Options, images_mib: int) -> SandboxOptions:
    """Services without a limit share one default's worth."""
    services = project.services.values()
    vcpu = math.ceil(sum(each.cpus or each.reserved_cpus for each in services))
    memory_mib = sum(math.ceil((each.memory_bytes or each.reserved_bytes) / MIB) for each in services)
    if not all(each.cpus for each in services):
        vcpu = max(vcpu, DEFAULT_VCPU)
    if not all(each.memory_bytes for each in services):
        memory_mib += DEFAULT_MEMORY_MIB
    # An image is on the disk twice: in the template, and in Docker.
    disk_mib = (options.disk_mib or _DOCKER_SPARE_DISK_MIB) + _DOCKER_DISK_MIB + 2 * images_mib
    return {
        "runtime": options.runtime,
        "vcpu": options.vcpu or vcpu,
        "memory_mib": options.memory_mib or memory_mib + DOCKER_MEMORY_MIB,
        "disk_mib": min(disk_mib, MAX_DISK_MIB),
    }


def _vcpu_of(service: ServiceSpec) -> int:
    return math.ceil(service.cpus or max(service.reserved_cpus, DEFAULT_VCPU))


def _memory_mib_of(service: ServiceSpec) -> int:
    size_bytes = service.memory_bytes or max(service.reserved_bytes, DEFAULT_MEMORY_MIB * MIB)
    return max(math.ceil(size_bytes / MIB), MIN_MEMORY_MIB)
