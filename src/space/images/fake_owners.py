"""Lets mmdebstrap build a root filesystem without root. fakeroot remembers the owners of its files."""

from space.linux.commands import Argv

# fakeroot knows a file by its inode, and misses some removals. So the root is built on a tmpfs, which uses no
# inode's number twice. A real chown fails for an id that the namespace lacks, so it must not be tried.
_START = """
mkdir "$TMPDIR/memory"
mount -t tmpfs -o mode=755 scratch "$TMPDIR/memory"
TMPDIR="$TMPDIR/memory" FAKEROOTDONTTRYCHOWN=1 exec fakeroot -- "$@"
"""
# mmdebstrap's own mounts of these would need another id, or the host's network.
_SKIP = "--skip=chroot/mount/dev,chroot/mount/sys"
MMDEBSTRAP: Argv = ("unshare", "--ipc", "sh", "-ec", _START, "sh", "mmdebstrap", _SKIP)
"""It needs a mount namespace of its own."""

_DEVICES = "null zero full random urandom"
_LIBRARIES = '"${LD_LIBRARY_PATH%%:*}"'

# Packages' scripts run in the new root, so they need fakeroot's library there, and devices that are real.
HOOKS: Argv = (
    f'--setup-hook=mkdir -p "$1"{_LIBRARIES} && cp {_LIBRARIES}/*.so "$1"{_LIBRARIES}',
    f'--setup-hook=for name in {_DEVICES}; do mount --bind /dev/$name "$1/dev/$name"; done',
    f'--customize-hook=for name in {_DEVICES}; do umount "$1/dev/$name"; done',
    f'--customize-hook=rm -r "$1"{_LIBRARIES}',
)
