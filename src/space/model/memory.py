"""The rules by which a host promises more memory than it has. docs/configuration.md describes them.

`room` is how much more the machines can hold before they reach the capacity.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import TypeVar

T = TypeVar("T")

_MIN_HOST_RESERVE_MIB = 512
_MIN_HEADROOM_MIB = 256
_MAX_HEADROOM_MIB = 2048


class PressureEffect(StrEnum):
    """What a shortage of memory on its host has done to a sandbox."""

    SLOWED = "slowed"
    SUSPENDED_IDLE = "suspended_idle"
    SUSPENDED_BUSY = "suspended_busy"

    @property
    def explanation(self) -> str:
        return "the host is short of memory, " + _EXPLANATIONS[self]


_EXPLANATIONS = {
    PressureEffect.SLOWED: "and the sandbox was growing; it runs on as room appears",
    PressureEffect.SUSPENDED_IDLE: "and the sandbox was idle; its next call wakes it",
    PressureEffect.SUSPENDED_BUSY: "and no idle sandbox was left; it wakes by itself when there is room",
}


def host_reserve_mib(total_mib: int) -> int:
    """The part of a host's memory that the default capacity leaves to the services and other programs."""
    return max(total_mib // 10, _MIN_HOST_RESERVE_MIB)


@dataclass(frozen=True)
class Watermarks:
    """Amounts of room, from the most to the least."""

    admit_mib: int
    """Below it, nothing more starts, and no frozen machine is thawed for good."""
    freeze_mib: int
    """Below it, machines that grow are frozen, and sandboxes are suspended."""
    floor_mib: int
    """Below it, a frozen machine runs only to be saved."""

    @classmethod
    def of(cls, capacity_mib: int) -> "Watermarks":
        headroom_mib = min(max(capacity_mib // 10, _MIN_HEADROOM_MIB), _MAX_HEADROOM_MIB)
        return cls(headroom_mib * 5 // 4, headroom_mib, headroom_mib // 2)


def find_growing(baselines_kib: Mapping[T, int], held_kib: Mapping[T, int], marks: Watermarks) -> list[T]:
    """Returns the machines to freeze. All others together have grown by at most a quarter of the headroom."""
    allowed_kib = marks.freeze_mib * 1024 // 4 // max(len(held_kib), 1)
    return [each for each, kib in held_kib.items() if kib - baselines_kib.get(each, kib) > allowed_kib]


def next_backstop_mib(previous_mib: int | None, held_mib: int, room_mib: int, marks: Watermarks) -> int:
    """Returns the limit at which the kernel stalls all machines: where no room is left.

    If it was raised, or other programs take the room, the limit comes down no further than saves need.
    """
    lowest_mib = held_mib + marks.floor_mib
    return max(held_mib + room_mib, min(lowest_mib, previous_mib or lowest_mib))


def highest_backstop_mib(held_mib: int, room_mib: int, marks: Watermarks) -> int:
    """Returns how far the limit may be raised to save a machine. That lies within the host's reserve."""
    return held_mib + min(room_mib, 0) + marks.floor_mib


@dataclass(frozen=True)
class Candidate:
    """A sandbox that could be suspended."""

    id: str
    held_mib: int
    used_at: datetime
    running_since: datetime
    is_idle: bool
    is_growing: bool = False


def choose_to_suspend(candidates: Iterable[Candidate], short_mib: int, *, is_urgent: bool) -> list[Candidate]:
    """Takes idle sandboxes, the least recently used first, until they cover the shortage.

    With none, an urgent shortage takes one that is busy: the largest that grows, or else the longest running.
    """
    ordered, chosen = sorted(candidates, key=lambda each: each.used_at), []
    for candidate in ordered:
        if candidate.is_idle and short_mib > 0:
            chosen.append(candidate)
            short_mib -= candidate.held_mib
    if chosen or not (ordered and is_urgent and short_mib > 0):
        return chosen
    if growing := [each for each in ordered if each.is_growing]:
        return [max(growing, key=lambda each: each.held_mib)]
    return [min(ordered, key=lambda each: each.running_since)]
