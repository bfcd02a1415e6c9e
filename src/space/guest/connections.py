"""The host's connections. One carries a call at a time, and the host may keep it for the next."""

import asyncio
from dataclasses import dataclass

from space.guest.protocol import FrameKind, encode_empty


@dataclass(eq=False)
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    task: "asyncio.Task[None]"
    call: "asyncio.Task[None] | None" = None
    """The task of its latest call, unless that reads the connection itself."""
    is_kept: bool = False
    """Whether its latest request asked for it to be kept."""
    is_idle: bool = False
    """Whether it is between two calls."""
    is_refusing: bool = False

    def refuse_calls(self) -> None:
        """Tells the host that no further request is served, so that it can safely repeat one."""
        if self.is_idle and not self.is_refusing:
            self.is_refusing = True
            self.writer.write(encode_empty(FrameKind.REFUSAL))
