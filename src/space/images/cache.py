"""Build results, keyed by all that went into them and shared by a host's installations."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from space.linux import files
from space.model.digests import digest_of, hex_of

Progress = Callable[[str], AbstractContextManager[object]]
"""Shows that the named step is under way for as long as the block runs."""

_KEPT_PER_NAME = 4


class ArtifactCache:
    def __init__(self, directory: Path, progress: Progress) -> None:
        self._directory = directory / "v1"
        self._progress = progress
        self.used: set[Path] = set()
        """The entries that `get` has returned."""

    def get(self, name: str, inputs: object, step: str, build: Callable[[Path], object]) -> Path:
        """Returns a cached entry. If it is missing, `build` makes a file or a tree at the given path."""
        # Trees hold setuid programs, which are for guests only.
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        entry = self._directory / name / hex_of(digest_of(inputs))[:32]
        with files.locked(self._directory / f"{name}.lock"):
            if not entry.exists():
                with self._progress(step), files.building(entry) as partial:
                    build(partial)
            # A lone entry needs no rank, and in a container image the touch would copy it up whole.
            if len(self.entries(name)) > 1:
                os.utime(entry)
            for old in sorted(entry.parent.iterdir(), key=lambda path: -path.stat().st_mtime)[
                _KEPT_PER_NAME:
            ]:
                _discard(old)
        self.used.add(entry)
        return entry

    def entries(self, name: str) -> list[Path]:
        """Returns the entries of one name, the most recently used first."""
        return sorted((self._directory / name).glob("[!.]*"), key=lambda path: -path.stat().st_mtime)

    def clear(self) -> None:
        """Removes every entry except downloads, which might not be available again."""
        for lock in set(self._directory.glob("*.lock")) - set(self._directory.glob("download-*")):
            with files.locked(lock):
                for entry in list(lock.with_suffix("").glob("*")):
                    _discard(entry)


def source_digest(*sources: Path | str) -> str:
    """Returns a digest of these source files, and of those in these directories."""
    found = [file for source in map(Path, sources) for file in sorted([source, *source.rglob("*")])]
    return digest_of([files.digest_file(file) for file in found if file.suffix in (".py", ".sh")])


def stamp(path: Path) -> list[object]:
    """Returns the sizes and times of a file or a tree, which change when it does. It reads no content."""
    found = sorted([path, *path.rglob("*")])
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in found if file.exists()]


def _discard(entry: Path) -> None:
    # Renamed first, so that an interruption leaves no half of an entry under its own name.
    files.remove(entry.rename(entry.with_name(f".{entry.name}.old")))
