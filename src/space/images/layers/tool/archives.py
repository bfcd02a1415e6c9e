"""Finds the image in an OCI layout archive, or in what `docker save` wrote."""

import hashlib
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .headers import MemberType
from .limits import (
    MAX_DOCUMENT_BYTES,
    MAX_DOCUMENT_DEPTH,
    MAX_INDEX_DEPTH,
    MAX_LAYERS,
    MAX_MANIFESTS,
    BadArchive,
    Budget,
    format_size,
    quoted,
)
from .spans import FileSpan
from .tree import Tree

Document = dict[str, Any]

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")
_CONFIGS = ("application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json")
_NAMES = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_BASELINES = (None, "", "v1", "v8")


@dataclass(frozen=True)
class ArchivedLayer:
    content: FileSpan
    digest: str | None
    """The digest of the bytes as they are stored."""
    diff_id: str | None
    """The digest of the uncompressed tar, which is all that an old `docker save` gives."""


@dataclass(frozen=True)
class ArchivedImage:
    config: Document
    layers: list[ArchivedLayer]


def image_in(tree: Tree, architecture: str) -> ArchivedImage | None:
    """Returns the image in an archive, or None for a tar that is not an image archive."""
    if _file(tree, "oci-layout") and (index := _file(tree, "index.json")):
        # Docker leaves the index empty for an image that was saved by its id.
        if listed := _object(_parse(index, "index.json"), "index.json").get("manifests"):
            return _Layout(tree, architecture).image(_objects(listed, "index.json"))
        if not _docker_manifests(tree):
            raise BadArchive("the archive's index.json lists no image")
    if saved := _docker_manifests(tree):
        return _docker_image(tree, saved, architecture)
    if b"repositories" in tree.top and any(
        b"layer.tar" in (node.children or ()) for node in tree.top.values()
    ):
        raise BadArchive("the archive has no valid manifest.json; save it again with Docker 1.10 or later")
    return None


def verify(content: FileSpan, digest: str) -> None:
    algorithm, _, expected = _digest(digest).partition(":")
    actual = hashlib.new(algorithm)
    for chunk in content.chunks():
        actual.update(chunk)
    if actual.hexdigest() != expected:
        raise BadArchive(f"the content does not match its digest {digest}")


class _Layout:
    def __init__(self, tree: Tree, architecture: str) -> None:
        self._tree = tree
        self._architecture = architecture
        self._other_platforms: set[str] = set()
        self._manifests = Budget(
            MAX_MANIFESTS, f"the archive has over the limit of {MAX_MANIFESTS} manifests"
        )

    def image(self, listed: list[Document]) -> ArchivedImage:
        listed = [entry for entry in listed if not _is_attestation(entry)]
        # Entries are one image if they are tags of one manifest, or its platforms under one name.
        distinct = {_digest(entry.get("digest")): entry for entry in listed}
        names = {digest: _name(entry) for digest, entry in distinct.items()}
        platforms = {json.dumps(entry.get("platform"), sort_keys=True) for entry in distinct.values()}
        if len(set(names.values())) > 1 or len(platforms) < len(distinct):
            raise _several_images([name or digest for digest, name in names.items()])
        if image := self._first(list(distinct.values()), 0):
            return image
        raise _no_matching_image(self._other_platforms, self._architecture)

    def _first(self, listed: list[Document], depth: int) -> ArchivedImage | None:
        if depth > MAX_INDEX_DEPTH:
            raise BadArchive(f"the archive's indexes nest deeper than the limit of {MAX_INDEX_DEPTH}")
        for entry in sorted(
            listed, key=lambda entry: _part(entry, "platform").get("variant") not in _BASELINES
        ):
            if _is_attestation(entry) or not self._matches_platform(_part(entry, "platform")):
                continue
            self._manifests.spend()
            manifest = self._document(entry)
            if "manifests" in manifest:
                image = self._first(_objects(manifest["manifests"], "an index"), depth + 1)
            else:
                image = self._image(manifest)
            if image:
                return image
        return None

    def _image(self, manifest: Document) -> ArchivedImage | None:
        described = _object(manifest.get("config"), "a manifest")
        if described.get("mediaType", _CONFIGS[0]) not in _CONFIGS:
            return None
        if not self._matches_platform(config := self._document(described)):
            return None
        layers = _check_layer_count(_objects(manifest.get("layers") or [], "a manifest"))
        return ArchivedImage(
            config, [ArchivedLayer(self._blob(layer), layer["digest"], None) for layer in layers]
        )

    def _matches_platform(self, platform: Document) -> bool:
        if other := _other_platform(platform, self._architecture):
            self._other_platforms.add(other)
        return not other

    def _blob(self, descriptor: Document) -> FileSpan:
        return _require_file(self._tree, "blobs/" + _digest(descriptor.get("digest")).replace(":", "/"))

    def _document(self, descriptor: Document) -> Document:
        blob = self._blob(descriptor)
        return _object(_parse(blob, descriptor["digest"], descriptor["digest"]), descriptor["digest"])


