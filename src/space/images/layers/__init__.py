"""Turns hostile tars into one clean tar. Nothing is extracted, and this process parses none of it."""

from space.images.layers.operations import FlattenedRoot, Selection, flatten, import_archive, select

__all__ = ["FlattenedRoot", "Selection", "flatten", "import_archive", "select"]
