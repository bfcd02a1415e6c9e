"""Standard input and output on Windows, which has no `select` for them.

Unlike `os.read` and `os.write`, `open` gives a console UTF-8, whatever its code page.
"""

import codecs
import errno
import os
from collections import defaultdict

_decoders: dict[int, codecs.IncrementalDecoder] = defaultdict(
    lambda: codecs.getincrementaldecoder("utf-8")("replace")
)


def read(max_bytes: int) -> bytes:
    """Blocks until there is input. An error counts as the end of the input."""
    try:
        with open(0, "rb", buffering=0, closefd=False) as stream:
            return stream.read(max_bytes)
    except OSError:
        return b""


def write(fd: int, data: bytes) -> None:
    if os.isatty(fd):  # A console takes only whole characters.
        data = _decoders[fd].decode(data).encode()
    try:
        with open(fd, "wb", closefd=False) as stream:
            stream.write(data)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Which is how Windows says that the reader has gone.
            raise
        raise BrokenPipeError from error