def _docker_manifests(tree: Tree) -> list[Document]:
    """Returns the entries of `docker save`'s manifest.json. A root filesystem may have an unrelated one."""
    with suppress(BadArchive):
        listed = _objects(_parse(_require_file(tree, "manifest.json"), "manifest.json"), "manifest.json")
        if all(isinstance(entry.get("Config"), str) and "Layers" in entry for entry in listed):
            return listed
    return []


def _docker_image(tree: Tree, saved: list[Document], architecture: str) -> ArchivedImage:
    if len({entry["Config"] for entry in saved}) > 1:
        tags = [(entry.get("RepoTags"), entry["Config"]) for entry in saved]
        raise _several_images(
            [str(names[0]) if isinstance(names, list) and names else config for names, config in tags]
        )
    path, paths = saved[0]["Config"], saved[0]["Layers"] or []
    named = re.search(r"(?:^|sha256[:/])([0-9a-f]{64})(?:\.json)?$", path)
    config = _object(_parse(_require_file(tree, path), path, f"sha256:{named[1]}" if named else None), path)
    if other := _other_platform(config, architecture):
        raise _no_matching_image({other}, architecture)
    diff_ids = _part(config, "rootfs").get("diff_ids") or []
    if not isinstance(paths, list) or not isinstance(diff_ids, list) or len(paths) != len(diff_ids):
        raise BadArchive("the archive's manifest.json and the image's configuration list different layers")
    pairs = zip(_check_layer_count(paths), diff_ids, strict=True)
    return ArchivedImage(
        config,
        [ArchivedLayer(_require_file(tree, str(path)), None, _digest(diff_id)) for path, diff_id in pairs],
    )


def _is_attestation(entry: Document) -> bool:
    return (
        _part(entry, "annotations").get("vnd.docker.reference.type") == "attestation-manifest"
        or _part(entry, "platform").get("os") == "unknown"
        or entry.get("artifactType", _CONFIGS[0]) not in _CONFIGS
    )


def _name(entry: Document) -> str:
    annotations = _part(entry, "annotations")
    return next((str(annotations[key]) for key in _NAMES if key in annotations), "")


def _other_platform(platform: Document, architecture: str) -> str | None:
    found = f"{platform.get('os') or 'linux'}/{platform.get('architecture') or architecture}"
    return None if found == f"linux/{architecture}" else found


def _several_images(names: list[str]) -> BadArchive:
    return BadArchive(
        f"the archive holds several images ({', '.join(map(quoted, names[:8]))}); save only one"
    )


def _no_matching_image(platforms: set[str], architecture: str) -> BadArchive:
    others = f", only for {', '.join(map(quoted, sorted(platforms)[:8]))}" if platforms else ""
    return BadArchive(f"the archive has no image for linux/{architecture}{others}")


def _check_layer_count(layers: list[Any]) -> list[Any]:
    if len(layers) > MAX_LAYERS:
        raise BadArchive(f"the image has {len(layers)} layers; the limit is {MAX_LAYERS}")
    return layers


def _file(tree: Tree, path: str) -> FileSpan | None:
    found = tree.find(path.encode(errors="replace"))
    return found.node.content if found and found.node.kind is MemberType.FILE else None


def _require_file(tree: Tree, path: str) -> FileSpan:
    if (content := _file(tree, path)) is None:
        raise BadArchive(f"the archive lacks {quoted(path)}")
    return content


def _parse(content: FileSpan, name: str, digest: str | None = None) -> object:
    if content.size > MAX_DOCUMENT_BYTES:
        raise BadArchive(f"{quoted(name)} is larger than the limit of {format_size(MAX_DOCUMENT_BYTES)}")
    if digest:
        verify(content, digest)
    with suppress(ValueError, RecursionError):
        _check(value := json.loads(content.read(0, content.size)), 0)
        return value
    raise BadArchive(f"{quoted(name)} is not valid JSON, or nests deeper than {MAX_DOCUMENT_DEPTH}")


def _check(value: object, depth: int) -> None:
    """Rejects JSON that Python's parser accepts and stricter ones further on would not."""
    if depth > MAX_DOCUMENT_DEPTH or (isinstance(value, int | float) and not -math.inf < value < math.inf):
        raise ValueError
    if isinstance(value, str):
        value.encode()
    elif isinstance(value, list | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check(item, depth + 1)


def _digest(value: object) -> str:
    if not isinstance(value, str) or not _DIGEST.fullmatch(value):
        raise BadArchive(f"{quoted(value)} is not a SHA-256 or SHA-512 digest")
    return value


def _object(value: object, name: str) -> Document:
    if not isinstance(value, dict):
        raise BadArchive(f"{name[:200]} in the archive is malformed")
    return value


def _objects(value: object, name: str) -> list[Document]:
    if not isinstance(value, list):
        raise BadArchive(f"{name} in the archive is malformed")
    return [_object(item, name) for item in value]


def _part(document: Document, key: str) -> Document:
    return _object(document.get(key) or {}, f"the field {key}")
