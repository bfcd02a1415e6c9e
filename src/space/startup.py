"""Makes a process's imports cheaper. They are most of a command's time, and of a service's start."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def importing() -> Iterator[None]:
    """Keeps the garbage collector from searching what the block imports, then and later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_httpx() -> None:
    """Imports httpx without its optional command line, which costs twice as much as the client does."""
    if "click" not in sys.modules:
        sys.modules["click"] = None  # type: ignore[assignment]  # Python then reports it as not installed.
        try:
            import_module("httpx")
        finally:
            del sys.modules["click"]
