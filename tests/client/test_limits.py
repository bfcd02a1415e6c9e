"""What the SDK reads of a `.dockerignore`, and keeps of what a scripted server sends."""

import base64
import json
import tarfile

import pytest

from space import Client, InvalidRequest, Sandbox, ServiceUnavailable
from space.client import code, commands, files, unpacking
from space.client.build_context import pack_context
from space.model.dockerfile import ignore
from space.model.errors import GuestError
from space.model.limits import MIB
from tests.harness.scripted import answer_with, reply

END_OF_CELL = b'{"type": "end_of_execution"}\n'


@pytest.fixture
def sending(monkeypatch):
    """Makes a sandbox that answers every request with these parts."""
    with Client("http://127.0.0.1", "key") as client:

        def make(*parts):
            answer_with(monkeypatch, lambda _: reply(*parts, etag="1"))
            return Sandbox("sb_1", client)

        yield make


def test_a_dockerignore_has_a_size_limit(tmp_path):
    (tmp_path / ".dockerignore").write_text("#" * ignore.MAX_IGNORE_BYTES)
    assert b"".join(pack_context(tmp_path, None))
    (tmp_path / ".dockerignore").write_text(longer := "#" * (ignore.MAX_IGNORE_BYTES + 1))
    words = rf"\.dockerignore is longer than {ignore.MAX_IGNORE_BYTES} bytes"
    with pytest.raises(InvalidRequest, match=words):
        pack_context(tmp_path, None)
    with pytest.raises(InvalidRequest, match=words):
        ignore.Ignore(longer)


def test_a_dockerignores_comments_do_not_count_as_patterns(monkeypatch):
    monkeypatch.setattr(ignore, "MAX_PATTERNS", 2)
    assert ignore.Ignore("# Logs\n\na\nb\n").excludes("b")
    with pytest.raises(InvalidRequest, match="line 5: there are more than 2 patterns"):
        ignore.Ignore("# Logs\n\na\nb\nc\n")


def test_a_file_too_large_to_hold_can_be_read_in_pieces(sending, monkeypatch):
    monkeypatch.setattr(files, "MAX_READ_BYTES", MIB)
    assert len(sending(bytes(MIB)).files.read("it")) == MIB
    larger, pieces = sending(bytes(MIB), b"x"), []
    with pytest.raises(InvalidRequest, match="exceeds 1 MiB; use download or read_into"):
        larger.files.read("it")
    larger.files.read_into("it", pieces.append)
    assert sum(map(len, pieces)) == MIB + 1


@pytest.mark.parametrize(("last", "is_truncated"), [(b"34", False), (b"345", True)])
def test_a_result_keeps_the_start_of_each_stream(sending, monkeypatch, last, is_truncated):
    monkeypatch.setattr(commands, "MAX_RESULT_BYTES", 4)
    output = [("stdout", b"12"), ("stderr", b"abcd"), ("stdout", last)]
    events = [
        {"command": {"process_id": "1"}},
        *({"type": stream, "data_base64": base64.b64encode(data).decode()} for stream, data in output),
        {"type": "process_exited", "exit_code": 0, "status": "exited", "reason": None},
    ]
    result = sending(*(f"data: {json.dumps(event)}\n\n".encode() for event in events)).run("true")
    assert (result.stdout, result.stderr, result.truncated) == ("1234", "abcd", is_truncated)


def test_a_cells_event_has_a_size_limit(sending, monkeypatch):
    line = b'{"type": "stdout", "text": "x"}'
    monkeypatch.setattr(code, "_MAX_LINE_BYTES", len(line))
    assert sending(line, b"\n", END_OF_CELL).run_code("1").stdout == "x"
    with pytest.raises(ServiceUnavailable, match=f"an event of over {len(line)} bytes"):
        sending(line + b" ", b"\n", END_OF_CELL).run_code("1")


def test_an_archives_names_have_a_limit_in_all(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "MAX_NAMES_BYTES", 4)

    def unpack(*names):
        with unpacking.Unpacker(tmp_path) as unpacker:
            unpacker.feed(b"".join(tarfile.TarInfo(name).tobuf() for name in names) + bytes(1024))
            unpacker.finish()

    unpack("ab", "cd")
    with pytest.raises(GuestError, match="names have more than 4 bytes in all"):
        unpack("ab", "cde")
