"""The frames of a session. They are built from these types, and the OpenAPI document describes the same.

The values of each `reason`, and of an error's `code`, are those of SPACE's contract.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

ErrorCode = Literal[
    "invalid_token",
    "forbidden",
    "session_not_found",
    "session_not_ready",
    "attach_required",
    "attach_frame_invalid",
    "process_not_started",
    "invalid_resize",
    "resize_not_supported",
    "binary_client_frames_not_supported",
    "backend_stream_error",
]
CloseReason = Literal["client_closed", "backend_closed", "revoked", "error"]
ReconnectReason = Literal["route_generation_changed", "worker_unavailable"]

Seq = Annotated[int, Field(ge=0, lt=2**63)]
Cells = Annotated[int, Field(ge=1, le=65_535)]
SocketEventId = Annotated[
    str | None,
    Field(
        exclude_if=lambda event_id: event_id is None,
        description="Only on a WebSocket, for `?after=`. An event stream has it as the event's `id`.",
    ),
]


class ServerFrame(BaseModel):
    type: str


class AttachedFrame(ServerFrame):
    type: Literal["attached"]
    session_id: str
    route_generation: int
    current_node_id: str | None


class ProcessStartedFrame(ServerFrame):
    """The process is running. This frame is repeated at each attach."""

    type: Literal["process_started"]
    process_id: str
    pid: int


class OutputFrame(ServerFrame):
    type: Literal["stdout", "stderr"]
    seq: int = Field(description="One counter for both streams, from 1.")
    data_base64: str
    id: SocketEventId = None


class ProcessExitedFrame(ServerFrame):
    type: Literal["process_exited"]
    process_id: str
    exit_code: int
    status: Literal["exited", "signaled", "timed_out"]
    reason: Literal["out_of_memory"] | None
    output_truncated: bool


class ResyncRequiredFrame(ServerFrame):
    """Events may be missing here. The stream goes on."""

    type: Literal["resync_required"]
    reason: Literal["cursor_out_of_window", "file_watch_restarted"]
    id: SocketEventId = None


class BackendReconnectingFrame(ServerFrame):
    """The sandbox was paused, saved or rolled back, or its node does not answer."""

    type: Literal["backend_reconnecting"]
    reason: ReconnectReason
    route_generation: int


class BackendReconnectedFrame(ServerFrame):
    type: Literal["backend_reconnected"]
    route_generation: int
    current_node_id: str | None


class FileEventFrame(ServerFrame):
    type: Literal["file_event"]
    seq: int
    path: str
    kind: Literal["created", "modified", "removed", "renamed", "chmod"]


class ErrorFrame(ServerFrame):
    type: Literal["error"]
    code: ErrorCode
    cause: str = Field(description="The code that the same error has in an HTTP answer, such as `conflict`.")
    message: str
    retryable: bool


class ClosedFrame(ServerFrame):
    type: Literal["closed"]
    reason: CloseReason


class AcceptedFrame(ServerFrame):
    """Answers the client's frame that had this `seq`."""

    type: Literal["input_accepted", "control_accepted"]
    seq: int


StreamFrame = (
    AttachedFrame
    | ProcessStartedFrame
    | OutputFrame
    | ProcessExitedFrame
    | ResyncRequiredFrame
    | BackendReconnectingFrame
    | BackendReconnectedFrame
    | FileEventFrame
    | ErrorFrame
    | ClosedFrame
)
SocketFrame = StreamFrame | AcceptedFrame


class _ClientFrame(BaseModel):
    model_config = ConfigDict(strict=True)


class AttachFrame(_ClientFrame):
    """The first frame, unless a header had the token."""

    type: Literal["attach"]
    token: str = Field(repr=False)


class InputFrame(_ClientFrame):
    type: Literal["input"]
    seq: Seq = 0
    data_base64: str = Field(repr=False)


class SignalFrame(_ClientFrame):
    type: Literal["signal"]
    seq: Seq = 0
    signal: int = Field(ge=1, le=64)


class ResizeFrame(_ClientFrame):
    type: Literal["resize"]
    seq: Seq | None = None
    cols: Cells
    rows: Cells


class ControlFrame(_ClientFrame):
    type: Literal["close_stdin", "heartbeat", "close"]
    seq: Seq = 0


ClientFrame = AttachFrame | InputFrame | SignalFrame | ResizeFrame | ControlFrame
