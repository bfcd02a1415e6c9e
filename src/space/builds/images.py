"""Container images as the roots of templates."""

import dataclasses
from contextlib import suppress
from typing import Annotated, Any

import httpx
from pydantic import BaseModel, Field, ValidationError

from space.builds import layer_cache
from space.builds.http_client import AllowedAddresses
from space.builds.registry import Registry, RemoteLayer
from space.builds.workspace import BuildWorkspace, StageRoot
from space.control.records.builds import CachedStep
from space.model import limits
from space.model.digests import digest_of, hex_of
from space.model.dockerfile import ImageConfig
from space.model.errors import FailedPrecondition, Forbidden, InvalidRequest, OperationFailed, SpaceError
from space.model.images import DOCKER_HUB, ImageName, login_for, registry_of
from space.settings import Settings

_PULL_ERRORS = (FailedPrecondition, Forbidden, InvalidRequest)
_LOST = ("store_damaged", "key_missing")

Text = Annotated[str, Field(max_length=limits.MAX_ARGUMENT_BYTES, pattern=r"^[^\x00]*$")]
Texts = Annotated[list[Text], Field(max_length=limits.MAX_ENV_ENTRIES)]


class _BadImage(InvalidRequest):
    """The image itself is at fault, so no other host has a better copy."""


class _ImageConfig(BaseModel):
    User: Text | None = None
    WorkingDir: Text | None = None
    Env: Texts | None = None
    Shell: Texts | None = None
    Entrypoint: Texts | None = None
    Cmd: Texts | None = None
    OnBuild: Texts | None = None


class Images:
    def __init__(self, workspace: BuildWorkspace, settings: Settings, architecture: str) -> None:
        self._workspace = workspace
        self._settings = settings
        self._architecture = architecture

    async def pull(self, text: str) -> StageRoot:
        """Pulls from the first of Docker Hub's mirrors that has the whole image, or else its registry."""
        workspace, settings = self._workspace, self._settings
        name = ImageName.parse(text, settings.default_registry)
        logins = workspace.request.logins
        allowed = AllowedAddresses(
            workspace.services.egress.limits,
            settings.trusted_registries,
            settings.registry_aliases,
            settings.egress_ca_file,
            settings.proxies,
        )
        mirror_failure = ""
        for mirror in settings.registry_mirrors if name.registry == DOCKER_HUB else ():
            host, via_mirror = registry_of(mirror), dataclasses.replace(allowed, mirror=httpx.URL(mirror))
            try:
                return await self._pull(name, Registry(name, via_mirror, login_for(host, logins)))
            except _BadImage:
                raise
            except _PULL_ERRORS as error:
                workspace.log.note(f"  not from the mirror {host}: {error.message}")
                mirror_failure = f" (the mirror {host} failed too: {error.message.partition('; ')[0]})"
        try:
            return await self._pull(name, Registry(name, allowed, login_for(name.registry, logins)))
        except _PULL_ERRORS as error:
            if isinstance(error, InvalidRequest):  # The registry's own answer is final.
                mirror_failure = ""
            subject = "" if str(name) in error.message else f"cannot pull {name}: "
            raise SpaceError.from_json(
                error.to_json() | {"message": f"{subject}{error.message}{mirror_failure}"}
            ) from None

    async def _pull(self, name: ImageName, registry: Registry) -> StageRoot:
        workspace, settings = self._workspace, self._settings
        async with registry:
            image = await registry.image(self._architecture)
            workspace.log.note(f"  {name} is {image.digest}")
            config = _config_of(image.config)
            key = digest_of(["layers", digests := [layer.digest for layer in image.layers]])
            if (cached := await workspace.find_cached(key)) and cached.digest:
                workspace.log.note("  cached")
                return dataclasses.replace(await workspace.root(cached.digest), config=config)
            if sum(layer.size for layer in image.layers) > settings.max_template_mib * limits.MIB:
                raise _BadImage(f"{name} exceeds {settings.max_template_mib} MiB (max_template_mib)")
            async with layer_cache.longest_prefix(workspace, digests) as prefix:
                try:
                    root = await self._pull_above(prefix, image.layers, name, registry)
                except OperationFailed as error:
                    if not prefix.depth or error.details.get("reason") not in _LOST:
                        raise
                    workspace.log.note(f"  the layers of an earlier pull are lost: {error.message}")
                    root = await self._pull_above(layer_cache.NO_PREFIX, image.layers, name, registry)
        await workspace.cache(key, CachedStep(digest=root.digest))
        return dataclasses.replace(root, config=config)

    async def _pull_above(
        self, prefix: layer_cache.Prefix, layers: list[RemoteLayer], name: ImageName, registry: Registry
    ) -> StageRoot:
        workspace, steps = self._workspace, self._workspace.build_steps
        known = [layer.digest for layer in layers[: prefix.depth]]
        pulled: list[str] = []

        async def stack() -> StageRoot:
            try:
                built = await steps.stack(workspace.owner, pull, pulled, prefix.template, prefix.depth)
            except InvalidRequest as error:
                cure = "build and push the image again, or use another tag"
                raise _BadImage(f"cannot unpack {name}: {error.message}; {cure}") from None
            await layer_cache.remember(workspace, known + pulled, root := await workspace.keep(built))
            return root

        if known:
            workspace.log.note(f"  {len(known)} of its {len(layers)} layers are here already")
        async with steps.pulling(workspace.owner) as pull:
            for layer in layers[prefix.depth :]:
                if layer.digest not in pulled:
                    workspace.log.note(f"  pulling {hex_of(layer.digest)[:12]}, {layer.size / 1e6:.1f} MB")
                    try:
                        await pull.add(registry.blob(layer))
                    except _PULL_ERRORS:
                        if pulled:  # The next try begins above them.
                            with suppress(SpaceError):
                                await stack()
                        raise
                pulled.append(layer.digest)
            return await stack()

    async def unpack(self, upload: str) -> StageRoot:
        built = await self._workspace.build_steps.import_archive(self._workspace.owner, upload)
        return dataclasses.replace(
            await self._workspace.keep(built), config=_config_of(built.image_config or {})
        )


def _config_of(document: dict[str, Any]) -> ImageConfig:
    try:
        image = _ImageConfig.model_validate(document.get("config") or {})
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        raise InvalidRequest(
            f"the image's {''.join(map(str, problem['loc'][:1])) or 'config'}: {problem['msg']}"
        ) from None
    config = ImageConfig(
        user=image.User or "root",
        cwd="/" + image.WorkingDir.lstrip("/") if image.WorkingDir else None,
        env={name: value for name, _, value in (entry.partition("=") for entry in image.Env or ()) if name},
        shell=image.Shell or ImageConfig().shell,
        entrypoint=image.Entrypoint or [],
        cmd=image.Cmd or [],
        onbuild=image.OnBuild or [],
    )
    if len(str(config)) > limits.MAX_BUILD_COMMAND_BYTES:
        raise InvalidRequest(f"the image's config exceeds {limits.MAX_BUILD_COMMAND_BYTES} characters")
    return config
