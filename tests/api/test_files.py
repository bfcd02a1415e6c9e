import base64
import gzip
import json
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from space import Conflict
from space.model import limits
from space.model.ids import IdKind
from tests.harness.http import refusal
from tests.harness.oci import layer


@pytest.fixture
def call(server, sandbox):
    def call(verb, headers=None, **body):
        headers = {"Content-Type": "application/json", **(headers or {})}
        return server.http.post(
            f"/v1/sandboxes/{sandbox.id}/files{verb}", content=json.dumps(body), headers=headers
        )

    return call


def encoded(data):
    return base64.b64encode(data).decode()


def test_the_contracts_shapes(call):
    assert call(":mkdir", path="/c/d").json() == {"ok": True}
    assert call(":write", path="/c/d/a", data_base64=encoded(b"hello")).json() == {"bytes_written": 5}
    entries = [
        {"path": "/c/d/a", "data_base64": encoded(b"!"), "append": True},
        {"path": "/c/e/b", "data_base64": ""},
    ]
    assert call(":write_batch", entries=entries, parents=True).json() == {"files_written": 2}
    assert call("/rename", old_path="/c/e/b", new_path="/c/b").json() == {"ok": True}
    assert call(":read", path="/c/d/a", offset=4, length=100).content == b"o!"
    listed = call(":list", path="/c", depth=2).json()["entries"]
    assert [entry["path"] for entry in listed] == ["/c/b", "/c/d", "/c/d/a", "/c/e"]
    entry = call(":stat", path="/c/d/a").json()["entry"]
    assert entry == listed[2]
    assert (entry["name"], entry["file_type"], entry["size_bytes"], entry["mode"]) == ("a", "file", 6, 0o644)
    assert call(":remove", path="/c", recursive=True).json() == {"ok": True}
    missing = call(":write", path="/c/a", data_base64="")
    assert missing.status_code == 404
    assert {"key": "resource", "value": "path"} in missing.json()["details"]


def test_a_repeated_append_lands_once(call):
    for key in ("one", "one", "two"):
        assert call(
            ":write", {"Idempotency-Key": key}, path="log", data_base64="eA==", append=True
        ).is_success
    assert call(":read", path="log", length=9).content == b"xx"


@pytest.mark.parametrize(
    ("verb", "body", "field"),
    [
        (":stat", {"path": ""}, "path"),
        (":stat", {"path": "a\0b"}, "path"),
        (":stat", {"path": "\ud800"}, "path"),
        (":stat", {"path": "a" * 4096}, "path"),
        (":list", {"path": "/", "depth": 0}, "depth"),
        (":read", {"path": "a", "length": 2**24 + 1}, "length"),
        (":write", {"path": "a", "data_base64": "!"}, "data_base64"),
        (":write", {"path": "a", "data_base64": "", "apend": True}, "apend"),
        (":remove", {"path": "a", "recursve": True}, "recursve"),
    ],
)
def test_a_bad_request_names_its_field(api, verb, body, field):
    path, headers = f"/v1/sandboxes/{IdKind.SANDBOX.new()}/files{verb}", {"Content-Type": "application/json"}
    response = api.http.post(path, content=json.dumps(body), headers=headers)
    assert refusal(response) == (400, "invalid_request", field)


def test_a_write_in_json_has_its_own_limit(call):
    most = bytes(limits.MAX_INLINE_FILE_BYTES)
    assert call(":write", path="most", data_base64=encoded(most)).json() == {"bytes_written": len(most)}
    assert refusal(call(":write", path="most", data_base64=encoded(most + b"x")))[::2] == (400, "data_base64")


def test_an_offer_of_http_2_costs_a_request_nothing(server, sandbox):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    for content in (b"short", bytes(1_000_000), iter([b"in", b"parts"])):
        reply = server.http.put(
            f"/v1/sandboxes/{sandbox.id}/files?path=offered", content=content, headers=offer
        )
        assert reply.json()["entry"]["size_bytes"] == (len(content) if isinstance(content, bytes) else 7)


@pytest.mark.parametrize("directory", ["/tmp/kept", "/dev/shm/kept"], ids=["same", "another filesystem"])
def test_a_write_or_a_move_can_be_told_to_replace_nothing(sandbox, directory):
    files, source = sandbox.files, f"/tmp/source{len(directory)}"
    sandbox.run(f"mkdir -p {directory}/empty; cd {directory}; printf old >file; ln -s nowhere link").check()
    files.write(source, "new", replace=False)
    for name in ("file", "link"):
        with pytest.raises(Conflict, match="File exists"):
            files.write(f"{directory}/{name}", "new", replace=False)
    for name in ("file", "link", "empty"):
        with pytest.raises(Conflict, match="File exists"):
            files.move(source, f"{directory}/{name}", replace=False)
    files.move(source, f"{directory}/free", replace=False)
    assert sandbox.run("ls -A; cat file free", cwd=directory).stdout == "empty\nfile\nfree\nlink\noldnew"


