"""How the host joins the pages of a listing, and what it refuses of a guest's answers to file tools."""

import asyncio
import json
from contextlib import nullcontext
from unittest import mock

import pytest

from space.client import files as sdk
from space.dataplane import transfers
from space.guest.protocol import OK, FileOp, FrameKind
from space.model.errors import GuestError, InvalidRequest
from space.rpc.agent import file_tools
from space.rpc.agent.calls import CallStream
from space.rpc.agent.files import FilesClient
from space.rpc.agent.replies import FoundLine
from space.rpc.agent.timeouts import GuestTimeouts

MORE = {"type": "more", "after": "b"}
LINE = {"type": "line", "path": "/a", "line_number": 1, "text": "", "is_match": True, "is_cut": False}
LINES = {"type": "lines", "total_lines": 1, "has_more": False, "is_truncated": False, "is_cut": False}


def entry(name):
    numbers = dict.fromkeys(("size_bytes", "mode", "modified_at", "owner_uid", "owner_gid", "link_count"), 0)
    kind = {"file_type": "file", "symlink_target": None, "leads_to_directory": False}
    return {"type": "entry", "path": name, **numbers, **kind}


class Scripted(CallStream):
    _timeouts = GuestTimeouts()
    send = None

    def __init__(self, replies):
        self._replies = iter([*replies, OK])

    async def read_frame(self, timeout_s):
        reply = next(self._replies)
        return (
            (FrameKind.DATA, reply)
            if isinstance(reply, bytes)
            else (FrameKind.MESSAGE, json.dumps(reply).encode())
        )


def guest(*calls):
    return FilesClient(
        mock.Mock(**{"open_resumable.side_effect": [nullcontext(Scripted(each)) for each in calls]})
    )


@pytest.mark.parametrize(
    ("pages", "expected"),
    [([[]], ""), ([[entry("a"), entry("b"), MORE], [entry("c")]], "abc"), ([[entry("a"), MORE], []], "a")],
)
@pytest.mark.parametrize("key", [None, "entries"])
def test_pages_become_one_document(pages, expected, key):
    async def read():
        async with transfers.whole_listing(files, "/", 1, lambda found: found.path, key) as (_, _, parts):
            return json.loads(b"".join([part async for part in parts]))

    files = guest(*pages)
    assert asyncio.run(read()) == ({key: list(expected)} if key else list(expected))
    sent = [call.args[0]["after"] for call in files.agent.open_resumable.call_args_list]
    assert sent == [None, "b"][: len(pages)]


def test_the_sdk_follows_pages_but_not_for_ever(monkeypatch):
    page = {"entries": [entry("a") | {"name": "a", "modified_at": None}], "next_cursor": "next"}
    http = mock.AsyncMock(**{"call.side_effect": [page, page | {"next_cursor": None}]})
    assert len(asyncio.run(sdk.AsyncFiles(http, "sbx_1").list())) == 2
    assert http.call.await_args.args[2]["cursor"] == "next"
    monkeypatch.setattr(sdk, "MAX_READ_BYTES", 10_000)
    with pytest.raises(InvalidRequest, match="use list_page"):
        asyncio.run(sdk.AsyncFiles(mock.AsyncMock(**{"call.return_value": page}), "sbx_1").list())


def listing(files):
    return files.list_directory("/", 1)


def one_match(files):
    return file_tools.search(files, FileOp.GREP, FoundLine, 1, {})


def one_line(files):
    return file_tools.read_lines(files, "/a", 1, 1, 4, None)


@pytest.mark.parametrize(
    ("call", "honest", "hostile"),
    [
        (listing, [entry("a"), MORE], [MORE]),
        (listing, [entry("a"), MORE], [MORE, entry("a")]),
        (one_match, [LINE], [LINE, LINE]),
        (one_match, [LINE], [LINE | {"text": "x" * 9999}]),
        (one_match, [LINE], [entry("a")]),
        (one_line, [LINES, b"four\n"], [LINES, b"five5\n"]),
        (one_line, [LINES, b"four\n"], [LINES, b"a\nb\n"]),
    ],
)
def test_a_guest_cannot_send_more_than_was_asked_for(call, honest, hostile):
    assert asyncio.run(call(guest(honest)))
    with pytest.raises(GuestError, match="broke the protocol"):
        asyncio.run(call(guest(hostile)))
