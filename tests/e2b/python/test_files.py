import hashlib
import io
import random
from datetime import UTC, datetime

import e2b
import pytest
from e2b import FileType

from sdk import (
    IS_ASYNC,
    IS_NEW,
    Watch,
    async_only,
    chunks,
    eventually,
    http,
    new_only,
    sh,
    with_short_timeout,
)

BLOB = random.Random(0).randbytes(2_500_000)
ODD_NAMES = ["a b+c", "é 🚀", "100%25&x=?#", 'quo"te', "back\\slash", "semi;colon", "-dash"]


def test_a_write_makes_parents_and_gives_them_to_the_user(sandbox, folder):
    path = f"{folder}/a/b/note.txt"
    written = sandbox.files.write(path, "é\r\n")
    assert (written.name, written.path, FileType(written.type)) == ("note.txt", path, FileType.FILE)
    assert sandbox.files.read(path) == "é\r\n"
    modes = sh(sandbox, "stat -c '%U:%G %a' a a/b a/b/note.txt", cwd=folder).splitlines()
    assert modes == ["user:user 755", "user:user 755", "user:user 644"]


def test_a_write_replaces_the_content_and_keeps_the_mode(sandbox, folder):
    sh(sandbox, "echo something long >script; chmod 750 script", cwd=folder)
    sandbox.files.write(f"{folder}/script", "")
    assert sandbox.files.read(f"{folder}/script") == ""
    assert sandbox.files.get_info(f"{folder}/script").mode == 0o750


def test_relative_paths_start_at_the_users_home(sandbox):
    assert sandbox.files.write("relative", "user's").path == "/home/user/relative"
    assert sandbox.files.write("~/relative", "root's", user="root").path == "/root/relative"
    assert sandbox.files.read("../user/./relative") == "user's"
    assert sandbox.files.read("relative", user="root") == "root's"
    assert sandbox.files.get_info("relative", user="root").owner == "root"
    assert "/home/user/relative" in [entry.path for entry in sandbox.files.list(".")]


def test_calls_have_the_powers_of_root(sandbox):
    sandbox.files.write("/etc/made/by/files", "x")
    assert sandbox.files.get_info("/etc/made/by/files").owner == "user"
    assert sandbox.files.read("/etc/shadow").startswith("root:")
    sandbox.files.remove("/etc/made")
    assert not sandbox.files.exists("/etc/made")


def test_an_unknown_user_is_refused(sandbox):
    for call in (sandbox.files.read, sandbox.files.list, sandbox.files.make_dir):
        with pytest.raises(e2b.AuthenticationException):
            call("/tmp", user="stranger")
    with pytest.raises(e2b.AuthenticationException):
        sandbox.files.write("/tmp/x", "x", user="stranger")


@pytest.mark.parametrize(
    "options", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=["multipart", "octets", "gzip"]
)
@pytest.mark.parametrize("wrap", [bytes, io.BytesIO])
def test_bytes_arrive_unchanged(sandbox, folder, wrap, options):
    sandbox.files.write(f"{folder}/blob", wrap(BLOB), **options)
    assert sh(sandbox, f"sha256sum {folder}/blob")[:64] == hashlib.sha256(BLOB).hexdigest()


@pytest.mark.parametrize("gzip", [False, True])
def test_every_format_reads_the_same(sandbox, folder, gzip):
    sandbox.files.write_files(
        [
            {"path": f"{folder}/blob", "data": BLOB},
            {"path": f"{folder}/text", "data": io.StringIO("é" * 9999)},
        ]
    )
    assert sandbox.files.read(f"{folder}/text", gzip=gzip) == "é" * 9999
    assert sandbox.files.read(f"{folder}/blob", format="bytes", gzip=gzip) == BLOB
    assert b"".join(sandbox.files.read(f"{folder}/blob", format="stream", gzip=gzip)) == BLOB


@new_only
def test_an_upload_from_an_iterable_and_a_download_left_unfinished(sandbox, folder):
    sandbox.files.write(f"{folder}/blob", chunks(BLOB, b"", BLOB), gzip=True)
    with sandbox.files.read(f"{folder}/blob", format="stream") as stream:
        assert BLOB.startswith(next(iter(stream)))
    assert sandbox.files.read(f"{folder}/blob", format="bytes") == BLOB * 2


def test_a_file_whose_size_is_not_known_is_read(sandbox):
    assert "MemTotal" in sandbox.files.read("/proc/meminfo")


@pytest.mark.parametrize("octets", [False, True])
def test_many_files_with_odd_names(sandbox, folder, octets):
    files = [{"path": f"{folder}/sub/{name}", "data": name} for name in ODD_NAMES]
    written = sandbox.files.write_files(files, use_octet_stream=octets)
    assert [(info.path, info.name) for info in written] == [(file["path"], file["data"]) for file in files]
    assert [entry.name for entry in sandbox.files.list(f"{folder}/sub")] == sorted(ODD_NAMES)
    assert [sandbox.files.read(file["path"]) for file in files] == ODD_NAMES


