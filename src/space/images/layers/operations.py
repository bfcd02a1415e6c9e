"""The archive tool's operations. Each call blocks, and makes `target` only if it succeeds.

Inputs must be readable by everyone. `max_bytes` bounds all that is decompressed, and also `target`.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from space.images.layers import confinement
from space.images.layers.tool.limits import MAX_ENTRIES, MAX_LAYERS, MAX_PATH_BYTES, MAX_PATTERNS
from space.model.digests import DIGEST_PATTERN
from space.model.dockerfile.selectors import Selector
from space.model.errors import InvalidRequest


@dataclass(frozen=True)
class FlattenedRoot:
    disk_bytes: Annotated[int, Field(ge=0, lt=2**63)]
    """Files' contents, each rounded up to 4 KiB blocks. Hard links count once."""
    entries: Annotated[int, Field(ge=0, le=MAX_ENTRIES)]
    """Not counting the top directory."""
    config: dict[str, Any] | None
    """The image's whole configuration, if it came from an image archive."""


@dataclass(frozen=True)
class Selection:
    digest: Annotated[str, Field(pattern=DIGEST_PATTERN)]
    """The digest of everything but modification times."""
    is_single_file: bool
    is_empty: bool
    """Nothing matched."""


def flatten(layers: Sequence[Path], target: Path, max_bytes: int, *, whiteouts: bool = True) -> FlattenedRoot:
    """Writes the root filesystem that `layers` make, lowest first."""
    if len(layers) > MAX_LAYERS:
        raise InvalidRequest(f"the image has {len(layers)} layers; the limit is {MAX_LAYERS}")
    request = {"operation": "flatten", "whiteouts": whiteouts}
    return confinement.run_tool(request, layers, target, max_bytes, FlattenedRoot)


def import_archive(archive: Path, target: Path, max_bytes: int, architecture: str) -> FlattenedRoot:
    """Writes the root filesystem in an OCI layout archive, a `docker save` archive, or a plain tar."""
    request = {"operation": "import", "architecture": architecture}
    return confinement.run_tool(request, [archive], target, max_bytes, FlattenedRoot)


def select(source: Path, selector: Selector, target: Path, max_bytes: int) -> Selection:
    """Writes what a Dockerfile's COPY, ADD or mount takes from the tar `source`."""
    if not 1 <= len(selector.patterns) <= MAX_PATTERNS:
        raise InvalidRequest(f"give between 1 and {MAX_PATTERNS} paths to copy")
    if any(len(pattern) > MAX_PATH_BYTES for pattern in selector.patterns):
        raise InvalidRequest(f"a path to copy is longer than the limit of {MAX_PATH_BYTES} bytes")
    request = {"operation": "select", "selector": asdict(selector)}
    return confinement.run_tool(request, [source], target, max_bytes, Selection)
