"""The size of a sandbox."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from space.model.errors import InvalidRequest
from space.model.template import Manifest


@dataclass(frozen=True)
class Shape:
    vcpu: int
    memory_mib: int
    disk_mib: int


DEFAULT_SHAPE = Shape(vcpu=1, memory_mib=512, disk_mib=10_240)


def shape_for(template: Manifest, requested: Mapping[str, int]) -> Shape:
    shape = replace(DEFAULT_SHAPE, **requested)
    if shape.disk_mib < template.min_disk_mib:
        raise InvalidRequest(
            f"this template needs a disk of at least {template.min_disk_mib} MiB", field="resources.disk_mib"
        )
    return shape
