"""The commands in a sandbox's history."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from space.rpc.agent.history import OutputPiece
from space.rpc.agent.replies import CommandEntry


@dataclass(frozen=True)
class CommandRecord:
    entry: CommandEntry = field(repr=False)
    saved_at: datetime | None = None
    """None if the guest has just reported it."""
    is_gone: bool = False
    """Whether the guest no longer has it, so that it cannot change any more."""
    output: list[OutputPiece] = field(default_factory=list, repr=False)

    @property
    def state(self) -> Literal["running", "exited", "lost"]:
        return "exited" if self.entry.exit else "lost" if self.is_gone else "running"

    @property
    def is_output_complete(self) -> bool:
        return self.entry.is_output_complete or self.is_gone

    @property
    def may_be_behind(self) -> bool:
        """Whether the guest can have more output than this copy knows of."""
        return bool(self.saved_at) and not self.is_output_complete

    def start_of(self, offset: int) -> int:
        """Returns the byte that a read begins at. A negative offset counts from the end."""
        size = self.entry.output_bytes
        if offset < 0:
            return max(size + offset, 0)
        return offset if self.may_be_behind else min(offset, size)
