"""Each process's output, numbered and kept for replay.

The fastest reader sets a process's pace and loses nothing. Whatever that reader has passed may leave memory
to stay within the budget, so a stalled reader holds up no other. It goes to the disk, up to the limits of
`space.guest.process.spool`. Where it is in neither place, a reader finds a gap.
"""

import asyncio
import math
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from space.guest.process.spool import BLOCK_BYTES, Spool, SpooledEvent, Spools
from space.guest.protocol import SEQUENCE_BITS, FrameKind

MAX_UNREAD_BYTES = 128 * 1024
BURST_BYTES = 512 * 1024
"""Heavy output is read and sent this much at a time, since system calls are most of its cost."""
MAX_BURSTING = 2
"""How many pipes may burst at once, since their buffers lie outside the budget."""
# In a smaller budget, bursts on their way to a reader would leave too little to replay to it.
_MIN_BURST_BUDGET_BYTES = 16 * 1024 * 1024
# What a chunk costs beyond its data, or a million one-byte writes would look small.
_CHUNK_OVERHEAD_BYTES = 200


class OutputChunk(NamedTuple):
    event: SpooledEvent
    bytes_before: int


class Piece(NamedTuple):
    kind: FrameKind
    offset: int
    data: bytes


class Gap(NamedTuple):
    event_id: int
    """The last event that was lost."""


@dataclass(eq=False)
class Reader:
    position: int
    """How many of the process's chunks lie behind this reader."""
    prefetched: deque[SpooledEvent] = field(default_factory=deque)
    """Its next events, as read from the disk."""


