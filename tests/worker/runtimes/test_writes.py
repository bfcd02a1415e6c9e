"""A write is whole or nothing, whatever cuts it, and a save cuts none."""

import io
import random
import tarfile
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from space import Conflict, FileEvent, Forbidden, InvalidRequest, ServiceUnavailable
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually

DATA = random.Random(0).randbytes(3_000_000)


def tar_of(*members):
    """Each is a name with a file's content, a link's type and target, or None for a directory."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.mode = 0o755
            if isinstance(content, bytes):
                member.size = len(content)
            else:
                member.type, member.linkname = content or (tarfile.DIRTYPE, "")
            archive.addfile(member, io.BytesIO(content) if member.size else None)
    return buffer.getvalue()


def contents(sandbox, directory):
    found = sandbox.files.list(directory, depth=9)
    return {
        info.path.removeprefix(f"{directory}/"): sandbox.files.read(info.path)
        if info.type == "file"
        else None
        for info in found
    }


def temporaries(sandbox, directory):
    return sum(info.name.startswith(".space-") for info in sandbox.files.list(directory, depth=9))


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize(
    "setup",
    ["chown user . file", "chown user .; chmod 4666 file", "chown user file"],
    ids=["own", "another's file", "another's directory"],
)
def test_a_cut_write_leaves_the_old_file_whoever_owns_it(sandbox, setup, append):
    top = sandbox.run(f"cd $(mktemp -d); chmod 755 .; echo old >file; {setup}; pwd").check().stdout.strip()
    files, before = sandbox.files.as_user("user"), sandbox.files.stat(path := f"{top}/file")

    def parts():
        yield DATA
        eventually(lambda: temporaries(sandbox, top), "the temporary file")
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        files.write(path, parts(), append=append)
    eventually(lambda: not temporaries(sandbox, top), "the temporary file to go")
    assert files.read(path) == b"old\n"

    after = files.write(path, DATA, append=append)
    assert contents(sandbox, top) == {"file": b"old\n" * append + DATA}
    assert (after.uid, after.gid, after.mode & 0o777) == (before.uid, before.gid, before.mode & 0o777)
    assert append or not after.mode & 0o4000


def test_a_write_gives_a_user_no_more_than_the_kernel_would(sandbox):
    sandbox.run("mkdir /shared; echo old >/shared/file; chmod 666 /shared/file").check()
    files = sandbox.files.as_user("user")
    for refused in (
        lambda: files.write("/shared/file", "new", mode=0o4755),
        lambda: files.write("/shared/file", "new", mode=0o4755, append=True),
        lambda: files.write("/shared/other", "new"),
        lambda: files.write("/shared/other", DATA, append=True),
    ):
        with pytest.raises(Forbidden):
            refused()
    assert contents(sandbox, "/shared") == {"file": b"old\n"}


def test_a_file_of_the_kernels_is_written_in_place(sandbox):
    sandbox.files.write(path := "/proc/sys/net/ipv4/ip_local_port_range", "20000 60000")
    assert sandbox.files.read(path).split() == [b"20000", b"60000"]


def test_an_archive_is_unpacked_whole_or_not_at_all(server, sandbox):
    def unpack(archive):
        return server.http.put(f"/v1/sandboxes/{sandbox.id}/files/archive?path=/unpacked", content=archive)

    sandbox.run("mkdir /unpacked; cd /unpacked; echo old | tee kept changed in-the-way").check()
    before = contents(sandbox, "/unpacked")
    archive = tar_of(
        ("changed", b"first"),
        ("changed", b"new"),
        ("in-the-way", None),
        ("deep/real/a", b"a"),
        ("soft", (tarfile.SYMTYPE, "deep/real")),
        ("soft/b", b"b"),
        ("hard", (tarfile.LNKTYPE, "changed")),
        ("last", DATA),
    )
    assert unpack(archive[:-100_000]).status_code == InvalidRequest.status
    assert contents(sandbox, "/unpacked") == before
    for _ in range(2):
        unpack(archive).raise_for_status()
        assert contents(sandbox, "/unpacked") == {
            **dict.fromkeys(("in-the-way", "deep", "deep/real", "soft")),
            "kept": b"old\n",
            "changed": b"new",
            "hard": b"new",
            "last": DATA,
            "deep/real/a": b"a",
            "deep/real/b": b"b",
        }
    assert sandbox.run("stat -c %h /unpacked/hard").stdout == "2\n"


def test_a_move_to_another_filesystem_that_fails_keeps_both_files(sandbox):
    sandbox.run(
        "mkdir -p /moved/full /dev/shm/from; echo old >/moved/full/f; echo new >/dev/shm/from/f"
    ).check()
    with pytest.raises(Conflict, match="not empty"):
        sandbox.files.move("/dev/shm/from", "/moved/full")
    assert contents(sandbox, "/moved") == {"full": None, "full/f": b"old\n"}
    sandbox.files.move("/dev/shm/from/f", "/moved/full/f")
    assert contents(sandbox, "/moved") == {"full": None, "full/f": b"new\n"}
    assert contents(sandbox, "/dev/shm/from") == {}


def test_transfers_wait_through_saves_and_no_copy_has_half_of_one(server, create):
    sandbox, may_end = create(), Event()
    url = f"/v1/sandboxes/{sandbox.id}/files"
    sandbox.run("mkdir /t /big; cd /t; echo old | tee appended replaced unpacked").check()
    sandbox.files.write("/big/file", big := DATA * 8)
    before = contents(sandbox, "/t")

    def put(route, data):
        def halves():
            yield data[: len(data) // 2]
            assert may_end.wait(WAIT_TIMEOUT_S)
            yield data[len(data) // 2 :]

        server.http.put(url + route, content=halves()).raise_for_status()

    with (
        ThreadPoolExecutor() as threads,
        server.http.stream("GET", f"{url}?path=/big/file") as file,
        server.http.stream("GET", f"{url}/archive?path=/big") as archive,
        sandbox.files.watch("/t/appended") as watch,
    ):
        try:
            uploads = [
                threads.submit(put, "?path=/t/appended&append=true", DATA),
                threads.submit(put, "?path=/t/replaced", DATA),
                threads.submit(put, "/archive?path=/t", tar_of(("unpacked", b"new"), ("new/file", DATA))),
            ]
            eventually(lambda: temporaries(sandbox, "/t") == 4, "the uploads to be under way")
            checkpoint, [child] = sandbox.checkpoint("halfway"), sandbox.fork()
            assert contents(child, "/t") == before
        finally:
            may_end.set()
        for upload in uploads:
            upload.result()
        assert next(watch) == FileEvent("modified", "/t/appended")
        assert file.read() == big
        with tarfile.open(fileobj=io.BytesIO(archive.read())) as received:
            assert received.extractfile("file").read() == big
    written = {"appended": b"old\n" + DATA, "replaced": DATA, "unpacked": b"new", "new/file": DATA}
    assert contents(sandbox, "/t") == written | {"new": None}
    sandbox.rollback(checkpoint)
    assert contents(sandbox, "/t") == before


def test_each_append_beside_saves_is_applied_once(create):
    sandbox, is_saved = create(), Event()

    def append(name):
        count = 0
        while not is_saved.is_set() or not count:
            sandbox.files.write(name, f"{count}\n", append=True)
            count += 1
        return count

    with ThreadPoolExecutor() as threads:
        counts = {name: threads.submit(append, name) for name in "ab"}
        try:
            for _ in range(3):
                sandbox.fork()[0].delete()
        finally:
            is_saved.set()
    for name, count in counts.items():
        assert sandbox.files.read_text(name).split() == list(map(str, range(count.result())))


def test_a_suspension_fails_an_upload_and_the_wake_has_none_of_it(create):
    sandbox = create()
    sandbox.files.write("/s/file", "old")

    def parts():
        yield DATA
        eventually(lambda: temporaries(sandbox, "/s"), "the temporary file")
        sandbox.suspend()
        yield b"more"

    with pytest.raises(ServiceUnavailable, match="paused, saved"):
        sandbox.files.write("/s/file", parts(), append=True)
    sandbox.wake()
    assert contents(sandbox, "/s") == {"file": b"old"}
