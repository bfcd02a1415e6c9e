"""Which of the operations that wait for room may try to start a machine now."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from uuid import UUID

from space.model import limits


@dataclass(frozen=True)
class Waiter:
    id: str
    organization_id: UUID
    position: int
    """The order in which requests were accepted."""
    is_wake: bool
    nodes: frozenset[str]
    """Those that could run it. Waiters compete only where these overlap."""
    served_at: float = 0
    """When a waiter of its organization last started."""
    blocked_s: float | None = None
    """How long ago it was first refused with nobody ahead of it."""
    earlier_blocked_s: float = 0
    """How long those of its organization that gave up were blocked, since one last started."""

    @property
    def can_be_passed(self) -> bool:
        """An organization that stays blocked holds up the others, and lets them pass, by turns."""
        if self.blocked_s is None:
            return False
        return (self.earlier_blocked_s + self.blocked_s) // limits.MAX_QUEUE_HOLD_S % 2 == 1


@dataclass(frozen=True)
class Turn:
    excluded_nodes: frozenset[str]
    """Those whose room is kept for waiters ahead."""
    is_first: bool
    """On some node, nobody is ahead of it."""


def in_order(waiters: Iterable[Waiter]) -> list[Waiter]:
    """Wakes come first. Then each organization gets one start in a round, the least recently served first."""
    rounds: Counter[tuple[bool, UUID, frozenset[str]]] = Counter()
    keys = {}
    for waiter in sorted(waiters, key=lambda waiter: waiter.position):
        rounds[line := (waiter.is_wake, waiter.organization_id, waiter.nodes)] += 1
        keys[waiter] = (not waiter.is_wake, rounds[line], waiter.served_at, waiter.position)
    return sorted(keys, key=keys.__getitem__)


def turns(waiters: Iterable[Waiter], width: int) -> dict[str, Turn]:
    """Returns the turns by id. The first `width` of those that want the same nodes try together.

    Nobody passes a blocked waiter, so room adds up until it fits. After `MAX_QUEUE_HOLD_S` other
    organizations do, or requests that never fit would stop them all.
    """
    given = {}
    wanted: set[str] = set()
    closed: set[str] = set()
    closed_for: defaultdict[UUID, set[str]] = defaultdict(set)
    trying: Counter[frozenset[str]] = Counter()
    for waiter in in_order(waiters):
        if not (open_nodes := waiter.nodes - closed - closed_for[waiter.organization_id]):
            continue
        given[waiter.id] = Turn(waiter.nodes - open_nodes, not open_nodes <= wanted)
        if waiter.can_be_passed:
            closed_for[waiter.organization_id] |= waiter.nodes
            continue
        wanted |= waiter.nodes
        trying[waiter.nodes] += 1
        if waiter.blocked_s is not None or trying[waiter.nodes] >= width:
            closed |= waiter.nodes
    return given
