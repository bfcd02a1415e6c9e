"""The replay buffer that lets a file call continue over a new connection.

Each end counts the frames that it has taken, and reports the count in ACK frames, which are not counted.
It keeps those that it has sent until they are acknowledged, and sends no more while they fill the window.
"""

import struct
from collections import deque

from space.guest.protocol import HEADER, FrameKind, ProtocolError

WINDOW_BYTES = 2 * 1024 * 1024
_ACK_EVERY_BYTES = WINDOW_BYTES // 4
# What a frame costs beyond its payload, or a million tiny ones would look small.
_FRAME_OVERHEAD_BYTES = 200
_COUNT = struct.Struct(">Q")

Frame = bytes | bytearray


class Replay:
    def __init__(self) -> None:
        self.taken = 0
        self.unacknowledged: deque[Frame] = deque()
        self._acknowledged = 0
        self._kept_bytes = 0
        self._unreported_bytes = 0

    @property
    def has_room(self) -> bool:
        return self._kept_bytes < WINDOW_BYTES

    def keep(self, frame: Frame) -> None:
        self.unacknowledged.append(frame)
        self._kept_bytes += frame_cost(len(frame) - HEADER.size)

    def forget(self, count: int) -> None:
        """Drops the frames that the peer has taken, which are `count` in all."""
        if not 0 <= count - self._acknowledged <= len(self.unacknowledged):
            raise ProtocolError("an acknowledgement is out of range")
        for _ in range(count - self._acknowledged):
            self._kept_bytes -= frame_cost(len(self.unacknowledged.popleft()) - HEADER.size)
        self._acknowledged = count

    def take(self, payload_bytes: int) -> bool:
        """Counts a received frame, and returns whether an acknowledgement is due."""
        self.taken += 1
        self._unreported_bytes += frame_cost(payload_bytes)
        return self._unreported_bytes >= _ACK_EVERY_BYTES

    def acknowledgement(self) -> bytes:
        self._unreported_bytes = 0
        return HEADER.pack(FrameKind.ACK, _COUNT.size) + _COUNT.pack(self.taken)


def frame_cost(payload_bytes: int) -> int:
    return payload_bytes + _FRAME_OVERHEAD_BYTES


def decode_count(payload: bytes | memoryview) -> int:
    if len(payload) != _COUNT.size:
        raise ProtocolError("an acknowledgement holds no count")
    return int(_COUNT.unpack(payload)[0])
