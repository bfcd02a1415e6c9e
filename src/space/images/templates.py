"""Templates on disk: `<digest>/manifest.json` and `<digest>/rootfs.tar`."""

import dataclasses
import shlex
from contextlib import suppress
from pathlib import Path

from space.linux import files
from space.linux.commands import run
from space.linux.jail import Jail
from space.model.digests import canonical, digest_of, hex_of
from space.model.errors import HostError, NotFound
from space.model.template import Manifest

_FILES = ("manifest.json", "rootfs.tar")


class TemplateStore:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def add(self, manifest: Manifest, rootfs: Path) -> str:
        document = dataclasses.asdict(manifest)
        if not manifest.onbuild:  # The stored format has it only where there is one.
            del document["onbuild"]
        digest = digest_of(document)
        if not self.has(digest):
            with files.building(self._path(digest)) as partial:
                partial.mkdir()
                twin = self.with_rootfs(manifest.rootfs)
                files.link_or_copy(self.rootfs(twin) if twin else rootfs, partial / "rootfs.tar")
                (partial / "manifest.json").write_bytes(canonical(document))
        return digest

    def add_from(self, digest: str, directory: Path) -> None:
        """Adds a template from the two files in `directory`, after checking their digests."""
        if files.digest_file(directory / "manifest.json") != digest:
            raise HostError(f"manifest.json of template {digest} does not match its digest")
        manifest = files.read_record(directory / "manifest.json", Manifest)
        if files.digest_file(directory / "rootfs.tar") != manifest.rootfs:
            raise HostError(f"rootfs.tar of template {digest} does not match its digest")
        with files.building(self._path(digest)) as partial:
            partial.mkdir()
            for name in _FILES:
                files.link_or_copy(directory / name, partial / name)

    def contents(self, digest: str) -> dict[str, Path]:
        self._checked(digest, "rootfs.tar", self.manifest(digest).rootfs)
        return {name: self._path(digest) / name for name in _FILES}

    def rootfs(self, digest: str) -> Path:
        return self._path(digest) / "rootfs.tar"

    def with_rootfs(self, rootfs: str) -> str | None:
        """Returns any template that has this root filesystem, and so can share it."""
        for path in self._directory.glob("[!.]*/manifest.json"):
            with suppress(OSError, HostError):
                if files.read_record(path, Manifest).rootfs == rootfs:
                    return f"sha256:{path.parent.name}"
        return None

    def remove(self, digest: str) -> None:
        # Renamed first, so that an interruption leaves no half of it under its own name.
        files.remove(trash := self._directory / ".removed")
        files.remove(self._path(digest).rename(trash))

    def has(self, digest: str) -> bool:
        return self._path(digest).exists()

    def manifest(self, digest: str) -> Manifest:
        if not self.has(digest):
            raise NotFound(f"this worker has no template {digest}")
        return files.read_record(self._checked(digest, "manifest.json", digest), Manifest)

    def unpack(self, digest: str, target: Path) -> None:
        rootfs = self._checked(digest, "rootfs.tar", self.manifest(digest).rootfs)
        target.mkdir()
        # Whatever the archive's paths and links say, `target` is all that tar can write to.
        jail = Jail().host_programs().own_processes().options("--unshare-net")
        jail.read(rootfs, "/rootfs.tar").write(target, "/tree")
        tar = shlex.split(
            "tar --extract --file=/rootfs.tar --directory=/tree --numeric-owner --same-permissions "
            "--xattrs --xattrs-include=user.* --xattrs-include=security.capability "
            "--anchored --exclude=./dev/* --exclude=dev/*"
        )
        run(jail.command(tar), timeout_s=1800, name="tar")

    def _path(self, digest: str) -> Path:
        return self._directory / hex_of(digest)

    def _checked(self, digest: str, name: str, expected: str) -> Path:
        path = self._path(digest) / name
        if files.digest_file(path) != expected:
            raise HostError(
                f"{name} of template {digest} does not match its digest",
                hint=f"Remove {path.parent} and run `space setup --refresh`.",
            )
        return path
