"""Which snapshots `runsc restore --background` may load while the guest already runs.

Such a restore finds a fault in the file of pages only after it has returned, and then ends the sandbox. So
it is used only if the file has its recorded size. Any other restore fails by itself, in time for the worker
to fetch the snapshot again.
"""

from contextlib import suppress
from pathlib import Path

from space.worker.runtimes.gvisor import release

# The oldest release that is known to wait for the load before a save, and to end the sandbox if it fails.
_SINCE = "20260817"
_PAGES, _PAGES_SIZE = "pages.img", "pages-size"


def allow(snapshot: Path, version: str) -> None:
    """Marks a new snapshot, which only the release that took it can restore."""
    if (release.date_of(version) or "") >= _SINCE and (snapshot / _PAGES).exists():
        (snapshot / _PAGES_SIZE).write_bytes(_size_of_pages(snapshot))


def is_allowed(snapshot: Path) -> bool:
    with suppress(FileNotFoundError):
        return (snapshot / _PAGES_SIZE).read_bytes() == _size_of_pages(snapshot)
    return False


def _size_of_pages(snapshot: Path) -> bytes:
    return b"%d" % (snapshot / _PAGES).stat().st_size
