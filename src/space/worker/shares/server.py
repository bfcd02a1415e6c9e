"""The process that serves one host directory over FUSE. It starts as root, and gives that up before it reads.

Arguments: descriptors of the FUSE device and of the directory, then the uid and gid that files show.
"""

import os
import resource
import sys

from space.linux import libc
from space.worker.shares import fuse
from space.worker.shares.filesystem import Filesystem


def main(device: int, tree: int, shown_uid: int, shown_gid: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    libc.unshare(libc.CLONE_NEWNET | libc.CLONE_NEWIPC | libc.CLONE_NEWPID)
    _confine(tree)
    filesystem = Filesystem(shown_uid, shown_gid)
    if not os.fork():  # The parent's exit tells the worker that the server runs.
        fuse.serve(device, filesystem)


def _confine(tree: int) -> None:
    """Leaves the process with the directory as its root, and its owner's rights and no others."""
    sys.meta_path.clear()  # The guest writes to what is about to be the root, so nothing may be imported.
    owner = os.fstat(tree)
    os.fchdir(tree)
    os.chroot(".")
    os.umask(0)
    os.setgroups([])
    os.setresgid(owner.st_gid, owner.st_gid, owner.st_gid)
    os.setresuid(owner.st_uid, owner.st_uid, owner.st_uid)
    libc.drop_capabilities()
    libc.forbid_tracing()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
    os._exit(0)
