"""Errands with root's powers on a user's behalf: what they make is that user's. They answer in detail."""

import errno
import os
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path

from space.guest.accounts import Account, names_in
from space.guest.fs import attributes, files
from space.guest.fs.host_connection import HostConnection
from space.guest.fs.writing import os_error, target_at
from space.guest.protocol import MAX_ATTRIBUTE_BYTES, Message, Refusal, to_wire

_names_in = cache(names_in)


def inspect(request: Message, link: HostConnection) -> Message:
    return detailed(Path(request["path"]).absolute())


def inspect_all(request: Message, link: HostConnection) -> Message:
    return files.send_listing(request, link, detailed)


def put(request: Message, link: HostConnection) -> Message:
    path, account = Path(request["path"]).absolute(), request["account"]
    if request["path"].endswith("/"):
        raise os_error(errno.EISDIR, path)
    if request["parents"]:
        _make_directories(path.parent, account)

    def finish(fd: int) -> None:
        if request["mode"] is not None:
            os.fchmod(fd, request["mode"])
        prefix = request["attribute_prefix"]
        attributes.write(
            fd, {prefix + name: text.encode() for name, text in request["attributes"].items()}, prefix
        )

    with target_at(Path(os.path.realpath(path))) as target:
        if target.old and request["only_new"]:
            raise os_error(errno.EEXIST, path)
        if target.is_kernels and not request["root"]:
            target.set_value(link, finish)
        else:
            target.replace(link, finish, (account.uid, account.gid))
    return detailed(path)


def put_directory(request: Message, link: HostConnection) -> Message:
    path, account = Path(request["path"]).absolute(), request["account"]
    if path.exists() and not path.is_dir():
        raise Refusal("invalid_request", f"{path} exists, and is not a directory")
    if request["parents"]:
        _make_directories(path.parent, account)
    path.mkdir()
    _give(path, account)
    if request["mode"] is not None:
        path.chmod(request["mode"])
    return detailed(path)


def move(request: Message, link: HostConnection) -> Message:
    Path(request["path"]).lstat()  # Before any directory is made for it.
    _make_directories((target := Path(request["new_path"]).absolute()).parent, request["account"])
    files.rename(request, link)
    return detailed(target)


def permit(request: Message, link: HostConnection) -> Message:
    path = Path(request["path"]).absolute()
    os.chown(path, *(-1 if request[name] is None else request[name] for name in ("uid", "gid")))
    if request["mode"] is not None:
        path.chmod(request["mode"])
    return detailed(path)


def detailed(path: Path) -> Message:
    status, followed = path.lstat(), None
    with suppress(OSError):
        followed = path.stat()
    return files.entry_of(path) | {
        "type": "detailed_entry",
        "details": {
            "owner": _names_in("passwd").get(uid := str(status.st_uid), uid)[:256],
            "group": _names_in("group").get(gid := str(status.st_gid), gid)[:256],
            "own_mode": status.st_mode,
            "followed_mode": followed and followed.st_mode,
            "real_path": to_wire(os.path.realpath(path)) if stat.S_ISLNK(status.st_mode) else None,
            "accessed_at": status.st_atime,
            "changed_at": status.st_ctime,
            "attributes": _attributes(path),
        },
    }


def _attributes(path: Path) -> dict[str, str]:
    found, room = {}, MAX_ATTRIBUTE_BYTES
    for name, value in attributes.read(Path(os.path.realpath(path))).items():
        if name.startswith("user.") and (size := len(os.fsencode(name)) + len(value)) <= room:
            found[os.fsencode(name).decode(errors="replace")] = value.decode(errors="replace")
            room -= size
    return found


def _make_directories(path: Path, account: Account) -> None:
    for directory in reversed([each for each in (path, *path.parents) if not each.exists()]):
        with suppress(FileExistsError):
            directory.mkdir()
            _give(directory, account)


def _give(path: Path, account: Account) -> None:
    with suppress(PermissionError):  # The kernel's own files keep their owner.
        os.chown(path, account.uid, account.gid)
