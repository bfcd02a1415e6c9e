"""What one run measures. The command line imports this, so it imports nothing of the server."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


class Section(StrEnum):
    """In the order in which they run."""

    CREATE = "create"
    CALLS = "calls"
    CLI = "cli"
    OUTPUT = "output"
    TRANSFERS = "transfers"
    FORK = "fork"
    WORK = "work"
    CROWD = "crowd"
    START = "start"
    IDLE = "idle"
    DENSITY = "density"
    SCALE = "scale"
    LIFECYCLE = "lifecycle"
    IMAGES = "images"
    VOLUMES = "volumes"


class Workload(StrEnum):
    TESTS = "tests"
    GIT = "git"
    PROGRAMS = "programs"
    COMPUTE = "compute"


@dataclass(frozen=True)
class Plan:
    sections: Sequence[Section]
    samples: int
    memory_mib: Sequence[int]
    """The sizes of sandbox whose lifecycle is measured."""
    transfers_mib: Sequence[int]
    fork_files_mib: int
    workloads: Sequence[Workload]
    crowd: int
    tasks: int
    image_base_mib: int
    sandboxes: int
    volume_files_mib: int

    @property
    def slow_samples(self) -> int:
        """How often to time what takes seconds."""
        return max(self.samples // 6, 1)
