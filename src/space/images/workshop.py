"""What set-up lends a runtime so that it can assemble its environments."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from space.guest import protocol
from space.images import kernel, system
from space.images.artifacts import Artifacts
from space.images.cache import Cache, Progress, source_digest
from space.images.debian import Debian, debian_architecture
from space.settings import Settings

IMAGES_SOURCE = Path(__file__).parent


class Workshop:
    def __init__(self, settings: Settings, progress: Progress) -> None:
        mirror = settings.debian_mirror
        self.settings = settings
        self.cache = Cache(settings.cache_dir, progress)
        self.debian = Debian(self.cache, mirror.get_secret_value() if mirror else None)
        self.artifacts = Artifacts(settings.installation.artifacts_dir)

    @cached_property
    def guest_packages(self) -> Path:
        packages = [
            f"linux-image-cloud-{debian_architecture()}",
            "busybox-static",
            "python3-minimal",
            "libpython3-stdlib",
        ]
        return self.debian.unpacked("the guest's kernel and system", packages)

    @cached_property
    def kernel(self) -> str:
        """An artifact's digest, as are the next three."""
        return self.artifacts.add(self.derive("kernel", self.guest_packages, kernel.build_kernel))

    @cached_property
    def initramfs(self) -> str:
        built = self.derive("initramfs", self.guest_packages, kernel.build_initramfs, protocol.__file__)
        return self.artifacts.add(built)

    @cached_property
    def system_tree(self) -> str:
        return self.artifacts.add(self._system)

    @cached_property
    def system_image(self) -> str:
        return self.artifacts.add(self.derive("system-image", self._system, system.build_system_image))

    def derive(
        self, name: str, origin: Path, build: Callable[[Path, Path], None], *sources: Path | str
    ) -> Path:
        """`build(origin, target)`, run again when that cache entry or the building code changes."""
        inputs = [origin.name, source_digest(IMAGES_SOURCE, build.__code__.co_filename, *sources)]
        return self.cache.get(name, inputs, f"Building the {name}", lambda target: build(origin, target))

    @cached_property
    def _system(self) -> Path:
        return self.derive("system", self.guest_packages, system.build_system, system.AGENT_SOURCE)
