"""The host's unpacker of volumes, outside its jail. tests/worker/test_shared_volumes.py runs it as root."""

import io
import os
import random
import socket
import stat
import tarfile
from contextlib import chdir, nullcontext
from pathlib import Path

import pytest

from space.guest.fs import members, packing
from space.images import volume_unpacker


class Download(io.BytesIO):
    heartbeats = nullcontext
    send = io.BytesIO.write

    def reply(self, message):
        pass

    def send_file(self, fd, offset, size):
        self.write(os.pread(fd, size, offset))


def packed(top):
    packing.pack(download := Download(), str(top), as_template=False, is_exact=True)
    return download.getvalue()


def unpack(tar, top):
    top.mkdir()
    with chdir(top):
        report = volume_unpacker.unpack(io.BytesIO(tar), listing := top.with_name("listing"))
        if report["namespaces"]:
            volume_unpacker.set_attributes(listing)
    return report


def fill(generator):
    """Makes a random tree in the working directory."""
    directories, linkable = [Path()], []
    for number in range(80):
        name = os.fsdecode(generator.choice([b"", b"\xff\n", b" ", b"-", b"n" * 250, "é".encode()]))
        path = generator.choice(directories) / f"{name}{number}"
        match generator.choice(["directory", "file", "file", "holes", "symlink", "link", "pipe", "socket"]):
            case "directory" if len(path.parts) < 8:
                path.mkdir(generator.choice([0o700, 0o755, 0o1777]))
                directories.append(path)
                os.setxattr(path, "user.kind", b"directory")
                continue
            case "link" if linkable:
                os.link(generator.choice(linkable), path, follow_symlinks=False)
            case "symlink":
                path.symlink_to(generator.choice(["/", "..", "nowhere"]))
            case "pipe":
                os.mkfifo(path)
            case "socket":
                with socket.socket(socket.AF_UNIX) as listener:
                    listener.bind("socket")
                Path("socket").rename(path)
            case "holes":
                with path.open("wb") as file:
                    file.seek(generator.randrange(2**20))
                    file.write(b"data")
                    file.truncate(2**21)
            case _:
                path.write_bytes(generator.randbytes(generator.choice([0, 1, 70_000])))
                os.setxattr(path, b"user.odd=%41\xff", generator.randbytes(9))
                path.chmod(generator.choice([0o600, 0o4755]))
        linkable.append(path)
    for path in (*directories, *linkable):
        os.utime(path, ns=(0, generator.randrange(2 * 10**18)), follow_symlinks=False)


@pytest.mark.parametrize("seed", range(5))
def test_what_is_unpacked_packs_to_the_same_tar(tmp_path, seed):
    (original := tmp_path / "original").mkdir()
    with chdir(original):
        fill(random.Random(seed))
        os.mkfifo("pipe")
        for _ in range(25):  # Longer than the kernel's limit on a path.
            Path("d" * 200).mkdir()
            os.chdir("d" * 200)
        Path("deep").write_text("deep")
        os.link("deep", original / "shallow")
    report = unpack(tar := packed(original), tmp_path / "copy")
    assert packed(tmp_path / "copy/data") == tar
    assert report == {
        "has_devices_or_pipes": True,
        "highest_id": max(os.getuid(), os.getgid()),
        "namespaces": ["user"],
    }
    sizes = [path.lstat() for path in (tmp_path / "copy/data").iterdir()]
    assert all(status.st_blocks < 1024 for status in sizes if stat.S_ISREG(status.st_mode))


def tar_of(*entries):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, kind, target in entries:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, target, 0o777
            member.uid, member.gid = os.getuid(), os.getgid()
            archive.addfile(member)
    return buffer.getvalue()


FILE, DIRECTORY, SYMLINK, LINK = tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE
WAY_OUT = ("out", SYMLINK, "../../outside")


@pytest.mark.parametrize(
    "entries",
    [
        [("../../outside/new", FILE, "")],
        [WAY_OUT, ("out/new", FILE, "")],
        [WAY_OUT, ("out", DIRECTORY, "")],
        [WAY_OUT, ("stolen", LINK, "out/kept")],
        [("stolen", LINK, "../../outside/kept")],
        [("out", SYMLINK, "../../outside/kept"), ("out", FILE, "")],
        [("out", SYMLINK, "../../outside/new"), ("out", FILE, "")],
        [(".", SYMLINK, "../outside")],
    ],
)
def test_no_member_reaches_outside(tmp_path, entries):
    (outside := tmp_path / "outside").mkdir(0o700)
    (outside / "kept").write_text("kept")
    before = packed(outside)
    with pytest.raises((OSError, ValueError)):
        unpack(tar_of(*entries), tmp_path / "copy")
    assert (packed(outside), (outside / "kept").stat().st_nlink) == (before, 1)


def test_a_tar_that_is_cut_short_is_never_marked_as_filled(tmp_path):
    tar = tar_of(("one", FILE, ""), ("two", FILE, ""))
    with pytest.raises(members.ERRORS):
        unpack(tar[: tarfile.BLOCKSIZE], tmp_path / "cut")
    unpack(tar, tmp_path / "whole")
    assert [(tmp_path / name / "filled").exists() for name in ("cut", "whole")] == [False, True]
