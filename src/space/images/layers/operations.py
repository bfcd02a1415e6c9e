"""The archive tool's operations. Each call blocks, and makes `target` only if it succeeds.

Inputs must be readable by everyone. `max_bytes` bounds all that is decompressed, and also `target`.
A `base` is the tars of a template's layers, of which only the headers are read. New layers are written to
`target` and beside it.
"""

import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from space.guest import docker
from space.images.layers import confinement
from space.images.layers.tool.limits import (
    MAX_ENTRIES,
    MAX_LAYERS,
    MAX_PATH_BYTES,
    MAX_PATTERNS,
    MAX_TEMPLATE_LAYERS,
    MIB,
    format_size,
)
from space.model.digests import DIGEST_PATTERN
from space.model.dockerfile.selectors import Selector
from space.model.errors import HostError, InvalidRequest


@dataclass(frozen=True)
class LayeredRoot:
    tars: list[Path]
    """Its layers, lowest first. They begin with those that it keeps of the base."""
    disk_bytes: int
    """Files' contents, each rounded up to 4 KiB blocks. Hard links count once."""
    entries: int
    """Not counting the top directory."""
    config: dict[str, Any] | None
    """The image's whole configuration, if it came from an image archive."""


@dataclass(frozen=True)
class _Answer:
    disk_bytes: Annotated[int, Field(ge=0, lt=2**63)]
    entries: Annotated[int, Field(ge=0, le=MAX_ENTRIES)]
    config: dict[str, Any] | None
    kept: Annotated[int, Field(ge=0)]
    ends: list[Annotated[int, Field(gt=0, lt=2**63)]]
    """The tool has one file to write, so it has the new layers one after another."""


@dataclass(frozen=True)
class Selection:
    digest: Annotated[str, Field(pattern=DIGEST_PATTERN)]
    """The digest of everything but modification times."""
    is_single_file: bool
    is_empty: bool
    """Nothing matched."""


@dataclass(frozen=True)
class Image:
    has_docker: bool


def stack(base: Sequence[Path], layers: Sequence[Path], target: Path, max_bytes: int) -> LayeredRoot:
    """Lays an image's layers, lowest first, over `base`."""
    if (count := len(base) + len(layers)) > MAX_LAYERS:
        raise InvalidRequest(f"the image has {count} layers; the limit is {MAX_LAYERS}")
    return _layered({"operation": "stack"}, base, layers, target, max_bytes)


def import_root(base: Sequence[Path], root: Path, target: Path, max_bytes: int) -> LayeredRoot:
    """Stores the tar of a whole root filesystem as its difference from `base`."""
    return _layered({"operation": "root"}, base, [root], target, max_bytes)


def import_archive(archive: Path, target: Path, max_bytes: int, architecture: str) -> LayeredRoot:
    """Takes an OCI layout archive, a `docker save` archive, or a plain tar."""
    return _layered({"operation": "import", "architecture": architecture}, [], [archive], target, max_bytes)


def select(source: Sequence[Path], selector: Selector, target: Path, max_bytes: int) -> Selection:
    """Writes what a Dockerfile's COPY, ADD or mount takes from a tar, or a template's layers."""
    if not 1 <= len(selector.patterns) <= MAX_PATTERNS:
        raise InvalidRequest(f"give between 1 and {MAX_PATTERNS} paths to copy")
    if any(len(pattern) > MAX_PATH_BYTES for pattern in selector.patterns):
        raise InvalidRequest(f"a path to copy is longer than the limit of {MAX_PATH_BYTES} bytes")
    request = {"operation": "select", "selector": asdict(selector)}
    return confinement.run_tool(request, source, target, max_bytes, Selection)


def make_image(system: Path, template: Sequence[Path], target: Path, max_bytes: int) -> Image:
    """Writes an EROFS image of the tar `system`, with a template's layers at /template."""
    request = {"operation": "image", "docker_marker": docker.MARKER}
    return confinement.run_tool(request, [system, *template], target, max_bytes, Image)


def is_over_limit(error: InvalidRequest, max_bytes: int) -> bool:
    """Whether an operation failed for its `max_bytes`."""
    return error.message.endswith(f" the limit of {format_size(max_bytes)}")


def _layered(
    request: dict[str, object], base: Sequence[Path], added: Sequence[Path], target: Path, max_bytes: int
) -> LayeredRoot:
    answer = confinement.run_tool(request | {"base": len(base)}, [*base, *added], target, max_bytes, _Answer)
    kept, ends = base[: answer.kept], answer.ends
    if not 1 <= len(kept) + len(ends) <= MAX_TEMPLATE_LAYERS or ends != sorted(set(ends)):
        target.unlink()
        raise HostError("the archive reader's answer is malformed")
    new = [target.with_name(f"{target.name}.{index}") if index else target for index in range(len(ends))]
    # From the end, so that the lowest layer, which is usually the largest, is not copied.
    for start, tar in reversed(list(zip(ends, new[1:], strict=False))):
        with target.open("rb") as joined, tar.open("xb") as file:
            joined.seek(start)
            shutil.copyfileobj(joined, file, MIB)
        tar.chmod(0o644)
        os.truncate(target, start)
    return LayeredRoot([*kept, *new], answer.disk_bytes, answer.entries, answer.config)
