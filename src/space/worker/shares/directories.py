"""Decides whether a directory of the host may be shared, and opens it.

Each check is made on the descriptor that is then used, so renaming or relinking in between gains nothing.
"""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import space
from space.installation import DEFAULT_CONFIG_FILE, RUNTIME_ROOT
from space.model.host_mounts import IN_A_CLUSTER, HostMount, contains, require_root
from space.model.text import printable
from space.settings import Settings

FUSE_DEVICE = Path("/dev/fuse")
_KERNEL_DIRECTORIES = ("/proc", "/sys", "/dev")


def check(settings: Settings, mount: HostMount, directory_id: str | None = None) -> None:
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    if directory_id is not None and not directory_id.startswith(f"{boot_id}:"):
        raise mount.refusal("the server is on another machine")
    with opened(settings, mount) as fd:
        status = os.fstat(fd)
    if directory_id not in (None, f"{boot_id}:{status.st_dev}:{status.st_ino}"):
        raise mount.refusal("the server has another directory at that path")


@contextmanager
def opened(settings: Settings, mount: HostMount) -> Iterator[int]:
    """Yields an O_PATH descriptor of the directory, or raises the mount's refusal."""
    if settings.controller or settings.installation.is_joined:
        raise mount.refusal(IN_A_CLUSTER)
    require_root(settings.mount_roots, mount)
    if not FUSE_DEVICE.exists():
        raise mount.refusal(f"the server's host has no {FUSE_DEVICE}")
    with _walked(mount) as fds:
        _require_apart_from_space(settings, mount, [os.fstat(fd) for fd in fds])
        if below := next((each for each in _mount_points() if _is_below(mount.host_path, each)), None):
            raise mount.refusal(f"another filesystem is mounted in it, at {printable(below)}")
        yield fds[-1]


@contextmanager
def _walked(mount: HostMount) -> Iterator[list[int]]:
    """Opens each directory from / down. A root's own path gets no exception, as it may lie in another."""
    fds = [os.open("/", os.O_PATH)]
    try:
        for name in filter(None, mount.host_path.split("/")):
            try:
                fds.append(os.open(name, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=fds[-1]))
            except OSError as error:
                is_other = error.errno == errno.ENOTDIR
                why = "a symbolic link or a file, and not a directory" if is_other else error.strerror
                raise mount.refusal(f"{printable(name)}: {why}") from None
        yield fds
    finally:
        for fd in fds:
            os.close(fd)


def _require_apart_from_space(settings: Settings, mount: HostMount, way: list[os.stat_result]) -> None:
    """Compares inodes as well as paths, since a bind mount gives a directory a second path."""
    if any(contains(each, mount.host_path) for each in _KERNEL_DIRECTORIES):
        raise mount.refusal("it belongs to the host's kernel", is_forbidden=True)
    for private in (path.resolve() for path in _private_paths(settings, mount)):
        if (
            contains(mount.host_path, str(private))
            or any(_is_same(each, way[-1]) for each in private.parents)
            or any(_is_same(private, status) for status in way)
        ):
            raise mount.refusal("it overlaps the server's own data, settings or code", is_forbidden=True)


def _private_paths(settings: Settings, mount: HostMount) -> list[Path]:
    store = settings.object_store or ""
    paths = [
        settings.data_dir,
        settings.cache_dir,
        RUNTIME_ROOT,
        DEFAULT_CONFIG_FILE.parent,
        settings.tls_key_file,
        Path(store) if store.startswith("/") else None,
    ]
    if not mount.is_read_only:  # Root runs these.
        paths += [Path(space.__file__).parent, Path(sys.prefix), Path(sys.base_prefix)]
        paths += [settings.gvisor_dir, settings.firecracker_dir]
    return [path for path in paths if path]


def _is_same(path: Path, status: os.stat_result) -> bool:
    with suppress(OSError):
        return os.path.samestat(path.stat(), status)
    return False


def _is_below(directory: str, path: str) -> bool:
    return path != directory and contains(directory, path)


def _mount_points() -> Iterator[str]:
    for line in Path("/proc/self/mounts").read_bytes().split(b"\n")[:-1]:
        point = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), line.split(b" ")[1])
        yield os.fsdecode(point)
