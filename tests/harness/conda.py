"""Pinned programs from conda-forge. A test that cannot have them is skipped."""

import shutil
import tempfile
from pathlib import Path

import pytest

from tools import conda


def installed(cache, name, programs=None):
    """A directory with just these programs; with none named, the whole prefix."""

    def install(target):
        if not programs:
            conda.install(pins, target, is_for_windows=name in conda.FOR_WINDOWS)
            return
        with tempfile.TemporaryDirectory() as scratch:
            conda.install(pins, Path(scratch, "env"))
            target.mkdir()
            for program in programs:
                shutil.copy(Path(scratch, "env/bin", program), target)

    try:
        pins = conda.pins_of(name)
        return cache.get(f"download-{name}", [pins, programs], f"Installing {name}", install)
    except conda.Unavailable as error:
        pytest.skip(f"{name}: {error}")
