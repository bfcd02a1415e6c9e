import io
import os
import stat
import tarfile
from contextlib import suppress
from pathlib import Path
from tarfile import CHRTYPE, DIRTYPE, FIFOTYPE, GNUTYPE_SPARSE, LNKTYPE, REGTYPE, SYMTYPE, XHDTYPE

import pytest

from space.client import unpacking
from space.client.archives import PIECE_BYTES, pack, size_of
from space.client.unpacking import Unpacker
from space.model.errors import GuestError, HostError, InvalidRequest

END = bytes(1024)


def member(name, kind=REGTYPE, target="", data=b"", **fields):
    info = tarfile.TarInfo(name)
    info.type, info.linkname, info.size = kind, target, len(data)
    for key, value in fields.items():
        setattr(info, key, value)
    return info.tobuf(tarfile.PAX_FORMAT) + data + bytes(-len(data) % 512)


def unpack(destination, data, step=100_000, **options):
    with Unpacker(destination, **options) as unpacker:
        for at in range(0, len(data), step):
            unpacker.feed(data[at : at + step])
        unpacker.finish()


def described(top):
    found = {}
    for path in [top, *top.rglob("*")]:
        status = path.lstat()
        content = str(path.readlink()) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[str(path.relative_to(top))] = (status.st_mode, int(status.st_mtime), status.st_nlink, content)
    return found


@pytest.fixture
def source(tmp_path):
    top = tmp_path / "source"
    (top / "read-only/empty").mkdir(parents=True)
    for name in ["read-only/a", "new\nline", os.fsdecode(b"\xff\xfe"), "é" * 120, "back\\slash:"]:
        (top / name).write_bytes(os.fsencode(name))
    (top / "nothing").touch(0o751)
    os.utime(top / "nothing", (1234, 1234))
    (top / "hard").hardlink_to(top / ("é" * 120))
    (top / "link").symlink_to("../" + "x" * 200)
    (top / "loop").symlink_to(".")
    (top / "read-only").chmod(0o555)
    yield top
    for directory in tmp_path.glob("*/read-only"):  # Or pytest could not remove it without root.
        directory.chmod(0o755)


@pytest.fixture
def inside(tmp_path):
    """A destination, beside a directory that must stay as it is."""
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "secret").write_text("secret")
    (tmp_path / "inside").mkdir()
    before = described(outside)
    yield tmp_path / "inside"
    assert described(outside) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["inside", "outside"]
    assert not list(tmp_path.rglob(".space-*"))


@pytest.mark.parametrize("step", [1, 511, 100_000])
def test_a_directory_survives_the_trip_however_it_is_cut(source, tmp_path, step):
    data = b"".join(pack(source))
    assert len(data) == size_of(source)
    for _ in range(2):
        unpack(tmp_path / "copy", data, step)
        assert described(tmp_path / "copy") | {".": None} == described(source) | {".": None}


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_what_tarfile_writes_is_unpacked(source, tmp_path, form):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w|", format=form) as archive:
        archive.add(source, ".")
    unpack(tmp_path / "copy", data.getvalue())
    assert described(tmp_path / "copy") == described(source)


def test_only_the_source_itself_is_followed_and_fifos_are_left_out(source, tmp_path):
    expected = set(described(source))
    os.mkfifo(source / "fifo")
    (tmp_path / "alias").symlink_to(source)
    with tarfile.open(fileobj=io.BytesIO(b"".join(pack(tmp_path / "alias")))) as archive:
        assert archive.getnames()[0] == "."
        assert set(archive.getnames()) == expected


def test_a_large_file_goes_in_pieces_and_must_not_shrink(tmp_path):
    (tmp_path / "big").write_bytes(content := os.urandom(3 * PIECE_BYTES))
    pieces = list(pack(tmp_path / "big"))
    assert max(map(len, pieces)) == PIECE_BYTES
    unpack(tmp_path / "copy", b"".join(pieces))
    assert (tmp_path / "copy/big").read_bytes() == content
    next(lazy := pack(tmp_path / "big"))
    os.truncate(tmp_path / "big", 1)
    with pytest.raises(InvalidRequest, match="shrank"):
        list(lazy)


def test_a_missing_source_is_named(tmp_path):
    with pytest.raises(InvalidRequest, match=r"cannot read .*missing"):
        list(pack(tmp_path / "missing"))


OUT = member("out", SYMTYPE, "../outside")
REFUSED = [
    (member("../outside/x"), "outside the destination"),
    (member("a/../../outside/x"), "outside the destination"),
    (member("x", pax_headers={"path": "../outside/x"}), "outside the destination"),
    (OUT + member("out/x"), "through a link"),
    (OUT + member("out/x/y", DIRTYPE), "through a link"),
    (member("out", DIRTYPE) + OUT + member("out/secret"), "through a link"),
    (member("x", LNKTYPE, "../outside/secret"), "outside the destination"),
    (OUT + member("x", LNKTYPE, "out/secret"), "hard link"),
    (member("a") + member("a", SYMTYPE, "../outside/secret") + member("x", LNKTYPE, "a"), "hard link"),
    (member(".", SYMTYPE, "outside"), "replace the destination"),
    (member("a/b") + member("a", data=b"x"), "not empty"),
    (member("a/b") + member("a", SYMTYPE, "../outside"), "not empty"),
    (member("a", GNUTYPE_SPARSE), "sparse"),
    (member("a", pax_headers={"GNU.sparse.major": "1"}), "sparse"),
    (member("a", b"V"), "unknown type"),
    (member("a", SYMTYPE), "empty"),
    (member("a", pax_headers={"path": "a\0b"}), "NUL"),
    (member("a", pax_headers={"size": "-1"}), "negative"),
    (member("a", pax_headers={"mtime": "soon"}), "damaged"),
    (member("a", XHDTYPE, data=b"0 path=a\n"), "damaged"),
    (member("a", XHDTYPE, size=2**30), "header of more than"),
    (member("a/" * 257), "deep"),
    (member("a" * 300), "too long"),
    (member("a" * 5000), "name of more than"),
    (b"x" * 512, "damaged"),
    (bytes(512) + member("a"), "after its end"),
    (bytes(2**20), "after its end"),
]


