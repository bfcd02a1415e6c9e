"""Finds the paths in a tree that match globs."""

import os
from collections.abc import Container, Iterator
from typing import NamedTuple

from space.guest.fs.writing import TEMPORARY_NAME
from space.guest.patterns.exclusions import Exclusions
from space.guest.patterns.globs import Globs, Outcome, Positions
from space.guest.patterns.wildcards import PatternError


class Found(NamedTuple):
    path: str
    is_file: bool
    """Whether it is a regular file itself, and not a link to one."""


class Skipped(NamedTuple):
    path: str
    reason: str

    @classmethod
    def of(cls, path: str, error: Exception) -> "Skipped":
        if isinstance(error, OSError):
            return cls(str(error.filename or path), error.strerror or "it cannot be read")
        return cls(path, str(error))


class TreeWalk:
    """Goes depth first, in order of name. `**` enters neither a link nor one of `system_points`."""

    def __init__(
        self, top: str, globs: Globs, exclusions: Exclusions, system_points: Container[str], skips_git: bool
    ) -> None:
        self._top = top.rstrip("/") + "/"
        self._real_top = os.path.realpath(top).rstrip("/") + "/"
        self._globs = globs
        self._exclusions = exclusions
        self._system_points = system_points
        self._skips_git = skips_git

    def __iter__(self) -> Iterator[Found | Skipped]:
        pending = [("", False, Outcome(False, self._globs.start))]
        while pending:
            name, is_file, outcome = pending.pop()
            if outcome.is_match:
                yield Found(self._top + name, is_file)
            if outcome.inside:
                try:
                    pending += sorted(self._children(name and name + "/", outcome.inside), reverse=True)
                except FileNotFoundError:
                    pass
                except (OSError, PatternError) as error:
                    yield Skipped.of(self._top + name, error)

    def _children(self, prefix: str, positions: Positions) -> Iterator[tuple[str, bool, Outcome]]:
        with os.scandir((self._top + prefix).rstrip("/") or "/") as entries:
            for entry in entries:
                name, is_link = prefix + entry.name, entry.is_symlink()
                is_directory = os.path.isdir(entry) if is_link else entry.is_dir()  # noqa: PTH112
                is_boundary = is_link or (is_directory and self._real_top + name in self._system_points)
                outcome = self._globs.step(
                    positions, entry.name, is_directory=is_directory, is_boundary=is_boundary
                )
                if any(outcome) and not self._is_left_out(entry.name, name, is_directory and not is_link):
                    yield name, entry.is_file(follow_symlinks=False), outcome

    def _is_left_out(self, own_name: str, name: str, is_directory: bool) -> bool:
        if TEMPORARY_NAME.fullmatch(own_name) or (self._skips_git and own_name == ".git"):
            return True
        return self._exclusions.excludes(name, is_directory)
