"""Which of a node's cached files to remove."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Entry(Generic[Key]):
    size_bytes: int
    used_at: float
    needs: frozenset[Key] = frozenset()
    """The entries that must stay for as long as this one does. They form no cycle."""
    is_only_copy: bool = False


def order(entries: Mapping[Key, Entry[Key]], pinned: Collection[Key]) -> list[Key]:
    """Returns all that may be removed, the least recently used first, and each before those that it needs.

    A use of an entry is also a use of those that it needs.
    """
    graph = {key: entry.needs & entries.keys() for key, entry in entries.items()}
    dependents_first = list(TopologicalSorter(graph).static_order())[::-1]
    used_at = {key: entry.used_at for key, entry in entries.items()}
    for key in dependents_first:
        for needed in graph[key]:
            used_at[needed] = max(used_at[needed], used_at[key])
    unused = removable(entries, pinned)
    # The sort is stable, so a tie keeps the dependents first.
    return sorted((key for key in dependents_first if key in unused), key=used_at.__getitem__)


def removable(entries: Mapping[Key, Entry[Key]], pinned: Collection[Key]) -> set[Key]:
    only_copies = (key for key, entry in entries.items() if entry.is_only_copy)
    return entries.keys() - _with_needs(entries, [*pinned, *only_copies])


def cached_bytes(entries: Mapping[Key, Entry[Key]]) -> int:
    """Returns what counts against the budget: all that could go if nothing were in use."""
    return sum(entries[key].size_bytes for key in removable(entries, ()))


def _with_needs(entries: Mapping[Key, Entry[Key]], keys: Iterable[Key]) -> set[Key]:
    found, unseen = set(), list(keys)
    while unseen:
        if (key := unseen.pop()) in entries and key not in found:
            found.add(key)
            unseen += entries[key].needs
    return found
