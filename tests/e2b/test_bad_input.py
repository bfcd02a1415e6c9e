"""Malformed uploads and streams, and a watcher that is not read, over plain HTTP."""

import gzip
import json

import pytest

from tests.harness.e2b_box import Box


@pytest.fixture(scope="module")
def box(shared_server):
    made = Box(shared_server)
    yield made
    made.native.delete()


@pytest.mark.parametrize(
    ("headers", "content", "words"),
    [
        ({"Content-Encoding": "gzip"}, gzip.compress(b"x" * 1000, mtime=0)[:-9], "cut short"),
        ({"Content-Encoding": "gzip"}, b"plain text", "not valid gzip"),
        ({"Content-Encoding": "br"}, b"x", "not supported"),
        ({"Content-Type": "multipart/form-data"}, b"x", "no boundary"),
        ({"Content-Type": "multipart/form-data; boundary=b"}, b"--b\r\n\0: x\r\n\r\n", "not valid multipart"),
        ({"Content-Type": "multipart/form-data; boundary=b"}, b"--b\r\nA: b\r\n\r\nx", "cut short"),
        pytest.param(
            {"Content-Type": "multipart/form-data; boundary=b"},
            b"--b\r\nA: b\r\n\r\n\r\n" * 101 + b"--b--\r\n",
            "more than 100 parts",
            id="many other parts",
        ),
        ({"X-Metadata-Big": "x" * 5000}, b"x", "at most 4096 bytes"),
    ],
)
def test_a_bad_upload_is_refused_by_its_cause(box, headers, content, words):
    answer = box.http.post("/files?path=f", headers=box.headers | headers, content=content)
    assert (answer.status_code, answer.json()["code"]) == (400, 400)
    assert words in answer.json()["message"]


@pytest.mark.parametrize(
    ("frames", "words"),
    [
        (b"\0\xff\xff\xff\xff", "exceeds"),
        (b"\0\0\0\0\x09{", "ends inside"),
        (b"\0\0\0\0\x01{", "not valid JSON"),
        (b"\1\0\0\0\x02{}", "compressed"),
        (b'\0\0\0\0\x0e{"process":{}}', "must not be empty"),
        (b'\0\0\0\0\x0a{"nice":1}', "nice is not supported"),
        (b"", "one message"),
    ],
)
def test_a_bad_stream_ends_with_its_cause(box, frames, words):
    headers = box.headers | {"Content-Type": "application/connect+json"}
    answer = box.http.post("/process.Process/Start", headers=headers, content=frames)
    error = json.loads(answer.content[5:])["error"]
    assert (answer.content[0], error["code"]) == (2, "invalid_argument")
    assert words in error["message"]


def test_a_watcher_that_is_not_read_says_that_changes_were_lost_and_goes_on(box):
    def call(method, **message):
        return box.http.post(f"/filesystem.Filesystem/{method}", headers=box.headers, json=message)

    # Deep, so that a few hundred events fill what is kept.
    deep = "/watched" + f"/{'d' * 250}" * 14
    box.native.run(f"mkdir -p {deep}").check()
    watcher = call("CreateWatcher", path="/watched", recursive=True).json()["watcherId"]
    box.native.run(f"cd {deep} && seq 700 | xargs mkdir").check()
    assert "some were lost" in call("GetWatcherEvents", watcherId=watcher).json()["message"]
    box.native.run("mkdir /watched/next").check()
    assert call("GetWatcherEvents", watcherId=watcher).json()["events"][-1]["name"] == "next"
