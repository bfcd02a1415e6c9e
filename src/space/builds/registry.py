"""Pulls an image from an OCI distribution registry."""

import hashlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from space.builds.http_client import AllowedAddresses, Transient, body
from space.builds.registry_endpoint import RegistryEndpoint
from space.model.digests import DIGEST_PATTERN, canonical, digest_of_bytes
from space.model.errors import FailedPrecondition, InvalidRequest
from space.model.images import ImageName
from space.model.limits import MAX_DISK_MIB, MIB
from space.model.text import printable

__all__ = ["AllowedAddresses", "Registry", "RemoteImage", "RemoteLayer"]

MAX_DOCUMENT_BYTES = 4 * MIB  # What the specification asks a registry to accept.
MAX_LAYERS = 256
MAX_LAYER_BYTES = MAX_DISK_MIB * MIB
MAX_INDEX_DEPTH = 4
MAX_INDEX_ENTRIES = 1024
PROGRESS_BYTES = MIB

_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_CONFIGS = (
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
    "application/octet-stream",  # In images that old releases of Docker pushed.
)
_BASELINES = ("", "v1", "v8")
_ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}
_BROKEN = "the registry's copy is broken, so push the image again or use another tag"
_OBJECT = TypeAdapter(dict[str, Any])


@dataclass(frozen=True)
class RemoteLayer:
    digest: str
    size: int


@dataclass(frozen=True)
class RemoteImage:
    digest: str
    """Of the manifest for the one platform, not of an index."""
    config: dict[str, Any]
    layers: list[RemoteLayer]


class _Platform(BaseModel):
    os: str = ""
    architecture: str = ""
    variant: str = ""

    def __str__(self) -> str:
        return _platform(self.os, self.architecture)


def _platform(system: object, architecture: object) -> str:
    return printable(f"{system}/{_ARCHITECTURES.get(str(architecture), architecture)}", 40)


class _Descriptor(BaseModel):
    """It omits `urls`, so a foreign layer is requested from the registry like any other."""

    digest: str = Field(pattern=DIGEST_PATTERN)
    size: int = Field(ge=0, le=MAX_LAYER_BYTES)
    media_type: str = Field("", alias="mediaType")
    platform: _Platform | None = None


class _Manifest(BaseModel):
    """An image manifest or an index."""

    version: int = Field(alias="schemaVersion")
    manifests: list[_Descriptor] | None = Field(None, max_length=MAX_INDEX_ENTRIES)
    config: _Descriptor | None = None
    layers: list[_Descriptor] | None = Field(None, max_length=MAX_LAYERS)


