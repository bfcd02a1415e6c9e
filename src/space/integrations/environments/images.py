"""Turns a service's `image` or `build` into something that a sandbox can start from."""

import asyncio
import hashlib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from space import AsyncClient, InvalidRequest, NotFound, OperationFailed, TemplateInfo, policy
from space.client.build_context import pack_context
from space.client.docker_config import logins_for
from space.client.templates import read_dockerfile
from space.integrations.environments.options import Options
from space.integrations.environments.shared_calls import shared
from space.integrations.environments.specs import Build, ServiceSpec
from space.model import dockerfile
from space.model.dockerfile.platforms import check_platform
from space.model.shape import DEFAULT_SHAPE
from space.model.template import PACKAGES_PROFILE, STOCK_NAMESPACE

OnLog = Callable[[str], object]

# The templates that this event loop has built or pulled, by a digest of the inputs.
_made: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[str, str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Image:
    info: TemplateInfo
    template: str | None = None
    imported: str | None = None
    """One of these two is set, for `create`."""

    def argv(self, service: ServiceSpec) -> list[str]:
        """What the service runs. As in Docker, a new entrypoint also drops the image's CMD."""
        if service.entrypoint is not None:
            return [*service.entrypoint, *(service.command or ())]
        return [*self.info.entrypoint, *(self.info.cmd if service.command is None else service.command)]


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:16]


class Images:
    def __init__(self, client: AsyncClient, options: Options, on_log: OnLog, is_forced: bool) -> None:
        self._client = client
        self._options = options
        self._on_log = on_log
        self._is_forced = is_forced

    async def of(self, service: ServiceSpec, *, needs_template: bool) -> Image:
        image = await self._find(service, needs_template)
        try:
            check_platform(
                service.platform or "", "arm64" if image.info.architecture == "aarch64" else "amd64"
            )
        except InvalidRequest as error:
            raise InvalidRequest(f"services.{service.name}.platform: {error.message}") from None
        return image

    async def _find(self, service: ServiceSpec, needs_template: bool) -> Image:
        if service.build:
            return await self._build(service.build)
        assert service.image
        if service.image.startswith(STOCK_NAMESPACE):
            return await self._template(service.image.removeprefix(STOCK_NAMESPACE))
        if needs_template:
            return await self._pull(service.image, service.pull)
        return await self._import(service.image, service.pull)

    async def _template(self, name: str) -> Image:
        if not (info := await self._client.templates.get(name)).digest:  # A stock one, not yet built.
            sandbox = await self._client.create(
                name, runtime=self._options.runtime, on_build_log=self._on_log
            )
            await sandbox.delete()
            info = await self._client.templates.get(name)
        return Image(info, template=f"{info.name}@{info.digest}")

    async def _import(self, image: str, pull: str) -> Image:
        async def work() -> str:
            if pull == "never":
                await (await self._client.create(image=image, pull="never")).delete()
            [found] = await self._client.templates.import_images(
                [image],
                pull="always" if pull == "always" or self._is_forced else "missing",
                logins=await asyncio.to_thread(logins_for, [image]),
                on_change=lambda change: change.state == "importing" and self._on_log(f"Importing {image}"),
            )
            if not found.template or found.error:
                raise OperationFailed(f"cannot import {image}: {found.error}")
            return found.template

        return Image((await self._once(digest_of("import", image, pull), work)), imported=image)

    async def _pull(self, image: str, pull: str) -> Image:
        """Makes a named template, since a build cannot copy from an imported image."""
        name = f"task-image-{digest_of(image)}"

        async def work() -> str:
            if pull != "always" and not self._is_forced:
                with suppress(NotFound):
                    return f"{name}@{(await self._client.templates.get(name)).digest}"
            if pull == "never":
                raise InvalidRequest(f"{image} has not been pulled for Compose, and its pull_policy is never")
            logins = await asyncio.to_thread(logins_for, [image])
            digest = await self._client.templates.pull(
                name, image, start_command=[], logins=logins, on_log=self._on_log
            )
            return f"{name}@{digest}"

        info = await self._once(digest_of("pull", name, pull), work)
        return Image(info, template=f"{name}@{info.digest}")

    async def _build(self, build: Build) -> Image:
        """The server's cache decides which steps must run, so each process asks it once."""
        label = re.sub(r"[^a-z0-9]+", "-", build.context.name.lower())[:40].strip("-")
        name = f"task-{label}-{digest_of(replace(build, no_cache=False))}"
        text = read_dockerfile(build.context, build.dockerfile)[1]
        # The option can only add to a build's disk, which must hold the image.
        disk_mib = self._options.disk_mib or 0

        async def work() -> str:
            digest = await self._client.templates.build(
                name,
                build.context,
                dockerfile=build.dockerfile,
                args=build.args,
                target=build.target,
                platform=build.platform,
                start_command=[],  # It must wait for a sandbox's variables and network.
                network_policy=await self._build_policy(),
                logins=await asyncio.to_thread(logins_for, _images_in(text, build)),
                runtime=self._options.runtime,
                disk_mib=disk_mib if disk_mib > DEFAULT_SHAPE.disk_mib else None,
                no_cache=build.no_cache or self._is_forced,
                on_log=self._on_log,
            )
            return f"{name}@{digest}"

        files = await asyncio.to_thread(_hash, pack_context(build.context, build.dockerfile))
        info = await self._once(digest_of("build", name, text, files), work)
        return Image(info, template=f"{name}@{info.digest}")

    async def _once(self, inputs: str, work: Callable[[], Any]) -> TemplateInfo:
        """Returns the template that `work` names, without repeating work that is done or under way."""
        made, key = _made.setdefault(asyncio.get_running_loop(), {}), f"{inputs} {self._is_forced}"

        async def find_or_make() -> TemplateInfo:
            if key in made:
                with suppress(NotFound):
                    return await self._client.templates.get(made[key])
            made[key] = await work()
            return await self._client.templates.get(made[key])

        return await shared(key, find_or_make)

    async def _build_policy(self) -> dict[str, Any] | None:
        given = self._options.build_network_policy
        if given is None or PACKAGES_PROFILE not in await self._client.egress_profiles():
            return given
        egress = given.get("egress") or policy()["egress"]
        profiles = list(dict.fromkeys([*egress.get("profiles", ()), PACKAGES_PROFILE]))
        return given | {"egress": egress | {"profiles": profiles}}


def _hash(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _images_in(text: str, build: Build) -> list[str]:
    """Only the server knows its architecture, so errors are left to it."""
    images = []
    for architecture in ("amd64", "arm64"):
        with suppress(InvalidRequest):
            images += dockerfile.parse(text, build.args, architecture, build.target).images
    return [name for name in images if not name.startswith(STOCK_NAMESPACE)]
