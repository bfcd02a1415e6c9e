"""How a stream ends with its sandbox, over plain HTTP. python/ and javascript/ have the SDKs' errors."""

import json

import pytest

from space.api.e2b.errors import STREAM_TYPE, frame
from tests.harness.e2b_box import Box

ENDS = {
    "delete": lambda server, box: box.native.delete(),
    "crash": lambda server, box: server.machine(box.native)[1].kill(),
}
STREAMS = {
    "/process.Process/Start": {"process": {"cmd": "sleep", "args": ["3600"]}},
    "/filesystem.Filesystem/WatchDir": {"path": "/tmp"},
}


def last_frame(data):
    while data[0] != 2:
        data = data[5 + int.from_bytes(data[1:5], "big") :]
    return json.loads(data[5:])


@pytest.mark.parametrize("end", ENDS)
def test_the_health_check_agrees_as_soon_as_the_stream_has_ended(server, end):
    box, started = Box(server), []
    for path, message in STREAMS.items():
        headers = box.headers | {"Content-Type": STREAM_TYPE}
        request = box.http.build_request("POST", path, content=frame(message), headers=headers)
        parts = box.http.send(request, stream=True).iter_bytes()
        started.append((next(parts), parts))
    ENDS[end](server, box)
    for first, rest in started:
        error = last_frame(first + b"".join(rest))["error"]
        assert (error["code"], "ended before the stream completed" in error["message"]) == (
            "unavailable",
            True,
        )
        assert box.http.get("/health", headers=box.headers).status_code == 502