@pytest.mark.parametrize(("data", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_hostile_archive_is_refused(inside, data, cause):
    with pytest.raises(GuestError, match=cause):
        unpack(inside, data + END)


def test_an_absolute_name_is_refused(inside):
    with pytest.raises(GuestError, match="outside the destination"):
        unpack(inside, member(str(inside.parent / "outside/x")) + END)


@pytest.mark.parametrize("data", [member("out/x"), member("x", LNKTYPE, "old")], ids=["symlink", "file"])
def test_what_an_earlier_archive_left_is_not_trusted(inside, data):
    unpack(inside, OUT + member("old") + END)
    with pytest.raises(GuestError):
        unpack(inside, data + END)


def test_links_are_replaced_and_never_followed(inside):
    (inside / "a").symlink_to("../outside/secret")
    swapped = member("b", DIRTYPE, mode=0o777) + member("b", SYMTYPE, "../outside")
    unpack(inside, member("a", data=b"new") + swapped + OUT + member("out", DIRTYPE, mode=0o777) + END)
    assert (inside / "a").read_bytes() == b"new"
    assert [path.name for path in inside.iterdir() if path.is_symlink()] == ["b"]


def test_a_filesystem_that_ignores_case_gives_no_way_out(inside, monkeypatch):
    lstat = Path.lstat
    monkeypatch.setattr(Path, "lstat", lambda path: lstat(path.with_name(path.name.lower())))
    with pytest.raises(GuestError, match="through a link"):
        unpack(inside, OUT + member("OUT/x") + END)


@pytest.mark.parametrize("kind", [REGTYPE, DIRTYPE, SYMTYPE])
def test_names_that_differ_only_in_case_do_not_replace_each_other(inside, monkeypatch, kind):
    lstat = Path.lstat
    monkeypatch.setattr(Path, "lstat", lambda path: lstat(path.with_name(path.name.lower())))
    unpack(inside, member("a", data=b"old") + member("b", LNKTYPE, "a") + member("a", data=b"newer") + END)
    with pytest.raises(HostError, match="A would replace another file"):
        unpack(inside, member("a", data=b"kept") + member("A", kind, "b") + END)
    assert sorted(path.read_text() for path in inside.iterdir()) == ["kept", "old"]


@pytest.mark.parametrize("name", ["..\\x", "C:x", "a/C:/x", "a:stream", ".. /x", "a.", "NUL", "a/com1.txt"])
def test_names_that_windows_reads_differently_are_refused_there(inside, monkeypatch, name):
    unpack(inside, member(name) + END)
    monkeypatch.setattr(unpacking, "_ON_WINDOWS", True)
    unpack(inside, member("./console/a.txt") + END)
    with pytest.raises(GuestError, match="on Windows"):
        unpack(inside, member(name) + END)


@pytest.mark.usefixtures("requires_root")  # Only root could keep the owner.
def test_privileges_are_dropped_and_the_destination_keeps_its_mode(inside):
    inside.chmod(0o750)
    directories = member(".", DIRTYPE, mode=0o777) + member("d", DIRTYPE, mode=0o3755)
    file = member("f", mode=0o6755, uid=1234, pax_headers={"mtime": "nan"}) + member("f", LNKTYPE, "f")
    unpack(inside, directories + file + member("c", CHRTYPE) + member("p", FIFOTYPE) + END)
    modes = {name: stat.S_IMODE(mode) for name, (mode, *_) in described(inside).items()}
    assert modes == {".": 0o750, "d": 0o755, "f": 0o755}
    assert (inside / "f").stat().st_uid == os.getuid()


@pytest.mark.parametrize("length", [0, 100, 600, 1536, 2048])
def test_an_archive_that_is_cut_short_leaves_no_half_file(inside, length):
    (inside / "a").write_bytes(b"old")
    with pytest.raises(GuestError, match="cut short"):
        unpack(inside, (member("a", data=bytes(1024)) + END)[:length])
    assert (inside / "a").read_bytes() in (b"old", bytes(1024))


def test_giving_up_leaves_nothing_and_cannot_be_resumed(inside):
    with suppress(KeyError), Unpacker(inside) as unpacker:
        unpacker.feed(member("a", size=10))
        raise KeyError
    assert not list(inside.iterdir())
    with pytest.raises(GuestError, match="already"):
        unpacker.feed(END)


def test_bytes_and_entries_are_bounded(inside, monkeypatch):
    data = member("a", data=b"12") + member("b", data=b"34") + END
    monkeypatch.setattr(unpacking, "MAX_ENTRIES", 2)
    unpack(inside, data, max_bytes=4)
    with pytest.raises(GuestError, match="more than 3 bytes"):
        unpack(inside, data, max_bytes=3)
    with pytest.raises(GuestError, match="more than 2 entries"):
        unpack(inside, member("x/y/z") + END)
