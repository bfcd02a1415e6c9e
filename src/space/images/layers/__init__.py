"""Turns hostile tars into clean layers. Nothing is extracted, and this process parses none of it."""

from space.images.layers.operations import (
    LayeredRoot,
    Selection,
    import_archive,
    import_root,
    is_over_limit,
    make_image,
    select,
    stack,
)

__all__ = [
    "LayeredRoot",
    "Selection",
    "import_archive",
    "import_root",
    "is_over_limit",
    "make_image",
    "select",
    "stack",
]
