"""Templates on disk: `<digest>/manifest.json`, and a tar for each layer.

Templates that have a layer in common have hard links to one file, so it lasts as long as any of them.
"""

import dataclasses
import os
import shlex
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from space.images.layers.tool.limits import MAX_TEMPLATE_LAYERS
from space.linux import files
from space.linux.commands import run
from space.linux.jail import Jail
from space.model.digests import canonical, digest_of_bytes, hex_of
from space.model.errors import HostError, NotFound
from space.model.template import Manifest

MANIFEST = "manifest.json"
_TRASH = ".removed"


class LayerGone(NotFound):
    pass


class TemplateStore:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._stacks: dict[str, list[str]] = {}
        self._adding: dict[str, threading.Lock] = {}

    def add(self, manifest: Manifest, *tars: Path) -> str:
        """Takes the tar of each layer, lowest first."""
        document = dataclasses.asdict(manifest)
        for name in ("onbuild", "layers"):  # The stored format has them only where there is one.
            if not document[name]:
                del document[name]
        return self._add(canonical(document), manifest, dict(zip(manifest.stack, tars, strict=True)))

    def add_from(self, digest: str, directory: Path) -> None:
        """Adds a template from a copy of its files, after checking their digests.

        A layer that the copy lacks is taken from another template. If none has it, that is `LayerGone`.
        """
        manifest, tars = read_template(digest, directory), {}
        for name, layer in tar_names(manifest).items():
            if (path := directory / name).exists():
                tars[layer] = _checked(path, layer)
        self._add((directory / MANIFEST).read_bytes(), manifest, tars)

    def directory(self, digest: str) -> Path:
        return self._directory / hex_of(digest)

    def tars(self, digest: str) -> list[Path]:
        return [self.directory(digest) / name for name in tar_names(self.manifest(digest))]

    def checked_tar(self, digest: str, layer: str) -> Path:
        return _checked(self.tars(digest)[self.manifest(digest).stack.index(layer)], layer)

    def stacks(self) -> dict[str, list[str]]:
        """Returns each template's layers. It reads only the manifests that are new to it."""
        known, stacks = self._stacks, {}
        for name in os.listdir(self._directory) if self._directory.exists() else ():  # noqa: PTH208 - Faster.
            with suppress(OSError, HostError, NotFound):
                if not name.startswith("."):
                    digest = f"sha256:{name}"
                    stacks[digest] = known.get(digest) or self.manifest(digest).stack
        self._stacks = stacks
        return stacks

    def find_layer(self, layer: str) -> Path | None:
        for digest, stack in self.stacks().items():
            if layer in stack and (path := self.directory(digest) / _tar_name(stack.index(layer))).exists():
                return path
        return None

    def remove(self, digest: str) -> None:
        self._remove(self.directory(digest))

    def remove_unfinished(self) -> None:
        """Removes what a crash left, whose links would keep layers on the disk for good."""
        files.remove(self._directory / _TRASH)
        for path in list(self._directory.glob(".*.partial")):
            self._remove(path)

    def has(self, digest: str) -> bool:
        return self.directory(digest).exists()

    def manifest(self, digest: str) -> Manifest:
        if not self.has(digest):
            raise NotFound(f"this worker has no template {digest}")
        return read_template(digest, self.directory(digest))

    def unpack(self, digest: str, layer: str, target: Path) -> None:
        """Extracts one of the template's layers, over what `target` has."""
        tar = self.checked_tar(digest, layer)
        target.mkdir(exist_ok=True)
        # Whatever the archive's paths and links say, `target` is all that tar can write to.
        jail = Jail().host_programs().own_processes().options("--unshare-net")
        jail.read(tar, "/layer.tar").write(target, "/tree")
        # No trusted.* attribute: with those, a layer could give orders to overlayfs.
        argv = shlex.split(
            "tar --extract --file=/layer.tar --directory=/tree --numeric-owner --same-permissions "
            "--xattrs --xattrs-include=user.* --xattrs-include=security.capability "
            "--anchored --exclude=./dev/* --exclude=dev/*"
        )
        run(jail.command(argv), timeout_s=1800, name="tar")

    def _add(self, document: bytes, manifest: Manifest, tars: Mapping[str, Path]) -> str:
        # A build and a fetch of one template would each remove the other's unfinished directory.
        with self._adding.setdefault(digest := digest_of_bytes(document), threading.Lock()):
            if not self.has(digest):
                with files.building(self.directory(digest), sync_with=_sync_files) as partial:
                    partial.mkdir()
                    for name, layer in tar_names(manifest).items():
                        self._link(layer, tars.get(layer), partial / name)
                    (partial / MANIFEST).write_bytes(document)
        return digest

    def _remove(self, path: Path) -> None:
        # Renamed first, so that an interruption leaves no half of it under its own name.
        files.remove(trash := self._directory / _TRASH)
        files.remove(path.rename(trash))

    def _link(self, layer: str, given: Path | None, target: Path) -> None:
        while shared := self.find_layer(layer):
            try:
                return files.link_or_copy(shared, target)
            except FileNotFoundError:
                if shared.exists():  # Or else its template has just been removed.
                    raise
        if not given:
            raise LayerGone(f"this worker has no layer {layer}")
        return files.link_or_copy(given, target)


def tar_names(manifest: Manifest) -> dict[str, str]:
    """Maps the name of each of a template's tars to its digest, lowest first."""
    return {_tar_name(index): layer for index, layer in enumerate(manifest.stack)}


def read_template(digest: str, directory: Path) -> Manifest:
    manifest = files.read_record(_checked(directory / MANIFEST, digest), Manifest)
    if len(manifest.stack) > MAX_TEMPLATE_LAYERS:
        raise HostError(f"template {digest} has more layers than the limit of {MAX_TEMPLATE_LAYERS}")
    return manifest


def _tar_name(index: int) -> str:
    return f"layer-{index}.tar" if index else "rootfs.tar"


def _checked(path: Path, digest: str) -> Path:
    if files.digest_file(path) != digest:
        raise HostError(
            f"{path.name} of template sha256:{path.parent.name} does not match its digest",
            hint=f"Remove {path.parent}, and any template with a hard link to that file, "
            "and run `space setup --refresh`.",
        )
    return path


def _sync_files(directory: Path) -> None:
    """One by one, since syncing the filesystem would wait for all that sandboxes have written."""
    for path in (*directory.iterdir(), directory):
        files.sync(path)
