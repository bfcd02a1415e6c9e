"""The protocol between the host and the agent.

An old agent lives on inside every snapshot. So a request's `version` is the oldest that can carry it out,
and an agent serves every version up to its own. It refuses a later one, or a call that it lacks, before it
does anything. It ignores fields that it does not know, so one that must not be ignored needs a new version.
"""

import asyncio
import binascii
import json
import struct
from dataclasses import dataclass, fields
from enum import IntEnum, StrEnum
from typing import Any, TypeVar

VERSION = 3

# RFC 7335 reserves this range for a link's own use, so it hides no real destination.
HOST_ADDRESS = "192.0.0.1"
GUEST_ADDRESS = "192.0.0.2"
PREFIX_LENGTH = 30
# Below 1024, so that no ordinary user can take it while the agent restarts.
PORT = 999
SUDO_SOCKET = "/dev/.space-sudo"
BASH = "/bin/bash"

HEARTBEAT_S = 15
MAX_CHUNK_BYTES = 64 * 1024
MAX_REPLY_BYTES = 2 * MAX_CHUNK_BYTES
MAX_REQUEST_BYTES = 4 * 1024 * 1024
MAX_DATA_BYTES = 1024 * 1024
MAX_INLINE_BYTES = 64 * 1024
"""A write of at most this much has its data in the request."""
MAX_LISTED_FILES = 10_000
MAX_ATTRIBUTE_BYTES = 4096
MAX_NOTE_CHARS = 16_384
MAX_POLLED_BYTES = 2 * 1024 * 1024
MAX_SAMPLES = 720
MAX_SHELLS = 64
MAX_ENDED_SHELLS = 64
SHELL_NAME_PATTERN = "[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
MAX_PAGE_BYTES = 1024 * 1024
"""Of a command's output. Its pieces each have one stream."""
MAX_PAGE_PIECES = 4096
TAIL_BYTES = 16 * 1024
"""The end of a command's output, which the host keeps while the guest does not run."""
MAX_TAIL_PIECES = 256
LISTED_ID_PREFIX = "proc_"
"""The history has only such commands. Space's own, such as a build's steps, have other ids."""

HEADER = struct.Struct(">BI")
_EVENT_ID = struct.Struct(">Q")
# An event id is the epoch above this many bits of sequence number.
SEQUENCE_BITS = 40

T = TypeVar("T", "SpawnRequest", "StepMount")
Message = dict[str, Any]
OK: Message = {"type": "ok"}


class Op(StrEnum):
    """The calls that the agent serves itself. Old agents know these values, so none may change."""

    JOIN_NETWORK = "join"
    FREEZE = "freeze"
    RESUME = "resume"
    SET_CLOCK = "clock"
    GET_ACTIVITY = "activity"
    GET_USAGE = "usage"
    ATTACH = "attach"
    LIST_PROCESSES = "list"
    GET_PROCESS = "get"
    LIST_COMMANDS = "list_commands"
    GET_COMMAND = "get_command"
    LIST_BACKGROUND = "list_background"
    SIGNAL_BACKGROUND = "signal_background"
    OPEN_SHELL = "open_shell"
    LIST_SHELLS = "list_shells"
    CLOSE_SHELL = "close_shell"
    SIGNAL = "signal"
    KILL = "kill"
    RESIZE = "resize"
    PAUSE_COMMANDS = "hold"
    WRITE_INPUT = "input"
    TUNNEL = "tunnel"
    CREATE_WATCHER = "open_collector"
    POLL_WATCHER = "take_collected"
    REMOVE_WATCHER = "close_collector"


class FileOp(StrEnum):
    """The calls that run in a helper process. These values are fixed too."""

    STAT = "describe"
    LIST = "list_directory"
    READ = "read"
    READ_LINES = "read_lines"
    GLOB = "glob"
    GREP = "grep"
    WRITE = "write"
    EDIT = "edit"
    MAKE_DIRECTORY = "make_directory"
    REMOVE = "remove"
    RENAME = "rename"
    SET_PERMISSIONS = "permit"
    PACK = "pack"
    UNPACK = "unpack"
    WATCH = "watch"
    POLLED_WATCH = "collect"
    PREPARE_VOLUME = "volume"
    MOUNT_VOLUME = "mount"
    DIGEST_VOLUME = "digest_volume"
    OPEN_BUILD_STORAGE = "open_build_storage"
    MOUNT_FOR_STEP = "mount_for_step"
    UNMOUNT_AFTER_STEP = "unmount_after_step"
    MOUNT_HOST_DIRECTORY = "mount_host_directory"
    SYNC_SCAN = "sync_scan"
    SYNC_SEND = "sync_send"
    SYNC_RECEIVE = "sync_receive"
    SYNC_COMMIT = "sync_commit"


class FrameKind(IntEnum):
    MESSAGE = 1
    STDOUT = 2
    STDERR = 3
    STDIN = 4
    """From the host, after `started`. An empty one is the end of the input."""
    DATA = 5
    """Part of a file or an archive. From the host, an empty one is the end."""
    ACK = 6
    """See `space.guest.replay`. The host sends one only to an agent that has."""
    LAST = 7
    """The message that ends a call, if the request has `keeps_connection` and another may follow it.

    For a file call, the host answers with an empty one.
    """
    REFUSAL = 8
    """Empty, and between two calls. The agent serves no further request on this connection."""


