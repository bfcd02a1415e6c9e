"""Follows a template's build to its end, across broken connections."""

import sys
import time
from collections.abc import Callable
from typing import Any

from space.client.http import MAX_OUTAGE_S, Http, error_from
from space.client.sse import Events
from space.model.errors import OperationFailed, ServiceUnavailable

OnLog = Callable[[str], object]
"""Gets each line, without its ending."""


def to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


async def follow(http: Http, build_id: str, on_log: OnLog) -> dict[str, Any]:
    """Passes the log's lines to `on_log`, and returns the build once it has ended."""
    url, after, deadline = f"{http.address.url}/v1/template-builds/{build_id}/logs", "0", None
    while True:
        try:
            events, deadline = Events(await http.open("GET", url, headers={"Last-Event-ID": after})), None
            try:
                while event := await events.next():
                    if event["type"] == "completed":
                        return dict(event["build"])
                    after = event["id"]
                    for line in event["text"].splitlines():
                        on_log(line)
            finally:
                await events.close()
        except ServiceUnavailable:
            deadline = deadline or time.monotonic() + MAX_OUTAGE_S
            if time.monotonic() > deadline:
                raise
        await http.transport.sleep(0.2)


def digest_of(build: dict[str, Any]) -> str:
    if build["error"]:
        raise OperationFailed(error_from(build["error"]).message, build_id=build["id"])
    return str(build["digest"])
