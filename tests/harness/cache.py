"""The host's cache of builds and downloads, which the tests share with Space."""

import os
from pathlib import Path

from space.host.terminal import Terminal
from space.images.cache import ArtifactCache
from space.settings import Settings


def _default_dir():
    """Space's own, or for a user who cannot write there, one in their home directory."""
    shared = Settings.model_fields["cache_dir"].default
    is_writable = os.access(shared if shared.exists() else shared.parent, os.W_OK)
    return shared if is_writable else Path.home() / ".cache/space"


CACHE_DIR = Path(os.environ.get("SPACE_CACHE_DIR") or _default_dir())


def host_cache(directory=CACHE_DIR):
    return ArtifactCache(directory, Terminal().step)
