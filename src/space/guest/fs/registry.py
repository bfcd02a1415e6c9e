"""Finds the handler of a file call. To add a call, name it in `FileOp` and give its function `@handles`.

A handler gets the connection to the host, and then the request's fields by keyword. It takes those that it
does not use as `**_`, and returns the call's last reply.
"""

import importlib
from collections.abc import Callable
from typing import TypeVar

from space.guest.protocol import FileOp, Message

Handler = Callable[..., Message]
H = TypeVar("H", bound=Handler)
_HANDLERS: dict[FileOp, Handler] = {}
# Only a helper imports these: whatever the agent holds makes every fork slower.
_LAZY_MODULES = {
    FileOp.EDIT: "editing",
    FileOp.READ_LINES: "lines",
    **dict.fromkeys((FileOp.GLOB, FileOp.GREP), "search"),
    FileOp.PACK: "packing",
    FileOp.UNPACK: "archives",
    **dict.fromkeys((FileOp.WATCH, FileOp.POLLED_WATCH), "watch"),
    **dict.fromkeys((FileOp.PREPARE_VOLUME, FileOp.MOUNT_VOLUME, FileOp.DIGEST_VOLUME), "volumes"),
    FileOp.OPEN_BUILD_STORAGE: "build_mounts",
    FileOp.MOUNT_FOR_STEP: "build_mounts",
    FileOp.UNMOUNT_AFTER_STEP: "build_mounts",
    FileOp.MOUNT_HOST_DIRECTORY: "host_mounts",
    **dict.fromkeys((FileOp.SYNC_SCAN, FileOp.SYNC_SEND, FileOp.SYNC_RECEIVE, FileOp.SYNC_COMMIT), "syncing"),
}


def handles(op: FileOp) -> Callable[[H], H]:
    def register(handler: H) -> H:
        _HANDLERS[op] = handler
        return handler

    return register


def load_handler(op: FileOp) -> Handler:
    if op in _LAZY_MODULES:
        importlib.import_module(f"space.guest.fs.{_LAZY_MODULES[op]}")
    return _HANDLERS[op]
