"""Home directories, odd names and huge directories, through the native API and E2B's."""

import json

import pytest

from space import InvalidRequest
from space.guest.protocol import MAX_LISTED_FILES
from space.model.ids import IdKind
from tests.harness.e2b_box import Box
from tests.harness.file_calls import make_tree
from tests.harness.http import refusal


@pytest.fixture(scope="module")
def box(shared_server):
    made = Box(shared_server, timeout=3600, envVars={"HOME": "relative"})
    yield made
    made.native.delete()


def test_a_tilde_is_the_users_home(box, tmp_path):
    files = box.native.files.as_user("user")
    assert files.write("~/tilde/x", "a").path == "/home/user/tilde/x"
    files.move("~/tilde/x", "~/tilde/y")
    assert box.native.files.edit("~user/tilde/y", "a", "b").path == "/home/user/tilde/y"
    files.download("~/tilde", tmp_path)
    assert (tmp_path / "y").read_text() == "b"
    assert files.write("./~/x", "").path == "/home/user/~/x"
    for path, expected in (("~/z", "/home/user/z"), ("./~/z", "/home/user/~/z")):
        written = box.http.post("/files", params={"path": path}, content="z", headers=box.headers)
        assert written.json()[0]["path"] == expected


def test_a_tilde_is_the_home_that_commands_have(server):
    sandbox = server.client.create(env={"HOME": "/srv/elsewhere"})
    assert sandbox.files.write("~/x", "").path == sandbox.run("printf %s ~/x").stdout == "/srv/elsewhere/x"
    assert sandbox.run("pwd", cwd="~").stdout == "/srv/elsewhere\n"


def test_a_multipart_upload_keeps_its_names(box):
    names = ["50%10off.txt", "100%00", "%1F%25%2F", 'a"b', "a\\b\\", "new\nline", "é; x=y"]
    parts = [("file", (f"/tmp/parts/{name}", name.encode())) for name in names]
    written = box.http.post("/files", files=parts, headers=box.headers).json()
    assert [each["name"] for each in written] == names
    assert [box.native.files.read_text(f"/tmp/parts/{name}") for name in names] == names

    as_go_sends_it = 'form-data; name="file"; filename="/tmp/parts/say \\"hi\\""'
    body = f"--b\r\nContent-Disposition: {as_go_sends_it}\r\n\r\nx\r\n--b--\r\n"
    headers = box.headers | {"Content-Type": "multipart/form-data; boundary=b"}
    assert box.http.post("/files", content=body, headers=headers).json()[0]["name"] == 'say "hi"'


@pytest.mark.exhaustive
def test_a_directory_larger_than_a_page_is_listed_whole(box):
    names = [f"{number:05}" for number in range(MAX_LISTED_FILES + 1)]
    box.native.run(
        f"mkdir /dev/shm/huge; cd /dev/shm/huge; seq -w 0 {MAX_LISTED_FILES} | xargs touch"
    ).check()
    assert [entry.name for entry in box.native.files.list("/dev/shm/huge")] == names
    listed = box.http.post(
        "/filesystem.Filesystem/ListDir", json={"path": "/dev/shm/huge"}, headers=box.headers
    )
    assert [entry["name"] for entry in listed.json()["entries"]] == names


def test_a_page_can_end_at_any_name(box):
    files = box.native.files
    for name in ("a/\udcff", "b"):
        files.write(f"/tmp/pages/{name}", "")
    first = files.list_page("/tmp/pages", depth=2, limit=2)
    second = files.list_page("/tmp/pages", depth=2, cursor=first.next_cursor)
    assert [[entry.name for entry in page.entries] for page in (first, second)] == [["a", "\udcff"], ["b"]]
    assert second.next_cursor is None
    with pytest.raises(InvalidRequest, match="cursor"):
        files.list_page("/tmp/pages", cursor="b")


def test_a_copy_leaves_out_the_same_files_both_ways(server, box, tmp_path):
    names = ["a.log", "keep.log", "\udcff.tmp", "src/b.log", "src/c", "src/d", "build/e"]
    rules = {".gitignore": "*.log\n!keep.log\n", "src/.gitignore": "/c\n"}
    source = make_tree(tmp_path / "source", dict.fromkeys(names, "") | rules)
    expected = {".gitignore", "keep.log", "src", "src/.gitignore", "src/d"}
    options, remote = ["--gitignore", "--exclude", "build/", "--exclude", "\udcff.*"], f"{box.native_id}:/tmp"
    server.cli("cp", *options, str(source), f"{remote}/up")
    assert {
        each.path.removeprefix("/tmp/up/") for each in box.native.files.list("/tmp/up", depth=9)
    } == expected
    box.native.files.upload(source, "/tmp/all")
    server.cli("cp", *options, f"{remote}/all", str(down := tmp_path / "down"))
    assert {str(path.relative_to(down)) for path in down.rglob("*")} == expected
    refused = server.http.get(f"/v1/sandboxes/{box.native_id}/files/archive?path=/tmp/all&exclude=[")
    assert refusal(refused) == (400, "invalid_request", "exclude")


def test_the_command_line_edits_searches_and_reads(server, box):
    box.native.files.write("/tmp/tools/a.py", "one\ntwo\ntwo\n")
    top = f"{box.native_id}:/tmp/tools"
    assert (
        server.cli("file", "edit", f"{top}/a.py", "two", "2", "--all").stdout
        == "Replaced 2 in /tmp/tools/a.py\n"
    )
    read = server.cli("file", "read", f"{top}/a.py", "--start-line", "2", "--limit", "1")
    assert (read.stdout, read.stderr) == ("2\n", "space: The file goes on at line 3.\n")
    found = server.cli("file", "grep", "-C1", "--limit", "1", r"\d", top)
    assert found.stdout == "/tmp/tools/a.py-1-one\n/tmp/tools/a.py:2:2\n"
    assert "stopped early" in found.stderr
    nothing = server.cli("file", "glob", "*.js", top, "--json", check=False)
    assert (nothing.returncode, json.loads(nothing.stdout)["entries"]) == (1, [])


@pytest.mark.parametrize(
    ("verb", "body", "field"),
    [
        (":edit", {"path": "a", "old_text": "", "new_text": ""}, "old_text"),
        (":edit", {"path": "a", "old_text": "a", "new_text": "\udcff"}, "new_text"),
        ("/edit", {"path": "a", "old_text": "a", "new_text": "", "all": True}, "all"),
        (":read_lines", {"path": "a", "start_line": 0}, "start_line"),
        (":read_lines", {"path": "a", "offset": 5}, "offset"),
        (":glob", {"pattern": ""}, "pattern"),
        (":grep", {"pattern": "a" * 4097}, "pattern"),
        (":grep", {"pattern": "a", "timeout_s": 1e9}, "timeout_s"),
        (":grep", {"pattern": "a", "git_ignore": True}, "git_ignore"),
    ],
)
def test_a_bad_request_names_its_field(api, verb, body, field):
    path, headers = f"/v1/sandboxes/{IdKind.SANDBOX.new()}/files{verb}", {"Content-Type": "application/json"}
    assert refusal(api.http.post(path, content=json.dumps(body), headers=headers)) == (
        400,
        "invalid_request",
        field,
    )