def test_info(sandbox, folder):
    sh(sandbox, "printf 12345 >f; chmod 640 f; touch -d @1700000000 f; sudo chgrp root f", cwd=folder)
    info = sandbox.files.get_info(f"{folder}/f")
    assert (info.name, info.path, info.type, info.size) == ("f", f"{folder}/f", FileType.FILE, 5)
    assert (info.mode, info.permissions, info.owner, info.group) == (0o640, "-rw-r-----", "user", "root")
    assert info.modified_time.replace(tzinfo=UTC) == datetime.fromtimestamp(1_700_000_000, UTC)
    assert info.symlink_target is None
    assert sandbox.files.list(folder) == [info]

    info = sandbox.files.get_info(folder)
    assert (info.type, info.mode, info.permissions) == (FileType.DIR, 0o755, "drwxr-xr-x")


def test_a_list_goes_as_deep_as_asked_in_order(sandbox, folder):
    sh(sandbox, "mkdir -p b/d/e; touch c a .hidden b/z b/d/y", cwd=folder)

    def listed(**options):
        return [entry.path.removeprefix(f"{folder}/") for entry in sandbox.files.list(folder, **options)]

    assert listed() == listed(depth=None) == [".hidden", "a", "b", "c"]
    assert listed(depth=2) == [".hidden", "a", "b", "b/d", "b/z", "c"]
    assert listed(depth=9) == [".hidden", "a", "b", "b/d", "b/d/e", "b/d/y", "b/z", "c"]
    assert sandbox.files.list(f"{folder}/b/d/e") == []


def test_symbolic_links(sandbox, folder):
    sh(
        sandbox,
        "mkdir d; echo x >d/f; ln -s $PWD/d/f to-file; ln -s $PWD/d to-dir; ln -s no broken",
        cwd=folder,
    )
    listed = {entry.name: entry for entry in sandbox.files.list(folder)}
    for name, kind, target in [("to-file", FileType.FILE, "d/f"), ("to-dir", FileType.DIR, "d")]:
        entry = listed[name]
        assert entry == sandbox.files.get_info(f"{folder}/{name}")
        assert entry.symlink_target == f"{folder}/{target}"
        if IS_NEW:
            assert (entry.type, entry.symlink_target_type) == (FileType.SYMLINK, kind)
        else:
            assert entry.type == kind
    assert sandbox.files.exists(f"{folder}/broken")
    assert [entry.path for entry in sandbox.files.list(f"{folder}/to-dir")] == [f"{folder}/to-dir/f"]

    sandbox.files.write(f"{folder}/to-file", "through")
    sandbox.files.remove(f"{folder}/to-dir")
    assert sandbox.files.read(f"{folder}/d/f") == sandbox.files.read(f"{folder}/to-file") == "through"


def test_make_dir_rename_and_remove(sandbox, folder):
    assert sandbox.files.make_dir(f"{folder}/a/b") is True
    assert sandbox.files.make_dir(f"{folder}/a/b") is False
    sandbox.files.write_files([{"path": f"{folder}/a/b/{name}", "data": name} for name in "fg"])

    moved = sandbox.files.rename(f"{folder}/a", f"{folder}/new/parent")
    assert (moved.name, moved.path, moved.type) == ("parent", f"{folder}/new/parent", FileType.DIR)
    sandbox.files.rename(f"{moved.path}/b/f", f"{moved.path}/b/g")
    assert sandbox.files.read(f"{moved.path}/b/g") == "f"
    tree = sh(sandbox, "find * -printf '%p %u,'", cwd=folder)
    assert tree == "new user,new/parent user,new/parent/b user,new/parent/b/g user,"

    sandbox.files.remove(f"{folder}/new")
    sandbox.files.remove(f"{folder}/new")
    assert sandbox.files.list(folder) == []


def test_a_missing_path_is_not_found(sandbox):
    files = sandbox.files
    assert not files.exists("/no/such")
    for call in (
        files.read,
        files.get_info,
        files.list,
        lambda path: files.read(path, format="stream"),
        lambda path: files.rename(path, "/tmp/moved"),
        lambda path: Watch(sandbox, path),
    ):
        with pytest.raises(e2b.FileNotFoundException):
            call("/no/such")


def test_the_wrong_kind_of_path_is_an_invalid_argument(sandbox, folder):
    file = sandbox.files.write(f"{folder}/file", "kept").path
    for call in (
        lambda: sandbox.files.read(folder),
        lambda: sandbox.files.write(folder, "x"),
        lambda: sandbox.files.list(file),
        lambda: sandbox.files.make_dir(file),
        lambda: Watch(sandbox, file),
    ):
        with pytest.raises(e2b.InvalidArgumentException):
            call()
    assert sandbox.files.read(file) == "kept"


