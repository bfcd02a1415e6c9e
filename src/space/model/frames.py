"""The binary form of a session's event stream, which the API server writes and the SDK reads."""

import struct
from enum import IntEnum

MEDIA_TYPE = "application/vnd.space.frames"

HEADER = struct.Struct(">BQI")
"""A frame's kind, its event id or else 0, and the length of the payload that follows."""


class FrameKind(IntEnum):
    EVENT = 0
    """The payload is the JSON object that a server-sent event has as its data."""
    STDOUT = 1
    STDERR = 2
    KEEP_ALIVE = 3
