"""Builds the kernel, initramfs and system images from which a runtime assembles its environments."""

import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from space.guest import protocol
from space.images import kernel, ssh, system
from space.images.artifacts import Artifacts
from space.images.cache import ArtifactCache, Progress, source_digest, stamp
from space.images.debian import Debian, debian_architecture
from space.images.erofs import make_erofs, make_system_tar
from space.model.errors import HostError
from space.settings import Settings

IMAGES_SOURCE = Path(__file__).parent


class ImageBuilder:
    def __init__(self, settings: Settings, progress: Progress) -> None:
        mirror = settings.debian_mirror
        self.settings = settings
        self.progress = progress
        self.notes: list[str] = []
        """Messages for the operator about the choices that were made."""
        self.cache = ArtifactCache(settings.cache_dir, progress)
        self.debian = Debian(self.cache, mirror.get_secret_value() if mirror else None)
        self.artifacts = Artifacts(settings.installation.artifacts_dir)

    @cached_property
    def guest_packages(self) -> Path:
        packages = [
            f"linux-image-cloud-{debian_architecture()}",
            "busybox-static",
            "python3-minimal",
            "libpython3-stdlib",
            *ssh.PACKAGES,
        ]
        return self.debian.unpacked("the guest's kernel and system", packages)

    @cached_property
    def kernel(self) -> str:
        """The digest of the kernel's artifact. The next four properties are such digests too."""
        if image := self.settings.guest_kernel:
            return self.artifacts.add(self._derive_from_files("kernel", image, kernel.build_kernel))
        return self.artifacts.add(self.derive("kernel", self.guest_packages, _build_debians_kernel))

    @cached_property
    def initramfs(self) -> str:
        packages = self.guest_packages

        def build(target: Path) -> None:
            kernel.build_initramfs(packages / "usr/bin/busybox", self._modules, target)

        inputs = [packages.name, self._modules_stamp, source_digest(IMAGES_SOURCE, protocol.__file__)]
        return self.artifacts.add(self.cache.get("initramfs", inputs, "Building the initramfs", build))

    @cached_property
    def system_erofs(self) -> str:
        return self.artifacts.add(self.derive("system-erofs", self._system, make_erofs))

    @cached_property
    def system_tar(self) -> str:
        return self.artifacts.add(self.derive("system-tar", self._system, make_system_tar))

    @cached_property
    def system_image(self) -> str:
        def build(target: Path) -> None:
            system.build_system_image(self._system, self._modules, target)

        inputs = [self._system.name, self._modules_stamp]
        return self.artifacts.add(self.cache.get("system-image", inputs, "Building the system-image", build))

    def derive(
        self, name: str, origin: Path, build: Callable[[Path, Path], None], *sources: Path | str
    ) -> Path:
        """Caches the result of `build(origin, target)` until `origin` or the building code changes."""
        inputs = [origin.name, source_digest(IMAGES_SOURCE, build.__code__.co_filename, *sources)]
        return self.cache.get(name, inputs, f"Building the {name}", lambda target: build(origin, target))

    def copied(self, name: str, directory: Path, name_for: Callable[[str], str | None]) -> Path:
        """Copies the programs in an operator's directory that `name_for` gives a name."""

        def build(origin: Path, target: Path) -> None:
            target.mkdir()
            for path in sorted([*origin.glob("*"), *origin.glob("*/*")]):
                if path.is_file() and (kept_as := name_for(path.relative_to(origin).as_posix())):
                    (target / kept_as).parent.mkdir(exist_ok=True)
                    shutil.copyfile(path, target / kept_as)
                    (target / kept_as).chmod(0o755)

        return self._derive_from_files(name, directory, build)

    def _derive_from_files(self, name: str, origin: Path, build: Callable[[Path, Path], None]) -> Path:
        if not origin.exists():
            raise HostError(f"{origin} does not exist")
        inputs = [stamp(origin), source_digest(IMAGES_SOURCE)]
        return self.cache.get(name, inputs, f"Preparing the {name}", lambda target: build(origin, target))

    @property
    def _modules(self) -> Path | None:
        if self.settings.guest_kernel:
            return self.settings.guest_kernel_modules
        return self.guest_packages / "usr/lib/modules"

    @cached_property
    def _modules_stamp(self) -> object:
        """Only the operator's files are stamped: a copy of the cache has other paths and times."""
        return self.settings.guest_kernel and [self._modules and stamp(self._modules)]

    @cached_property
    def _system(self) -> Path:
        return self.derive("system", self.guest_packages, system.build_system, system.AGENT_SOURCE)


def _build_debians_kernel(packages: Path, target: Path) -> None:
    kernel.build_kernel(next(packages.glob("boot/vmlinuz-*")), target)
