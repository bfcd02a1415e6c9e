"""Decides what a copy or a search leaves out of a tree, by the rules of `.gitignore`.

Git matches bytes, so patterns and paths are held here with one character for each byte.
"""

import codecs
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from space.guest.file_limits import MAX_IGNORE_FILE_BYTES, MAX_PATTERN_BYTES, MAX_PATTERNS
from space.guest.patterns import wildcards
from space.guest.patterns.repository import Repository, read_regular
from space.guest.patterns.wildcards import PatternError

_DIRECTORY_MARK = "\0"


class _Rule(NamedTuple):
    expression: str
    excludes: bool
    is_anchored: bool


class _Rules:
    """A list of patterns, of which the last that matches decides."""

    def __init__(self, rules: Sequence[_Rule]) -> None:
        # Neighbours with the same effect are one expression, since most files have few negations.
        self._runs: list[tuple[bool, re.Pattern[str], re.Pattern[str]]] = []
        for excludes, group in groupby(reversed(rules), lambda rule: rule.excludes):
            run = list(group)
            names = _any_of(rule.expression for rule in run if not rule.is_anchored)
            paths = _any_of(rule.expression for rule in run if rule.is_anchored)
            self._runs.append((excludes, names, paths))

    def judge(self, path: str, start: int, name_start: int) -> bool | None:
        """Returns whether `path[start:]` is excluded, or None if no pattern matches."""
        for excludes, names, paths in self._runs:
            if names.fullmatch(path, name_start) or paths.fullmatch(path, start):
                return excludes
        return None


@dataclass(frozen=True)
class _Scope:
    """What applies to the names in one directory."""

    directory: str
    """Empty, or ending in a slash."""
    layers: tuple[tuple[int, _Rules], ...] = ()
    """The ignore files, strongest first, each with the length of its directory's path."""
    repository: tuple[int, Repository] | None = None
    is_ignored: bool = False
    """Whether it is entered only for the files that git tracks."""
    is_in_git_directory: bool = False

    def ignores(self, subject: str) -> bool:
        if self.is_ignored:
            return True
        verdicts = (rules.judge(subject, start, len(self.directory)) for start, rules in self.layers)
        return next((verdict for verdict in verdicts if verdict is not None), False)

    def tracks(self, path: str, is_directory: bool) -> bool:
        if not self.repository:
            return False
        start, repository = self.repository
        return repository.tracks(path[start:], is_directory)


class Exclusions:
    """`patterns` are relative to `top`, and win over ignore files. They can also have `{a,b}`.

    With `gitignore`, it reads each `.gitignore` from the repository's root down, and `.git/info/exclude`.
    Those never apply to a file that git tracks, inside `.git`, or inside another repository.
    """

    def __init__(self, top: Path, patterns: Sequence[str] = (), gitignore: bool = False) -> None:
        self._given = _Rules(_parse_given(patterns))
        self._root, self._prefix = top, ""
        self._scopes: list[_Scope] = []
        if gitignore:
            top = Path(os.path.realpath(top))
            repositories = (each for each in (top, *top.parents) if os.path.lexists(each / ".git"))
            self._root = next(repositories, top)
            self._prefix = "".join(f"{_as_bytes(part)}/" for part in top.relative_to(self._root).parts)
            self._scopes.append(self._enter(_Scope(""), ""))

    def excludes(self, name: str, is_directory: bool) -> bool:
        """`name` is relative to the top, with slashes. Ask only if no directory above it is excluded.

        A link is not a directory. It raises OSError or PatternError for a file of git's that it cannot use.
        """
        path = self._prefix + _as_bytes(name)
        name_start, subject = path.rfind("/") + 1, f"{path}/{_DIRECTORY_MARK * is_directory}"
        verdict = self._given.judge(subject, len(self._prefix), name_start)
        if verdict is not None or not self._scopes or path[name_start:] == ".git":
            return bool(verdict)
        scope = self._scope_of(path[:name_start])
        return scope.ignores(subject) and not scope.tracks(path, is_directory)

    def _scope_of(self, directory: str) -> _Scope:
        """Keeps only the scopes above the latest directory, which is all that a walk needs."""
        while not directory.startswith(self._scopes[-1].directory):
            self._scopes.pop()
        while (scope := self._scopes[-1]).directory != directory:
            end = directory.index("/", len(scope.directory)) + 1
            self._scopes.append(self._enter(scope, directory[:end]))
        return scope

    def _enter(self, parent: _Scope, directory: str) -> _Scope:
        if parent.is_in_git_directory or f"/{directory}".endswith("/.git/"):
            return _Scope(directory, is_in_git_directory=True)
        local = self._root / os.fsdecode(directory.encode("latin-1"))
        if os.path.lexists(local / ".git"):
            repository = Repository(local)
            layers = _read_layers(directory, local / ".gitignore", repository.exclude_file)
            return _Scope(directory, layers, (len(directory), repository))
        subject = directory + _DIRECTORY_MARK
        is_named = len(directory) <= len(self._prefix) or (
            self._given.judge(subject, len(self._prefix), len(parent.directory)) is False
        )
        if not is_named and parent.ignores(subject):
            return replace(parent, directory=directory, is_ignored=True)
        layers = _read_layers(directory, local / ".gitignore") + parent.layers
        return _Scope(directory, layers, parent.repository)


