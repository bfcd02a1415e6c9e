"""Filters for gVisor. Each applies to the calling thread and its descendants."""

import ctypes
import errno
import mmap
import os
import struct

# From <linux/filter.h>, <linux/seccomp.h> and <linux/prctl.h>.
_LOAD, _AND, _IF_EQUAL, _IF_ABOVE, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x06
_ALLOW, _ERRNO = 0x7FFF0000, 0x50000
_PR_SET_SECCOMP, _MODE_FILTER = 22, 2
# Offsets in struct seccomp_data.
_NUMBER, _LENGTH_LOW, _LENGTH_HIGH, _FLAGS = 0, 24, 28, 40
_MMAP = {"x86_64": 9, "aarch64": 222}
_LSETXATTR, _VALUE_SIZE = {"x86_64": 189, "aarch64": 6}, 40
_LGETXATTR = {"x86_64": 192, "aarch64": 9}
_CLOSE, _DESCRIPTOR = {"x86_64": 3, "aarch64": 57}, 16
_MAX_DESCRIPTOR = 2**24  # Far above any limit on open files.
_CLONE, _UNSHARE = {"x86_64": 56, "aarch64": 220}, {"x86_64": 272, "aarch64": 97}
_CLONE3, _CLONE_FLAGS, _CLONE_NEWUSER = 435, 16, 0x10000000


def limit_populate(max_bytes: int) -> None:
    """Makes a larger anonymous MAP_POPULATE fail with ENOMEM. No signal could stop it from taking all."""
    flags, (high, low) = mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE, divmod(max_bytes, 2**32)
    # An operation, how many to skip if it is true and if it is false, and its operand.
    steps = [
        (_LOAD, 0, 0, _NUMBER),
        (_IF_EQUAL, 0, 9, _MMAP[os.uname().machine]),
        (_LOAD, 0, 0, _FLAGS),
        (_AND, 0, 0, flags),
        (_IF_EQUAL, 0, 6, flags),
        (_LOAD, 0, 0, _LENGTH_HIGH),
        (_IF_ABOVE, 3, 0, high),
        (_IF_EQUAL, 0, 3, high),
        (_LOAD, 0, 0, _LENGTH_LOW),
        (_IF_ABOVE, 0, 1, low),
        (_RETURN, 0, 0, _ERRNO | errno.ENOMEM),
        (_RETURN, 0, 0, _ALLOW),
    ]
    _install(steps)


def refuse_huge_descriptors() -> None:
    """Gives close() its EBADF at once. gVisor would first grow the process's table to that descriptor.

    Every tmux client closes INT_MAX, and the table for that keeps 32 MiB of the host's memory.
    """
    _install(
        [
            (_LOAD, 0, 0, _NUMBER),
            (_IF_EQUAL, 0, 3, _CLOSE[os.uname().machine]),
            (_LOAD, 0, 0, _DESCRIPTOR),
            (_IF_ABOVE, 0, 1, _MAX_DESCRIPTOR),
            (_RETURN, 0, 0, _ERRNO | errno.EBADF),
            (_RETURN, 0, 0, _ALLOW),
        ]
    )


def deny_user_namespaces() -> None:
    """In older releases, the root of any user namespace controls the network, and so can pose as the host.

    A filter cannot read the flags of clone3(). After ENOSYS, programs use clone(), as they do under Docker.
    """
    machine = os.uname().machine
    _install(
        [
            (_LOAD, 0, 0, _NUMBER),
            (_IF_EQUAL, 0, 1, _CLONE3),
            (_RETURN, 0, 0, _ERRNO | errno.ENOSYS),
            (_IF_EQUAL, 1, 0, _CLONE[machine]),
            (_IF_EQUAL, 0, 4, _UNSHARE[machine]),
            (_LOAD, 0, 0, _CLONE_FLAGS),
            (_AND, 0, 0, _CLONE_NEWUSER),
            (_IF_EQUAL, 0, 1, _CLONE_NEWUSER),
            (_RETURN, 0, 0, _ERRNO | errno.EPERM),
            (_RETURN, 0, 0, _ALLOW),
        ]
    )


def deny_file_capabilities() -> None:
    """gVisor cannot store them, and says ENOTSUP, which fails a pull. After EPERM, Docker goes on without.

    A filter cannot read the attribute's name, so this goes by the two sizes that its value can have.
    """
    _install(
        [
            (_LOAD, 0, 0, _NUMBER),
            (_IF_EQUAL, 0, 4, _LSETXATTR[os.uname().machine]),
            (_LOAD, 0, 0, _VALUE_SIZE),
            (_IF_EQUAL, 1, 0, 20),
            (_IF_EQUAL, 0, 1, 24),
            (_RETURN, 0, 0, _ERRNO | errno.EPERM),
            (_RETURN, 0, 0, _ALLOW),
        ]
    )


def hide_attributes_from_docker() -> None:
    """For a release that `cannot_read_link_attributes`. After ENOTSUP, Docker copies a layer without them.

    This goes by the size of Docker's buffer.
    """
    _install(
        [
            (_LOAD, 0, 0, _NUMBER),
            (_IF_EQUAL, 0, 3, _LGETXATTR[os.uname().machine]),
            (_LOAD, 0, 0, _VALUE_SIZE),
            (_IF_EQUAL, 0, 1, 128),
            (_RETURN, 0, 0, _ERRNO | errno.ENOTSUP),
            (_RETURN, 0, 0, _ALLOW),
        ]
    )


def _install(steps: list[tuple[int, int, int, int]]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    if ctypes.CDLL(None).prctl(_PR_SET_SECCOMP, _MODE_FILTER, program, 0, 0):
        raise PermissionError("cannot set a seccomp filter")
