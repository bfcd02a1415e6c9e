"""The host's cache of builds and downloads, which the tests share with Space."""

import os
from pathlib import Path

from space.host.terminal import Terminal
from space.images.cache import ArtifactCache
from space.settings import Settings

CACHE_DIR = Path(os.environ.get("SPACE_CACHE_DIR") or Settings.model_fields["cache_dir"].default)


def host_cache(directory=CACHE_DIR):
    return ArtifactCache(directory, Terminal().step)