@dataclass(frozen=True)
class SpawnRequest:
    argv: list[str]
    env: dict[str, str]
    cwd: str | None
    user: str
    timeout_s: float | None
    stdin: bool = False
    terminal: list[int] | None = None
    """Its columns and rows."""
    is_service: bool = False
    """A service does not keep the sandbox from being idle."""
    note: str = ""
    """Opaque text that a listing returns."""
    spares_descendants: bool = False
    """A timeout kills only the process itself."""
    is_in_workdir: bool = False
    """`cwd` and `user` are the template's, so as in Docker it starts there even without permission."""
    accepts_any_shell: bool = False
    """Its program is a shell, and another may stand in for one that the template lacks."""
    once: str = ""
    """Names the request. A repeat gets the first one's process, even under another id. From version 2."""
    shell: str = ""
    """The persistent shell that runs its last argument, as that shell's user. From version 3."""


@dataclass(frozen=True)
class StepMount:
    """One mount of a build's RUN."""

    target: str
    source: str | None
    """A path in the guest, or None for a new tmpfs."""
    is_read_only: bool
    size_bytes: int = 0
    access: tuple[int, int, int] | None = None
    """A mode, uid and gid to give the source."""


class ProtocolError(Exception):
    """The peer sent something that is not a frame."""


class CallError(Exception):
    """The agent's error reply to a call."""

    def __init__(self, code: str, message: str, field: str | None = None, reason: str | None = None) -> None:
        super().__init__(message)
        text = message.encode(errors="backslashreplace").decode()  # A file's name need not be Unicode.
        self.reply: Message = {
            "type": "error",
            "code": code,
            "message": text,
            "field": field,
            "reason": reason,
        }


def from_message(kind: type[T], message: Message) -> T:
    """Builds one of the records above, and ignores the fields that a later version has added."""
    return kind(**{field.name: message[field.name] for field in fields(kind) if field.name in message})


def under_bash(text: str) -> list[str]:
    """The arguments of a command that is given as a string. They go with `accepts_any_shell`."""
    return [BASH, "-c", text]


def max_tasks(memory_mib: int) -> int:
    """The limit on a user's processes and threads, for a runtime where each costs host memory."""
    return min(memory_mib, 8192)  # Each is a process or thread on the host, which may have only 32,768.


# Where a build keeps what its steps mount. Each has a directory `step`, which is emptied after every step.
BUILD_MEMORY = "/dev/.space/build"
BUILD_DISK = f"{BUILD_MEMORY}/root/.space/build"


def volume_directory(index: int) -> str:
    return f"/dev/.space/volume{index}/data"


def to_wire(path: str) -> str:
    """Encodes a path, which may be any bytes, as Unicode: one character for each byte."""
    return path.encode(errors="surrogateescape").decode("latin-1")


def from_wire(text: str) -> str:
    return text.encode("latin-1").decode(errors="surrogateescape")


def encode_inline(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def decode_inline(text: str | None) -> bytes | None:
    return None if text is None else binascii.a2b_base64(text)


def encode_message(message: Message, *, is_last: bool = False) -> bytes:
    payload = json.dumps(message, separators=(",", ":")).encode()
    return HEADER.pack(FrameKind.LAST if is_last else FrameKind.MESSAGE, len(payload)) + payload


def encode_empty(kind: FrameKind) -> bytes:
    return HEADER.pack(kind, 0)


def encode_output(kind: FrameKind, event_id: int, data: bytes) -> bytes:
    return HEADER.pack(kind, _EVENT_ID.size + len(data)) + _EVENT_ID.pack(event_id) + data


def encode_input(data: bytes) -> bytes:
    return HEADER.pack(FrameKind.STDIN, len(data)) + data


def decode_output(payload: bytes) -> tuple[int, bytes]:
    if len(payload) <= _EVENT_ID.size:
        raise ProtocolError("an output frame holds no output")
    return _EVENT_ID.unpack_from(payload)[0], payload[_EVENT_ID.size :]


async def read_frame(reader: asyncio.StreamReader, max_bytes: int) -> tuple[FrameKind, bytes]:
    """Raises IncompleteReadError when the peer hangs up."""
    kind, size = await read_header(reader, max_bytes)
    return kind, await reader.readexactly(size)


async def read_header(
    reader: asyncio.StreamReader, max_bytes: int, max_data_bytes: int = 0
) -> tuple[FrameKind, int]:
    number, size = HEADER.unpack(await reader.readexactly(HEADER.size))
    try:
        kind = FrameKind(number)
    except ValueError:
        raise ProtocolError(f"unknown frame kind {number}") from None
    limit = max_data_bytes if kind is FrameKind.DATA else max_bytes
    if size > limit:  # The peer picks the size, so check before reading.
        raise ProtocolError(f"a frame of {size} bytes exceeds the limit of {limit}")
    return kind, size
