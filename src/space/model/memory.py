"""The rules by which a host promises more memory than it has. docs/configuration.md describes them.

`room` is how much more the machines can hold before they reach the capacity.
"""

from dataclasses import dataclass

_MIN_HOST_RESERVE_MIB = 512
_MIN_HEADROOM_MIB = 192
_MAX_HEADROOM_MIB = 2048


def host_reserve_mib(total_mib: int) -> int:
    """The part of a host's memory that the default capacity leaves to the services and other programs."""
    return max(total_mib // 10, _MIN_HOST_RESERVE_MIB)


@dataclass(frozen=True)
class Watermarks:
    """Amounts of room, from the most to the least."""

    admit_mib: int
    """Below it, nothing more starts."""
    stop_mib: int
    """Below it, machines that grow are stopped, and sandboxes are suspended."""
    floor_mib: int
    """Below it, a stopped machine runs only to be saved."""

    @classmethod
    def of(cls, capacity_mib: int) -> "Watermarks":
        headroom_mib = min(max(capacity_mib // 10, _MIN_HEADROOM_MIB), _MAX_HEADROOM_MIB)
        return cls(headroom_mib * 5 // 4, headroom_mib, headroom_mib // 2)