def _read_layers(directory: str, *files: Path) -> tuple[tuple[int, _Rules], ...]:
    return tuple((len(directory), _Rules(rules)) for file in files if (rules := _read_rules(file)))


def _parse_given(patterns: Sequence[str]) -> list[_Rule]:
    rules: list[_Rule] = []
    for pattern in patterns:
        try:
            if not 0 < len(text := _as_bytes(pattern)) <= MAX_PATTERN_BYTES or "\0" in text:
                raise PatternError(f"it must be 1 to {MAX_PATTERN_BYTES} bytes, with no NUL")
            for each in wildcards.expand_braces(text):
                if ".." in each.lstrip("!").split("/"):
                    raise PatternError("it cannot have ..")
                rules.append(_parse_rule(re.sub(r"^(!?)\./", r"\1/", each)))
        except (PatternError, UnicodeError) as error:
            raise PatternError(f"bad pattern {pattern[:200]!r}: {error}") from None
        if len(rules) > MAX_PATTERNS:
            raise PatternError(f"there are more than {MAX_PATTERNS} patterns")
    return rules


def _read_rules(path: Path) -> list[_Rule]:
    """Like git, it passes over a link, and over a line that is no pattern."""
    content = read_regular(path, MAX_IGNORE_FILE_BYTES)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell's `>` writes it.
        content = content.decode("utf-16", "replace").encode()
    rules = []
    for line in content.removeprefix(codecs.BOM_UTF8).decode("latin-1").split("\n"):
        if (pattern := _trim(line.removesuffix("\r"))) and not line.startswith("#"):
            with suppress(PatternError):
                rules.append(_parse_rule(pattern))
    return rules


def _trim(line: str) -> str:
    """Removes spaces at the end, except one that a backslash escapes."""
    trimmed = line.rstrip(" ")
    backslashes = len(trimmed) - len(trimmed.rstrip("\\"))
    return line[: len(trimmed) + backslashes % 2]


def _parse_rule(pattern: str) -> _Rule:
    body = pattern.removeprefix("!").removesuffix("/")
    ending = _DIRECTORY_MARK if pattern.endswith("/") else f"{_DIRECTORY_MARK}?"
    expression = wildcards.path_expression(wildcards.parse(body.removeprefix("/")))
    return _Rule(expression + ending, excludes=not pattern.startswith("!"), is_anchored="/" in body)


def _any_of(expressions: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(expressions) or "(?!)")


def _as_bytes(text: str) -> str:
    return text.encode(errors="surrogateescape").decode("latin-1")