def test_a_full_disk_is_told_apart(create):
    sandbox = create()
    sh(sandbox, "fallocate -l $(df --output=avail -B1 . | tail -1) filler", cwd="/dev/shm")
    with pytest.raises(e2b.NotEnoughSpaceException):
        sandbox.files.write("/dev/shm/blob", BLOB)


@new_only
def test_metadata_follows_a_file_until_the_next_write(sandbox, folder):
    written = sandbox.files.write(f"{folder}/f", "x", metadata={"Author": "A b", "n": "1"})
    moved = sandbox.files.rename(written.path, f"{folder}/g")
    for info in (written, moved, sandbox.files.get_info(moved.path), *sandbox.files.list(folder)):
        assert info.metadata == {"author": "A b", "n": "1"}

    sandbox.files.write(moved.path, "y", metadata={"n": "2"}, gzip=True)
    assert sandbox.files.get_info(moved.path).metadata == {"n": "2"}
    assert sandbox.files.write(moved.path, "z").metadata is None
    assert sandbox.files.get_info(moved.path).metadata is None

    many = sandbox.files.write_files(
        [{"path": f"{folder}/{n}", "data": n} for n in "ab"], metadata={"k": "v"}
    )
    assert [sandbox.files.get_info(info.path).metadata for info in many] == [{"k": "v"}] * 2


def test_a_watch_reports_each_change_in_order(sandbox, folder):
    sandbox.files.make_dir(f"{folder}/sub")
    watch = Watch(sandbox, folder)
    sh(sandbox, "touch sub/unseen; echo x >a; chmod 600 a; mv a b; rm b", cwd=folder)
    watch.wait_for("remove", "b")
    expected = [("create", "a"), ("write", "a"), ("chmod", "a"), ("rename", "a"), ("create", "b")]
    assert [event for event in dict.fromkeys(watch.seen()) if event != ("chmod", "b")] == [
        *expected,
        ("remove", "b"),
    ]

    watch.handle.stop()
    if not IS_ASYNC:
        with pytest.raises(e2b.SandboxException, match="stopped"):
            watch.handle.get_new_events()


def test_a_recursive_watch_sees_uploads_and_new_directories(sandbox, folder):
    sandbox.files.make_dir(f"{folder}/old")
    watch = Watch(sandbox, folder.removeprefix("/home/user/"), recursive=True)
    sandbox.files.write(f"{folder}/old/f", "x")
    watch.wait_for("write", "old/f")
    sandbox.files.make_dir(f"{folder}/new")
    watch.wait_for("create", "new")
    sandbox.files.write(f"{folder}/new/g", "x")
    watch.wait_for("write", "new/g")
    assert {name for _, name in watch.seen()} <= {"old", "old/f", "new", "new/g"}
    watch.handle.stop()


@new_only
def test_a_watch_includes_entries(sandbox, folder):
    watch = Watch(sandbox, folder, include_entry=True, allow_network_mounts=True)
    sandbox.files.write(f"{folder}/f", "x")
    entry = watch.wait_for("write", "f").entry
    assert (entry.path, entry.type) == (f"{folder}/f", FileType.FILE)
    sandbox.files.remove(entry.path)
    assert watch.wait_for("remove", "f").entry is None
    watch.handle.stop()


@async_only
def test_a_watch_ends_at_its_timeout(sandbox, folder):
    watch = with_short_timeout(lambda timeout: Watch(sandbox, folder, timeout=timeout))
    [error] = eventually(lambda: watch.exits, "the watch to end")
    assert isinstance(error, e2b.TimeoutException)


@pytest.mark.parametrize("options", [{}, {"user": "root", "use_signature_expiration": 600}], ids=str)
def test_signed_urls_need_no_other_credential(sandbox, folder, options):
    path = f"{folder}/a b+é"
    sent = http.post(sandbox.upload_url(path, **options), files={"file": ("ignored", BLOB)})
    assert [info["path"] for info in sent.raise_for_status().json()] == [path]
    assert sandbox.files.get_info(path).owner == options.get("user", "user")
    assert http.get(sandbox.download_url(path, **options)).content == BLOB
    assert http.get(sandbox.download_url(f"{folder}/absent", **options)).status_code == 404


def test_a_signed_url_is_for_one_operation_until_it_expires(sandbox, folder):
    path = sandbox.files.write(f"{folder}/f", "kept").path
    refused = [
        http.get(sandbox.download_url(path, use_signature_expiration=-10)),
        http.post(sandbox.upload_url(path, use_signature_expiration=-10), files={"file": b"x"}),
        http.post(sandbox.download_url(path), files={"file": b"x"}),
        http.get(sandbox.upload_url(path)),
    ]
    assert [reply.status_code for reply in refused] == [401] * 4
    assert http.get(sandbox.download_url(path)).text == "kept"
