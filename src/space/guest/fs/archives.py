"""The call that unpacks a tar archive."""

import errno
import gzip
import io
import os
import stat
import tarfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from space.guest.accounts import find_account
from space.guest.fs import attributes, members
from space.guest.fs.compressed_list import CompressedList
from space.guest.fs.host_connection import HostConnection
from space.guest.fs.packing import PORTABLE_ATTRIBUTES, shorten
from space.guest.fs.registry import handles
from space.guest.fs.staging import Staging
from space.guest.fs.writing import errors_for, os_error
from space.guest.protocol import MAX_DATA_BYTES, OK, CallError, FileOp, Message


class _Metadata(NamedTuple):
    owner: tuple[int, int] | None
    mode: int | None
    modified_ns: int
    attributes: dict[str, str]

    def apply(self, path: Path) -> None:
        if self.owner:
            os.lchown(path, *self.owner)
        if self.mode is not None:
            path.chmod(self.mode)
        os.utime(path, ns=(self.modified_ns, self.modified_ns), follow_symlinks=False)
        for name, value in self.attributes.items():
            with suppress(OSError):
                attributes.write(path, {name: os.fsencode(value)})


@handles(FileOp.UNPACK)
def unpack(host: HostConnection, **fields: Any) -> Message:
    staging = Staging()
    try:
        _unpack(host, staging, **fields)
    except BaseException:
        staging.undo()
        raise
    return OK


def _unpack(
    host: HostConnection,
    staging: Staging,
    path: str,
    name: str | None,
    owner: str | None,
    keeps_owners: bool,
    restamps: bool,
    parents_mode: int | None,
    is_exact: bool,
    is_layer: bool = False,
    **_: object,
) -> None:
    """`name` renames the only member. Files belong to `owner`, if there is one.

    With `restamps`, existing directories also get the archive's owners and modes. `parents_mode` is the mode
    of the directories that are created to hold the archive. With `is_layer`, the archive goes on top as an
    image's layer would, so it must list every directory before its contents.
    """
    top = Path(path)
    for target in (*reversed(top.parents), top) if is_layer else ():
        _make_way(staging, target, for_directory=True)
    new = [target for target in (top, *top.parents) if not target.is_dir()]
    staging.make_directory(top)
    account = find_account(owner) if owner else None
    host.reply(OK)
    directories = CompressedList()

    def metadata_of(member: tarfile.TarInfo) -> _Metadata:
        own = (member.uid, member.gid) if keeps_owners else None
        return _Metadata(
            (account.uid, account.gid) if account else own,
            None if member.issym() else stat.S_IMODE(member.mode),
            members.modified_ns_of(member),
            {
                name: value
                for name, value in members.attributes_of(member).items()
                if is_exact or name.startswith(PORTABLE_ATTRIBUTES)
            },
        )

    for target in new:
        if account:
            os.chown(target, account.uid, account.gid)
        if parents_mode:
            target.chmod(parents_mode)
    stream = io.BufferedReader(host, MAX_DATA_BYTES)
    try:
        source = gzip.GzipFile(fileobj=stream) if stream.peek(1)[:1] == b"\x1f" else stream
        for archive, member in members.read(source):
            target = _member_path(top, name or member.name)
            with errors_for(target):
                if is_layer:
                    _make_way(staging, target, for_directory=member.isdir())
                if member.isdir():
                    is_new = staging.make_directory(target, displaces=True) or target in new
                    if is_new or (restamps and not target.is_symlink()):
                        directories.append((str(target), metadata_of(member)))
                elif is_exact or not (member.ischr() or member.isblk()):
                    _stage(archive, member, target, top, staging, metadata_of(member))
        while stream.read(MAX_DATA_BYTES):
            pass
    except (*members.ERRORS, gzip.BadGzipFile, zlib.error) as error:
        raise CallError(
            "invalid_request", f"the archive is not a whole tar, plain or gzip: {error}"
        ) from None
    with host.heartbeats():
        staging.commit()
        for directory, fields in reversed(directories):
            _Metadata(*fields).apply(Path(directory))
        os.sync()  # The names, and the directories' modes and owners.


def _make_way(staging: Staging, path: Path, *, for_directory: bool) -> None:
    """Only two directories merge, and a symbolic link to one is not a directory."""
    if os.path.lexists(path) and stat.S_ISDIR(path.lstat().st_mode) != for_directory:
        staging.displace(path)


def _member_path(top: Path, name: str) -> Path:
    if ".." in name.split("/"):
        raise CallError("invalid_request", f"the archive's member {name[:200]} leaves its directory")
    return shorten(top / name.lstrip("/"))


def _stage(
    archive: tarfile.TarFile,
    member: tarfile.TarInfo,
    path: Path,
    top: Path,
    staging: Staging,
    metadata: _Metadata,
) -> None:
    """Creates any member but a directory, under a temporary name."""
    staging.make_directory(path.parent)
    old = path.lstat() if os.path.lexists(path) else None
    if old and stat.S_ISDIR(old.st_mode):
        raise os_error(errno.EISDIR, path)
    if not (member.isreg() or member.issym() or member.islnk() or member.isdev()):
        return
    linked = staging.find(_member_path(top, member.linkname)) if member.islnk() else None
    temporary = staging.add(path, bool(old))
    if linked == temporary:
        return
    temporary.unlink(missing_ok=True)
    if linked:
        if not (old and os.path.samestat(old, linked.lstat())):  # A rename would then do nothing.
            os.link(linked, temporary, follow_symlinks=False)
    elif member.isreg():
        with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            members.write_content(archive, member, file)
            metadata.apply(temporary)
            if old:  # gVisor's `sync` can miss a file that has been closed, and this one has more to lose.
                os.fsync(file.fileno())
    elif member.issym():
        os.symlink(member.linkname, temporary)  # noqa: PTH211
        metadata.apply(temporary)
    else:
        members.make_node(member, temporary)
        metadata.apply(temporary)
