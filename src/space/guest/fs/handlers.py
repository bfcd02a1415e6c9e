"""The registry of file calls. To add one, name it in `FileOp` and decorate its function with `handles`.

A handler returns the call's last reply.
"""

from collections.abc import Callable

from space.guest.fs.host_connection import HostConnection
from space.guest.protocol import FileOp, Message

Handler = Callable[[Message, HostConnection], Message]

HANDLERS: dict[FileOp, Handler] = {}


def handles(op: FileOp) -> Callable[[Handler], Handler]:
    return lambda handler: HANDLERS.setdefault(op, handler)
