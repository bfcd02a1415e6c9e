"""What the conformance suite leaves out, or expects as an earlier deepagents did it."""

import asyncio
import base64
import uuid

import pytest
from deepagents.backends import FilesystemBackend

from space import AsyncSandbox, NotFound, Sandbox
from space.integrations.deepagents import SpaceSandbox

TREE = (
    *("a.py", "b.txt", "file1.txt", "file10.txt", "fileA.txt", ".env", ".hidden.py"),
    *("src/main.py", "src/app/deep.py", "src/.secret", ".github/ci.yml", "dir.py/inner.txt", "a b/é.py"),
)
PATTERNS = (
    *("*", "*.py", "/*.py", "**/*.py", "src/*.py", "src/**/*.py", "src/**", "*/*.py", "**", "*.{py,yml}"),
    *(".*", "*.yml", "**/*.yml", ".github/*", "file?.txt", "file[0-9].txt", "file[!1].txt", "src", "no*"),
)


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox.create() as created:
        yield created


@pytest.fixture
def cwd(sandbox):
    sandbox.files.as_user("user").mkdir(path := f"/tmp/{uuid.uuid4().hex}")
    return path


@pytest.fixture
def backend(sandbox, cwd):
    return SpaceSandbox(sandbox, cwd=cwd, user="user")


def test_glob_agrees_with_deepagents_own_backend(backend, cwd, tmp_path):
    local = FilesystemBackend(tmp_path, virtual_mode=True)
    for name in TREE:
        assert (backend.write(name, "x").error, local.write(f"/{name}", "x").error) == (None, None)
    ours = {each: sorted(found["path"] for found in backend.glob(each, cwd).matches) for each in PATTERNS}
    theirs = {each: sorted(cwd + found["path"] for found in local.glob(each).matches) for each in PATTERNS}
    assert ours == theirs
    assert f"{cwd}/src/app/deep.py" in ours["*.py"]
    assert "traversal" in backend.glob("../*", cwd).error


def test_write_replaces_a_file(backend):
    assert [backend.write("note", text).error for text in ("first", "second")] == [None, None]
    assert backend.execute("cat note").output == "second"


def test_a_file_from_windows_reads_and_edits_like_any_other(backend, cwd):
    backend.upload_files([(f"{cwd}/note", b"\xef\xbb\xbfone\r\ntwo\r\nthree")])
    read = backend.read("note", offset=-1, limit=2)
    assert (read.file_data["content"], read.total_lines, read.next_offset) == ("one\ntwo", 3, 2)
    assert backend.edit("note", "one\ntwo", "1\n2").occurrences == 1
    assert backend.download_files([f"{cwd}/note"])[0].content == b"\xef\xbb\xbf1\r\n2\r\nthree"


def test_media_and_binary_files_are_base64(backend, cwd):
    for name, content in {"no-nul.pdf": b"%PDF-1.4\n", "program": b"\x7fELF\0\0"}.items():
        backend.upload_files([(f"{cwd}/{name}", content)])
        data = backend.read(name).file_data
        assert (data["encoding"], base64.b64decode(data["content"])) == ("base64", content)


def test_a_read_goes_past_a_huge_line(backend):
    backend.write("note", "x" * 600_000 + "\nend\n")
    first = backend.read("note")
    assert "truncated" in first.file_data["content"][-300:]
    assert backend.read("note", first.next_offset).file_data["content"] == "end"


def test_a_search_says_what_it_left_out(backend, cwd):
    backend.execute("mkdir .git locked; seq 3 | sed s/^/hit/ | tee a .git/b locked/c")
    exact, cut = (backend.grep("hit", max_count=count, glob="a") for count in (3, 2))
    assert (len(exact.matches), exact.truncated, len(cut.matches), cut.truncated) == (3, False, 2, True)
    backend.execute("chmod 0 locked")
    found = backend.grep("hit1")
    assert found.matches == [{"path": f"{cwd}/a", "line": 1, "text": "hit1"}]
    assert "locked" in found.error
    assert backend.glob("*", cwd).truncation_reason == "unreadable"


def test_delete_takes_a_tree_but_no_empty_path(backend, cwd):
    backend.write("tree/a/b", "x")
    assert backend.delete("").error
    assert backend.delete("tree").error is None
    assert backend.ls(cwd).entries == []
    assert "file_not_found" in backend.delete("tree").error


def test_mistakes_are_results_that_the_model_can_read(backend, cwd):
    backend.execute("mkfifo pipe; touch $'caf\\xe9'")
    assert "permission_denied" in backend.write("/etc/passwd", "x").error
    assert "is_directory" in backend.read(cwd).error
    assert "regular file" in backend.read("pipe").error
    assert "NUL" in backend.read("a\0b").error
    assert "Unicode" in backend.write("note", "\ud800").error
    assert "NUL" in backend.execute("echo \0").output
    assert [entry["path"] for entry in backend.ls(cwd).entries] == [f"{cwd}/caf?", f"{cwd}/pipe"]


def test_output_keeps_its_order(backend):
    done = backend.execute("echo a; echo b >&2; echo c; exit 3")
    assert (done.output, done.exit_code, done.truncated) == ("a\nb\nc\n", 3, False)
    assert "syntax error" in backend.execute("if").output


def test_long_output_keeps_both_ends(backend):
    done = backend.execute("seq 1000000")
    assert (done.output[:4], done.output[-8:], done.truncated) == ("1\n2\n", "1000000\n", True)
    assert "\n[4791744 bytes left out]\n" in done.output


def test_a_timeout_is_a_result(backend):
    done = backend.execute("sleep 1000", timeout=1)
    assert (done.exit_code, done.output) == (124, "Error: the command timed out after 1 s, and was killed.")


async def test_cancelling_kills_the_command(backend, sandbox, cwd):
    running = asyncio.ensure_future(backend.aexecute("touch started; sleep 1000"))
    while not sandbox.files.exists(f"{cwd}/started"):  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    running.cancel()
    await asyncio.wait([running])
    assert running.cancelled()
    while sandbox.processes():  # noqa: ASYNC110
        await asyncio.sleep(0.05)  # pytest's timeout ends this.


def test_a_sandbox_that_is_gone_ends_the_run():
    with Sandbox.create() as sandbox:
        backend = SpaceSandbox(sandbox)
    for call in (backend.execute, backend.read, backend.ls):
        with pytest.raises(NotFound):
            call("/bin/true")


async def test_an_async_sandbox_is_refused(sandbox):
    with pytest.raises(TypeError, match="AsyncSandbox"):
        SpaceSandbox(await AsyncSandbox.connect(sandbox.id))