class Registry:
    def __init__(self, name: ImageName, allowed: AllowedAddresses, login: tuple[str, str] | None) -> None:
        self._name = name
        self._endpoint = RegistryEndpoint(name, allowed, login)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._endpoint.close()

    async def image(self, architecture: str) -> RemoteImage:
        wanted = f"linux/{architecture}"
        digest, manifest = await self._manifest(self._name.digest)
        for _ in range(MAX_INDEX_DEPTH):
            if manifest.manifests is not None:
                digest, manifest = await self._manifest(self._choose(manifest.manifests, wanted))
        if manifest.manifests is not None:
            raise InvalidRequest(
                f"the indexes of {self._name} nest deeper than the limit of {MAX_INDEX_DEPTH}"
            )
        if manifest.config is None or manifest.config.media_type not in ("", *_CONFIGS):
            raise InvalidRequest(f"{self._name} is not a container image, but another kind of artifact")
        config = await self._config(manifest.config)
        found = _platform(config.get("os") or "linux", config.get("architecture") or architecture)
        if found != wanted:
            raise InvalidRequest(f"{self._name} is for {found}, not {wanted}; {_rebuild(wanted)}")
        return RemoteImage(
            digest, config, [RemoteLayer(layer.digest, layer.size) for layer in manifest.layers or ()]
        )

    async def blob(self, layer: RemoteLayer) -> AsyncIterator[bytes]:
        """Yields a layer's bytes, which are unverified until it ends without an error."""
        what = f"the layer {layer.digest} of {self._name}"
        size, digest = 0, hashlib.sha256()
        failures = size_at_failure = 0
        while True:
            try:
                async for chunk in self._blob_from(layer, size, what):
                    if (size := size + len(chunk)) > layer.size:
                        raise FailedPrecondition(
                            f"{what} is longer than its stated {layer.size} bytes; {_BROKEN}"
                        )
                    digest.update(chunk)
                    yield chunk
                if size == layer.size:
                    break
                raise Transient(f"{what} is shorter than its stated {layer.size} bytes")
            except Transient as fault:
                if size == layer.size:
                    break
                # A large layer on a poor link may break off often, and still arrive.
                failures = 1 if size - size_at_failure >= PROGRESS_BYTES else failures + 1
                size_at_failure = size
                await self._endpoint.back_off(fault, failures)
        if f"sha256:{digest.hexdigest()}" != layer.digest:
            raise FailedPrecondition(f"{what} does not match its digest; {_BROKEN}")

    async def _blob_from(self, layer: RemoteLayer, offset: int, what: str) -> AsyncIterator[bytes]:
        headers = {"Range": f"bytes={offset}-"} if offset else {}
        async with self._endpoint.get(f"blobs/{layer.digest}", what, headers) as response:
            unwanted = 0 if response.status_code == 206 else offset  # A registry may ignore a range.
            async for chunk in body(response, str(self._endpoint)):
                if len(chunk) > unwanted:
                    yield chunk[unwanted:]
                unwanted = max(unwanted - len(chunk), 0)

    def _choose(self, listed: list[_Descriptor], wanted: str) -> str:
        """Returns the digest for the platform. Of several variants, it takes the most basic."""
        matching = [
            ("" if entry.platform.variant in _BASELINES else entry.platform.variant, position, entry.digest)
            for position, entry in enumerate(listed)
            if entry.platform and str(entry.platform) == wanted
        ]
        if matching:
            return min(matching)[-1]
        if unmarked := [entry.digest for entry in listed if entry.platform is None]:
            return unmarked[0]
        others = sorted({str(entry.platform) for entry in listed} - {"unknown/unknown"})  # Attestations.
        has = ", ".join(others[:16]) or "none"
        raise InvalidRequest(f"{self._name} has no image for {wanted} (it has {has}); {_rebuild(wanted)}")

    async def _manifest(self, digest: str | None) -> tuple[str, _Manifest]:
        what = f"the manifest of {self._name}"
        data, headers = await self._endpoint.document(
            f"manifests/{digest or self._name.tag}",
            f"the image {self._name}",
            {"Accept": ", ".join(_MANIFESTS)},
            MAX_DOCUMENT_BYTES,
        )
        try:
            manifest = _Manifest.model_validate_json(data)
        except ValidationError as invalid:
            first = invalid.errors()[0]
            problem = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
            raise InvalidRequest(f"{what} is malformed: {printable(problem)}") from None
        if manifest.version != 2:
            raise InvalidRequest(f"{what} is not of schema 2; push the image again with a current tool")
        actual = digest_of_bytes(data)
        expected = digest or headers.get("Docker-Content-Digest", "")
        if expected.startswith("sha256:") and actual != expected:
            raise InvalidRequest(f"{what} does not match its digest; {_BROKEN}")
        return actual, manifest

    async def _config(self, descriptor: _Descriptor) -> dict[str, Any]:
        what = f"the configuration of {self._name}"
        data, _ = await self._endpoint.document(f"blobs/{descriptor.digest}", what, {}, MAX_DOCUMENT_BYTES)
        if digest_of_bytes(data) != descriptor.digest:
            raise InvalidRequest(f"{what} does not match its digest; {_BROKEN}")
        try:
            canonical(config := _OBJECT.validate_json(data))  # Which refuses NaN.
        except ValueError:
            raise InvalidRequest(f"{what} is not a JSON object") from None
        return config


def _rebuild(platform: str) -> str:
    return f"use another tag, or build the image with --platform {platform}"
