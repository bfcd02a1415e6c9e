"""Turns hostile tars into one clean tar. Nothing is extracted, and this process parses none of it."""

from space.images.layers.operations import Root, Selection, flatten, import_archive, select

__all__ = ["Root", "Selection", "flatten", "import_archive", "select"]
