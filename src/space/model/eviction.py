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


def evictions(
    entries: Mapping[Key, Entry[Key]], pinned: Collection[Key], budget_bytes: int, short_bytes: int = 0
) -> list[Key]:
    """Returns what to remove, in order, so that the rest fits the budget and `short_bytes` are freed.

    The least recently used go first. A use of an entry is also a use of those that it needs.
    """
    excess_bytes = max(cached_bytes(entries) - budget_bytes, short_bytes)
    graph = {key: entry.needs & entries.keys() for key, entry in entries.items()}
    dependents_first = list(TopologicalSorter(graph).static_order())[::-1]
    used_at = {key: entry.used_at for key, entry in entries.items()}
    for key in dependents_first:
        for needed in graph[key]:
            used_at[needed] = max(used_at[needed], used_at[key])
    unused, chosen = removable(entries, pinned), []
    for key in sorted(dependents_first, key=used_at.__getitem__):  # Stable, so a tie keeps that order.
        if excess_bytes > 0 and key in unused:
            chosen.append(key)
            excess_bytes -= entries[key].size_bytes
    return chosen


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
