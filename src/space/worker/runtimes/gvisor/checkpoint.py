"""What to do when `runsc checkpoint` fails. The sandbox outlives each of these failures."""

import logging
import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

from space.linux.commands import ToolFailed
from space.model.errors import HostError
from space.model.text import printable

T = TypeVar("T")

ATTEMPTS = 3
# gVisor refuses any deleted file before release 20250304, and a few kinds since.
_HOLDS_DELETED = re.compile(r'(?:gofer\.dentry\(|deleted file )\\?"(.*?)\\?"')
# Go's stack traces follow this line, and a dump of the object, which may hold the guest's data.
_ENCODING_ERROR = re.compile(r"encoding error: (.*?):?$", re.MULTILINE)

logger = logging.getLogger(__name__)


class HoldsDeletedFile(Exception):
    def __init__(self, path: str) -> None:
        self.path = printable(path, 200)


async def with_retries(checkpoint: Callable[[], Awaitable[T]]) -> T:
    """Retries a checkpoint: gVisor's network stack runs on in a pause, and can change under the encoder."""
    attempts_left = ATTEMPTS
    while True:
        try:
            return await checkpoint()
        except ToolFailed as error:
            if held := _HOLDS_DELETED.search(error.output):
                raise HoldsDeletedFile(held[1]) from None
            if not (found := _ENCODING_ERROR.search(error.output)):
                raise
            cause = printable(found[1], 200)
            if not (attempts_left := attempts_left - 1):
                raise HostError(
                    f"gVisor could not save the sandbox in {ATTEMPTS} attempts: {cause}"
                ) from None
            logger.warning("gVisor could not save a sandbox, and tries again: %s", cause)
