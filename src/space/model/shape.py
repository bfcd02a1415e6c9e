"""The size of a sandbox."""

from dataclasses import dataclass, replace

from space.model.errors import InvalidRequest
from space.model.limits import MAX_DISK_MIB
from space.model.template import Manifest


@dataclass(frozen=True)
class Shape:
    vcpu: int
    memory_mib: int
    disk_mib: int
    volumes_mib: tuple[int, ...] = ()
    """The sizes of its volumes' working copies."""

    @property
    def storage_mib(self) -> int:
        return self.disk_mib + sum(self.volumes_mib)

    @property
    def filesystems_mib(self) -> list[tuple[int, int]]:
        """The offset and size of each filesystem on a disk image: the root's, then the volumes'."""
        return [
            (0, self.disk_mib),
            *((self.offset_mib(at), size) for at, size in enumerate(self.volumes_mib)),
        ]

    def offset_mib(self, volume: int) -> int:
        """Returns a volume's offset on a disk image, where the working copies follow the root filesystem."""
        return self.disk_mib + sum(self.volumes_mib[:volume])


@dataclass(frozen=True)
class ResourceRequest:
    """The sizes that a caller gave. The template supplies the rest."""

    vcpu: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None

    def encode(self) -> dict[str, int]:
        return {name: size for name, size in vars(self).items() if size is not None}

    def applied_to(self, shape: Shape) -> Shape:
        """A disk keeps its size."""
        return replace(shape, vcpu=self.vcpu or shape.vcpu, memory_mib=self.memory_mib or shape.memory_mib)


DEFAULT_SHAPE = Shape(vcpu=1, memory_mib=512, disk_mib=10_240)
_SPARE_DISK_MIB = 4096


def shape_for(template: Manifest, requested: ResourceRequest | None = None) -> Shape:
    roomy_mib = max(DEFAULT_SHAPE.disk_mib, template.min_disk_mib + _SPARE_DISK_MIB)
    sizes = template.resources | (requested.encode() if requested else {})
    shape = Shape(
        sizes.get("vcpu", DEFAULT_SHAPE.vcpu),
        sizes.get("memory_mib", DEFAULT_SHAPE.memory_mib),
        sizes.get("disk_mib", min(roomy_mib, MAX_DISK_MIB)),
    )
    if shape.disk_mib < template.min_disk_mib:
        raise InvalidRequest(
            f"this template needs a disk of at least {template.min_disk_mib} MiB", field="resources.disk_mib"
        )
    return shape