def test_a_downloads_progress_has_no_total_that_it_exceeds(sandbox, tmp_path):
    totals = set()
    sandbox.files.download("/proc/version", tmp_path / "copy", on_progress=lambda _, total: totals.add(total))
    assert (totals, (tmp_path / "copy").read_text()[:5]) == ({None}, "Linux")


def test_ranges(server, sandbox):
    url = f"/v1/sandboxes/{sandbox.id}/files?path=page.html"
    assert server.http.put(f"{url}&mode=600", content=b"0123456789").json()["entry"]["mode"] == 0o600
    whole = server.http.get(url)
    assert (whole.headers["content-type"], whole.headers["content-disposition"]) == (
        "application/octet-stream",
        "attachment",
    )
    for headers, expected in (
        ({"Range": "bytes=2-4"}, (206, "bytes 2-4/10", b"234")),
        ({"Range": "bytes=7-"}, (206, "bytes 7-9/10", b"789")),
        ({"Range": "bytes=-2"}, (206, "bytes 8-9/10", b"89")),
        ({"Range": "bytes=8-99", "If-Range": whole.headers["etag"]}, (206, "bytes 8-9/10", b"89")),
        ({"Range": "bytes=8-99", "If-Range": '"other"'}, (200, None, whole.content)),
        ({"Range": "bytes=0-1,4-5"}, (200, None, whole.content)),
    ):
        reply = server.http.get(url, headers=headers)
        assert (reply.status_code, reply.headers.get("content-range"), reply.content) == expected
    beyond = server.http.get(url, headers={"Range": "bytes=10-"})
    assert (beyond.status_code, beyond.headers["content-range"]) == (416, "bytes */10")


def test_an_archives_extended_header_is_refused_by_its_stated_size(server, sandbox):
    header = tarfile.TarInfo("huge")
    header.type, header.size = tarfile.XHDTYPE, 2**32
    refused = server.http.put(f"/v1/sandboxes/{sandbox.id}/files/archive?path=/into", content=header.tobuf())
    assert (refused.status_code, "a header is too large" in refused.text) == (400, True)


def test_an_archive_may_be_gzip_and_must_be_whole(server, sandbox):
    url, tar = f"/v1/sandboxes/{sandbox.id}/files/archive?path=/into", layer(("a/b", "x" * 2000))
    assert server.http.put(url, content=gzip.compress(tar)).is_success
    for bad in (b"not a tar", tar[:1000], tar[:2560], tar[:2560] + b"x" * 1024, layer(("../out", ""))):
        assert refusal(server.http.put(url, content=bad))[0] == 400
    assert [(info.path, info.size_bytes) for info in sandbox.files.list("/into", depth=2)][1:] == [
        ("/into/a/b", 2000)
    ]
    assert not sandbox.files.exists("/out")


def test_a_download_that_is_cut_never_looks_whole_and_the_sdk_goes_on(server):
    sandbox = server.client.create()
    sandbox.run("mkdir d; head -c 80M /dev/zero >d/big").check()
    with server.http.stream("GET", f"/v1/sandboxes/{sandbox.id}/files/archive?path=d") as reply:
        sandbox.pause()
        with pytest.raises(httpx.TransportError):
            reply.read()
    with pytest.raises(Conflict, match="wake it first"):
        sandbox.files.stat("d")
    sandbox.wake()
    sizes = []

    def take(part):
        if not sizes:
            sandbox.pause()
            sandbox.wake()
        sizes.append(len(part))

    sandbox.files.read_into("d/big", take)
    assert sum(sizes) == 80 * 2**20


def test_another_organization_reaches_nothing(server, sandbox):
    with server.http_with(server.key_for("strangers")) as stranger:
        at = f"/v1/sandboxes/{sandbox.id}"
        replies = [
            stranger.get(f"{at}/files?path=/etc/passwd"),
            stranger.put(f"{at}/files/archive?path=/"),
            stranger.post(f"{at}/terminal-sessions", json={}),
            stranger.post(f"{at}/ports/80/open"),
            stranger.post("/v1/template-builds", json={"template": "stolen", "sandbox_id": sandbox.id}),
        ]
    assert [reply.status_code for reply in replies] == [404] * 5


@pytest.mark.slow
def test_a_stall_longer_than_every_deadline_loses_nothing(sandbox):
    sandbox.run("head -c 80M /dev/zero >stalled").check()
    sizes, stall_s = [], 110

    def parts():
        yield b"a"
        time.sleep(stall_s)
        yield b"b"

    def take(part):
        time.sleep(0 if sizes else stall_s)
        sizes.append(len(part))

    with ThreadPoolExecutor() as threads:
        upload = threads.submit(sandbox.files.write, "slow", parts())
        late = threads.submit(sandbox.run, f"sleep {stall_s}; wc -c", input=bytes(5_000_000))
        sandbox.files.read_into("stalled", take)
        assert (sum(sizes), upload.result().size_bytes, late.result().stdout) == (80 * 2**20, 2, "5000000\n")