class Outputs:
    """All the logs of one guest, which share one budget."""

    def __init__(self, budget_bytes: int, spools: Spools | None = None) -> None:
        self.epoch = 0
        self.spools = spools
        self.budget_bytes = budget_bytes
        self.used_bytes = 0
        self.bursting: set[int] = set()
        # Only logs that hold something; the one written longest ago comes first.
        self._holders: dict[OutputLog, None] = {}

    @property
    def allows_bursts(self) -> bool:
        """False while over the budget, which is when readers have stalled."""
        return self.budget_bytes >= max(self.used_bytes, _MIN_BURST_BUDGET_BYTES)

    def charge(self, log: "OutputLog", cost: int) -> None:
        self.used_bytes += cost
        self._holders.pop(log, None)
        self._holders[log] = None
        # Half at most, so that one flood does not wipe out every other process's output.
        log.drop(log.kept_bytes - self.budget_bytes // 2)
        if self.used_bytes > self.budget_bytes:
            for holder in list(self._holders):
                holder.drop(self.used_bytes - self.budget_bytes)

    def refund(self, log: "OutputLog", cost: int) -> None:
        self.used_bytes -= cost
        if not log.kept_bytes:
            self._holders.pop(log, None)


class OutputLog:
    def __init__(self, outputs: Outputs) -> None:
        self.is_closed = False
        self.was_read = False
        """Whether some reader has reached its end."""
        self.size_bytes = 0
        """All that was written, whether or not it is still kept."""
        self.kept_bytes = 0
        self.used_at = time.monotonic()
        """When it last got output, or lost a reader."""
        self.outputs = outputs
        self._chunks: deque[OutputChunk] = deque()
        self._spool = Spool(outputs.spools) if outputs.spools else None
        self._dropped = 0
        self._last_dropped_id = 0
        self._readers: set[Reader] = set()
        self._is_frozen = False
        self._placeholder: Reader | None = None
        self._changed = asyncio.Event()

    def append(self, kind: FrameKind, data: bytes) -> None:
        event_id = self.outputs.epoch << SEQUENCE_BITS | self._end + 1
        self._keep(OutputChunk(SpooledEvent(event_id, kind, data), self.size_bytes))
        self.size_bytes += len(data)
        self.used_at = time.monotonic()
        self._notify()

    def close(self) -> None:
        self.is_closed = True
        self._notify()

    def drop(self, wanted_bytes: int) -> None:
        """Frees the oldest chunks, but none that the fastest reader has yet to see."""
        while wanted_bytes > 0 and self._dropped < (lead := self._lead):
            start, id_before, events, freed_bytes = self._dropped, self._last_dropped_id, [], 0
            bytes_before = self._chunks[0].bytes_before
            # Batched, since a write for each small chunk would be slow.
            while self._dropped < lead and freed_bytes < (BLOCK_BYTES if self._spool else 1):
                events.append(self._chunks.popleft().event)
                self._dropped += 1
                freed_bytes += len(events[-1].data) + _CHUNK_OVERHEAD_BYTES
            self._last_dropped_id = events[-1].event_id
            wanted_bytes -= freed_bytes
            self.kept_bytes -= freed_bytes
            self.outputs.refund(self, freed_bytes)
            if self._spool:
                self._spool.add(start, id_before, bytes_before, events)

    def discard(self) -> None:
        spool, self._spool = self._spool, None
        if spool:
            spool.remove()
        self.drop(self.kept_bytes)

    def trim(self, kept_bytes: int) -> None:
        """Drops all but the end of a closed log, unless it has a reader."""
        if self.size_bytes <= kept_bytes or self._readers:
            return
        tail: list[OutputChunk] = []
        for chunk in self._chunks_from(self.size_bytes - kept_bytes):
            if tail and tail[-1].bytes_before + len(tail[-1].event.data) != chunk.bytes_before:
                tail.clear()  # Positions in memory have no gaps.
            tail.append(chunk)
        self.discard()
        self._spool = Spool(self.outputs.spools) if self.outputs.spools else None
        if tail and tail[-1].bytes_before + len(tail[-1].event.data) == self.size_bytes:
            self._dropped, self._last_dropped_id = self._dropped - len(tail), tail[0].event.event_id - 1
            for chunk in tail:
                self._keep(chunk)
        if self._spool:
            self._spool.mark_read()

    def pieces_from(self, offset: int) -> Iterator[Piece]:
        """Yields what is kept of the output from that byte on. This counts as no reader."""
        for event, at in self._chunks_from(offset):
            yield Piece(event.kind, max(at, offset), event.data[max(offset - at, 0) :])

    @contextmanager
    def reading(self, after_id: int) -> Iterator[Reader]:
        self._readers.add(reader := Reader(self._position_after(after_id)))
        if not self._is_frozen:
            self.release_readers()
        try:
            yield reader
        finally:
            self._remove(reader)

    def freeze(self) -> None:
        """Takes no more output, and keeps the place of its readers, who are about to be cut off."""
        self._is_frozen = True
        if self._readers and not self._placeholder:
            self._readers.add(placeholder := Reader(self._lead))
            self._placeholder = placeholder

    def thaw(self) -> None:
        self._is_frozen = False
        self._notify()

    def release_readers(self) -> None:
        """Stops keeping the place of the readers that `freeze` cut off."""
        if self._placeholder:
            self._remove(self._placeholder)
            self._placeholder = None

    def read_event(self, reader: Reader) -> SpooledEvent | Gap | None:
        """The reader's next event, or None when it has seen all there is."""
        if reader.position < self._dropped:
            return self._read_dropped(reader)
        if reader.position == self._end:
            return None
        chunk = self._chunks[reader.position - self._dropped]
        reader.position += 1
        self._notify()
        return chunk.event

    def has_event(self, reader: Reader) -> bool:
        return reader.position != self._end

    @property
    def has_readers(self) -> bool:
        return bool(self._readers)

    @property
    def has_room(self) -> bool:
        lead = max(self._lead, self._dropped)
        if lead == self._end or self._is_frozen:
            return not self._is_frozen
        unread_bytes = self.size_bytes - self._chunks[lead - self._dropped].bytes_before
        return unread_bytes + (self._end - lead) * _CHUNK_OVERHEAD_BYTES < MAX_UNREAD_BYTES

    async def wait_room(self) -> None:
        while not self.has_room:
            await self._changed.wait()

    async def wait_event(self, reader: Reader) -> None:
        while reader.position == self._end and not self.is_closed:
            await self._changed.wait()

    async def wait_closed(self, or_beyond: float = math.inf) -> None:
        """Also returns once more than `or_beyond` bytes have been written."""
        while not self.is_closed and self.size_bytes <= or_beyond:
            await self._changed.wait()

    @property
    def _end(self) -> int:
        return self._dropped + len(self._chunks)

    @property
    def _lead(self) -> int:
        return max((reader.position for reader in self._readers), default=self._end)

    def _keep(self, chunk: OutputChunk) -> None:
        self._chunks.append(chunk)
        self.kept_bytes += (cost := len(chunk.event.data) + _CHUNK_OVERHEAD_BYTES)
        self.outputs.charge(self, cost)

    def _chunks_from(self, offset: int) -> Iterator[OutputChunk]:
        """Yields the chunks that end beyond that byte."""
        if spool := self._spool:
            for block in spool.blocks_beyond(offset):
                at = block.bytes_before
                for event in spool.read(block):
                    if at + len(event.data) > offset:
                        yield OutputChunk(event, at)
                    at += len(event.data)
        first = bisect_right(self._chunks, offset, key=lambda each: each.bytes_before + len(each.event.data))
        yield from islice(self._chunks, first, None)

    def _position_after(self, event_id: int) -> int:
        if event_id >= self._last_dropped_id:
            return self._dropped + sum(chunk.event.event_id <= event_id for chunk in self._chunks)
        if not (self._spool and (block := self._spool.block_after(event_id))):
            return self._dropped - 1
        if event_id < block.id_before:
            return block.start - 1
        return block.start + sum(event.event_id <= event_id for event in self._spool.read(block))

    def _read_dropped(self, reader: Reader) -> SpooledEvent | Gap:
        if not reader.prefetched:
            if not (self._spool and (block := self._spool.block_from(reader.position))):
                reader.position = self._dropped
                return Gap(self._last_dropped_id)
            if reader.position < block.start:
                reader.position = block.start
                return Gap(block.id_before)
            reader.prefetched.extend(self._spool.read(block)[reader.position - block.start :])
            if not reader.prefetched:
                reader.position = block.end
                return Gap(block.last_id)
        reader.position += 1
        return reader.prefetched.popleft()

    def _remove(self, reader: Reader) -> None:
        self._readers.remove(reader)
        self.used_at = time.monotonic()
        self.was_read |= self.is_closed and reader.position == self._end
        if self.was_read and self._spool:
            self._spool.mark_read()
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()
