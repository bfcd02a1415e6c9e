"""Decides what to copy, from the states on both sides and those that they last agreed on.

A side's state is replaced only if it is the agreed one, so the other side has had it too. Where both sides
have changed, a change wins over a deletion, and otherwise the sandbox's version gets another name.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from space.guest.sync.copies import Copy
from space.guest.sync.states import ABSENT, DIRECTORY, SPECIAL, UNREADABLE, States, same_content

_MAX_STEM_BYTES = 200


@dataclass
class Plan:
    agreed: States
    """What both sides agree on before any copy."""
    uploads: list[Copy] = field(default_factory=list)
    downloads: list[Copy] = field(default_factory=list)
    blocked: list[str] = field(default_factory=list)
    """The sandbox's changes to paths that cannot be read or replaced here."""


def make_plan(local: States, remote: States, agreed: States, *, is_read_only: bool = False) -> Plan:
    """With `is_read_only`, nothing is downloaded, and a local change replaces the sandbox's."""
    plan = Plan(dict(agreed))
    in_use = {"local": _directories_in_use(local, agreed), "remote": _directories_in_use(remote, agreed)}
    left_out: set[str] = set()
    moved: set[str] = set()
    for path in sorted(local.keys() | remote.keys() | agreed.keys()):
        here, there, before = (side.get(path, ABSENT) for side in (local, remote, agreed))
        parent = path.rpartition("/")[0]
        if parent in moved:
            moved.add(path)
            plan.agreed.pop(path, None)
            continue
        if parent in left_out or any(state.startswith((SPECIAL, UNREADABLE)) for state in (here, there)):
            left_out.add(path)
            if there not in (ABSENT, SPECIAL, DIRECTORY, before) and not is_read_only:
                plan.blocked.append(path)
            continue
        is_changed_here = here != before or path in in_use["local"]
        is_changed_there = there != before or path in in_use["remote"]
        upload = Copy(path, here[:1], there)
        if here == there:
            record(plan.agreed, path, here)
        elif is_read_only:
            if is_changed_here and (here or not is_changed_there):
                plan.uploads.append(upload)
        elif not is_changed_here or (is_changed_there and here == ABSENT):
            plan.downloads.append(Copy(path, there[:1], here))
        elif not is_changed_there or there == ABSENT or same_content(here, there):
            plan.uploads.append(upload)
        else:
            plan.uploads.append(Copy(path, ABSENT, there, _conflict_name(path)))
            moved.add(path)
            plan.agreed.pop(path, None)
    plan.uploads, plan.downloads = _in_order(plan.uploads), _in_order(plan.downloads)
    return plan


def record(agreed: States, path: str, state: str) -> None:
    if state == ABSENT:
        agreed.pop(path, None)
    else:
        agreed[path] = state


def _directories_in_use(side: States, agreed: States) -> set[str]:
    """Returns the directories that hold something new or changed, and so must not go."""
    changed = (path for path, state in side.items() if state != agreed.get(path))
    return {parent for path in changed for parent in _parents(path) if side.get(parent) == DIRECTORY}


def _parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _in_order(copies: list[Copy]) -> list[Copy]:
    """Takes copies by path. A directory is emptied before it goes, and made before it is filled."""
    removals = [copy for copy in copies if copy.kind == ABSENT]
    return [*reversed(removals), *(copy for copy in copies if copy.kind != ABSENT)]


def _conflict_name(path: str) -> str:
    """It does not keep the extension, so that a build does not take it for a second source file."""
    stem = path.rpartition("/")[2]
    while len(os.fsencode(stem)) > _MAX_STEM_BYTES:
        stem = stem[:-1]
    return f"{stem}.sandbox-{os.urandom(4).hex()}"
