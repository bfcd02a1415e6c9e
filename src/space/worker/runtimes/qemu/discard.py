"""Lets QEMU drop a guest's freed pages without any right to write to the snapshot that it has mapped.

QEMU refuses to discard memory from a file that it opened read-only. From any other, it first punches a hole
in the file, and only if that succeeds does it drop its private pages (`ram_block_discard_range`).
So a seccomp filter answers two system calls with 0, and carries out neither:

- its `open` of the memory file for writing, which thus returns descriptor 0: the snapshot, opened read-only;
- `fallocate` on descriptor 0.

The filter grants nothing. Without it, the `open` fails and QEMU does not start.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from space.linux import hardware

# From <linux/filter.h> and <linux/seccomp.h>. The second result is SECCOMP_RET_ERRNO, with an errno of 0.
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _ZERO = 0x7FFF0000, 0x50000
# Offsets in struct seccomp_data.
_NUMBER, _FIRST_ARGUMENT, _THIRD_ARGUMENT = 0, 16, 32
_OPENAT_AND_FALLOCATE = {"x86_64": (257, 285), "aarch64": (56, 47)}


@contextmanager
def descriptors(memory: Path) -> Iterator[tuple[int, int]]:
    """Yields QEMU's standard input, and the descriptor from which bubblewrap reads the filter."""
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb", 0) as seccomp:
        with os.fdopen(writer, "wb", 0) as pipe:
            pipe.write(_filter())
        with memory.open("rb", 0) as stdin:
            stdin.seek(0, os.SEEK_END)  # The guest's console reads it too, and must get nothing.
            yield stdin.fileno(), seccomp.fileno()


def _filter() -> bytes:
    openat, fallocate = _OPENAT_AND_FALLOCATE[hardware.architecture()]
    # An operation, how many to skip if it is true and if it is false, and its operand.
    steps = [
        (_LOAD, 0, 0, _NUMBER),
        (_IF_EQUAL, 0, 2, openat),
        (_LOAD, 0, 0, _THIRD_ARGUMENT),
        (_IF_EQUAL, 3, 4, os.O_RDWR),  # QEMU opens every other file with O_CLOEXEC.
        (_IF_EQUAL, 0, 3, fallocate),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_IF_EQUAL, 0, 1, 0),
        (_RETURN, 0, 0, _ZERO),
        (_RETURN, 0, 0, _ALLOW),
    ]
    return b"".join(struct.pack("HBBI", *step) for step in steps)
