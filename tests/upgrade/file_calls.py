"""Makes every file call of both APIs once, for tests of agents of different ages."""

import tempfile
from pathlib import Path

import pytest

from space import FailedPrecondition


def check_native_calls(sandbox):
    files = sandbox.files
    files.mkdir("/tmp/native/a")
    files.write("/tmp/native/a/file", "one", mode=0o640)
    files.write("/tmp/native/a/file", "two", append=True)
    files.move("/tmp/native/a/file", "/tmp/native/a/moved")
    assert files.read("/tmp/native/a/moved", offset=1, length=4) == b"netw"
    assert files.stat("/tmp/native/a/moved").mode == 0o640
    assert [entry.name for entry in files.list("/tmp/native", depth=2)] == ["a", "moved"]
    with tempfile.TemporaryDirectory() as directory:
        files.download("/tmp/native/a", copy := Path(directory, "copy"))
        files.upload(copy, "/tmp/native/b")
    assert files.read("/tmp/native/b/moved") == b"onetwo"
    with files.watch("/tmp/native/b") as changes:
        files.remove("/tmp/native/b/moved")
        assert next(changes).path == "/tmp/native/b/moved"
    files.remove("/tmp/native", recursive=True)
    assert not files.exists("/tmp/native")


def check_later_calls_are_refused(sandbox):
    """The last release's agent lacks these, and must not carry out a part of one."""
    files = sandbox.files
    with tempfile.TemporaryDirectory() as directory:
        for attempt in (
            lambda: files.edit("/etc/hostname", "a", "b"),
            lambda: files.grep("a", "/etc"),
            lambda: files.write("~/file", ""),
            lambda: files.write("/tmp/new", "", replace=False),
            lambda: files.move("/etc/hostname", "/etc/passwd", replace=False),
            lambda: files.download("/etc", directory, gitignore=True),
        ):
            with pytest.raises(FailedPrecondition, match="earlier release"):
                attempt()


def check_envd_calls(server, sandbox):
    http = server.http_with(None)
    connected = server.http.post(f"/v2/sandboxes/{sandbox.id}/connect", json={}).raise_for_status()
    http.headers["X-Access-Token"] = connected.json()["envdAccessToken"]

    def call(method, **message):
        return http.post(f"/filesystem.Filesystem/{method}", json=message).raise_for_status().json()

    assert call("MakeDir", path="/opt/envd/a")["entry"]["owner"] == "user"
    assert http.post("/filesystem.Filesystem/MakeDir", json={"path": "/opt/envd/a"}).status_code == 409
    watcher = call("CreateWatcher", path="/opt/envd/a", includeEntry=True)["watcherId"]
    http.post("/files?path=/opt/envd/a/file", content="data").raise_for_status()
    first, *_ = call("GetWatcherEvents", watcherId=watcher)["events"]
    assert (first["name"], first["type"], first["entry"]["size"]) == ("file", "EVENT_TYPE_CREATE", "4")
    call("RemoveWatcher", watcherId=watcher)
    assert (
        call("Move", source="/opt/envd/a/file", destination="/opt/envd/b/moved")["entry"]["name"] == "moved"
    )
    assert call("Stat", path="/opt/envd/b")["entry"]["owner"] == "user"
    listed = call("ListDir", path="/opt/envd", depth=2)["entries"]
    assert [(entry["name"], entry["owner"]) for entry in listed] == [(n, "user") for n in ("a", "b", "moved")]
    assert http.get("/files?path=/opt/envd/b/moved").text == "data"
    call("Remove", path="/opt/envd")
    assert not sandbox.files.exists("/opt/envd")


def check_volume_calls(server, name):
    """A running sandbox must be the volume's writer, so that its agent serves the calls."""
    [volume_id] = [each["volumeID"] for each in server.http.get("/volumes").json() if each["name"] == name]
    http = server.http_with(server.http.get(f"/volumes/{volume_id}").json()["token"])

    def call(method, route, **options):
        return http.request(method, f"/volumecontent/{volume_id}/{route}", **options).raise_for_status()

    assert call("POST", "dir?path=/calls&mode=448").json()["mode"] == 0o700
    assert call("PUT", "file?path=/calls/a/file&uid=7", content="data").json()["uid"] == 7
    assert call("PATCH", "path?path=/calls/a/file", json={"gid": 8}).json()["gid"] == 8
    assert call("GET", "path?path=/calls/a").json()["uid"] == 7
    assert [entry["name"] for entry in call("GET", "dir?path=/calls&depth=2").json()] == ["a", "file"]
    assert call("GET", "file?path=/calls/a/file").text == "data"
    call("DELETE", "path?path=/calls")
    assert "calls" not in [entry["name"] for entry in call("GET", "dir?path=/").json()]
