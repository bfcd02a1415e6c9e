"""COPY and ADD."""

import re
from dataclasses import replace
from itertools import groupby

from space.model import limits
from space.model.dockerfile import modes, paths
from space.model.dockerfile.heredocs import Heredoc, words_with_markers
from space.model.dockerfile.ignore import Ignore
from space.model.dockerfile.remotes import is_remote, remote
from space.model.dockerfile.scope import Scope
from space.model.dockerfile.steps import CopyStep, GitCheckout, InlineFile
from space.model.dockerfile.words import UNKNOWN, user_name
from space.model.errors import InvalidRequest
from space.model.text import printable

MAX_SOURCES = 1024


def copy_steps(scope: Scope) -> list[CopyStep]:
    """Returns a step for each URL, repository and here-document, and for each run of other sources."""
    instruction = scope.instruction
    *words, destination = _words(scope)
    markers = {heredoc.marker for heredoc in instruction.heredocs}
    if destination in markers:
        raise InvalidRequest("a here-document cannot be the destination")
    sources = [scope.expand(word) for word in words if word not in markers]
    if instruction.flag("checksum") and not (len(sources) == 1 and _may_be_remote(sources[0])):
        raise InvalidRequest("--checksum needs one source: a URL or a git repository")

    common, steps = _from_flags(scope), []
    for are_remote, run in groupby(sources, is_remote):
        if are_remote:
            steps += [step for source in run if (step := _from_remote(scope, common, source))]
        else:
            steps.append(replace(common, sources=[_local(source, common.keeps_parents) for source in run]))
    steps += [_from_heredoc(scope, common, heredoc) for heredoc in instruction.heredocs]
    target = paths.destination(scope.expand(destination), scope.cwd, len(steps))
    return [replace(step, destination=target) for step in steps]


def _words(scope: Scope) -> list[str]:
    instruction = scope.instruction
    words = instruction.array
    if words is None:
        words = list(words_with_markers(instruction.rest, instruction.escape))
    if len(words) < 2:
        raise InvalidRequest(f"{instruction.keyword} needs a source and a destination")
    if len(words) > MAX_SOURCES + 1:
        raise InvalidRequest(f"{instruction.keyword} may have at most {MAX_SOURCES} sources")
    return words


def _from_flags(scope: Scope) -> CopyStep:
    instruction = scope.instruction
    owner, excludes = scope.expand(instruction.flag("chown")), instruction.flags.get("exclude", [])
    Ignore.of(excludes, "--exclude")
    return CopyStep(
        instruction.line,
        instruction.text,
        sources=[],
        destination="",
        origin=scope.stages.origin(instruction.flag("from")),
        owner=user_name(owner) if owner else None,
        mode=_mode(scope.expand(instruction.flag("chmod"))),
        unpack=instruction.keyword == "ADD" and instruction.boolean("unpack") is not False,
        excludes=excludes,
        keeps_parents=bool(instruction.boolean("parents")),
        # BuildKit ignores `--link` if there is a `--chmod`.
        is_layer=bool(instruction.boolean("link")) and not instruction.flag("chmod"),
    )


def _local(source: str, keeps_parents: bool) -> str:
    above, pivot, below = source.partition("/./")
    if keeps_parents and pivot:
        return f"{paths.source(above or '.')}/./{paths.source(below or '.')}"
    return paths.source(source or ".")


def _may_be_remote(source: str) -> bool:
    return is_remote(source) or UNKNOWN in source


def _from_remote(scope: Scope, common: CopyStep, source: str) -> CopyStep | None:
    instruction = scope.instruction
    if instruction.keyword == "COPY":
        raise InvalidRequest("COPY cannot take a URL or a git repository: use ADD")
    checksum = scope.expand(instruction.flag("checksum"))
    if UNKNOWN in source + checksum:
        return None
    origin = remote(source, checksum, bool(instruction.boolean("keep-git-dir")))
    if isinstance(origin, GitCheckout):
        return replace(common, origin=origin, sources=[paths.literal(origin.directory)], unpack=False)
    unpack = bool(instruction.boolean("unpack"))
    return replace(common, origin=origin, sources=[paths.literal(origin.name)], unpack=unpack)


def _from_heredoc(scope: Scope, common: CopyStep, heredoc: Heredoc) -> CopyStep:
    text = heredoc.text if heredoc.is_quoted else scope.variables.expand_heredoc(heredoc.text)
    origin = InlineFile(file_name(heredoc), text)
    sources = [paths.literal(origin.name)]
    return replace(common, origin=origin, sources=sources, unpack=False, excludes=[], keeps_parents=False)


def file_name(heredoc: Heredoc) -> str:
    if heredoc.name in ("", ".", "..") or "/" in heredoc.name or len(heredoc.name) > limits.MAX_NAME_BYTES:
        raise InvalidRequest(f"'{printable(heredoc.name, 60)}' cannot name a here-document's file")
    return heredoc.name


def _mode(text: str) -> int | str | None:
    if not text or UNKNOWN in text:
        return None
    if re.fullmatch("0*[0-7]{1,4}", text):
        return int(text, 8)
    if not modes.is_symbolic(text):
        raise InvalidRequest(f"--chmod must be octal, such as 755, or like u+x, not {printable(text, 60)}")
    return text
