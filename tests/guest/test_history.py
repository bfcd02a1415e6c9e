"""Reading a command's output by byte offsets, and finding what commands have left."""

import asyncio
import os
import signal
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from space.guest.process import history
from space.guest.process.background import BackgroundLog, BackgroundLogs
from space.guest.process.leftovers import Leftovers
from space.guest.process.output import Gap, OutputLog, Outputs
from space.guest.process.spool import Spools
from space.guest.protocol import MAX_CHUNK_BYTES, MAX_PAGE_BYTES, CallError, FrameKind
from tests.harness.waiting import eventually

WRITES = st.lists(
    st.tuples(st.sampled_from([FrameKind.STDOUT, FrameKind.STDERR]), st.integers(1, MAX_CHUNK_BYTES)),
    max_size=40,
)


def filled(writes, directory=None):
    """Returns the log, all that was written, and the stream of each byte."""
    log = OutputLog(Outputs(128 * 1024, Spools(Path(directory)) if directory else None))
    whole, kinds = b"", b""
    for number, (kind, size) in enumerate(writes):
        log.append(kind, data := (bytes(range(number, 251)) * 400)[:size])
        whole, kinds = whole + data, kinds + bytes([kind]) * size
    return log, whole, kinds


def paged(process, offset, max_pieces=3):
    pieces = []
    while page := history._read(process, offset, history._size(process), max_pieces):
        assert len(page) <= max_pieces
        assert sum(len(piece.data) for piece in page) <= MAX_PAGE_BYTES
        assert all(0 < len(piece.data) <= MAX_CHUNK_BYTES for piece in page)
        pieces, offset = pieces + page, page[-1].offset + len(page[-1].data)
    return pieces


@given(WRITES, st.integers(-300_000, 300_000), st.sampled_from([3, 4096]), st.booleans())
def test_pages_from_any_offset_are_the_output_from_there(writes, offset, max_pieces, has_disk):
    with tempfile.TemporaryDirectory() as directory:
        log, whole, kinds = filled(writes, directory if has_disk else None)
        pieces = paged(SimpleNamespace(log=log, background=None), offset, max_pieces)
    for kind, at, data in pieces:
        assert (whole[at : at + len(data)], set(kinds[at : at + len(data)])) == (data, {kind})
    read = b"".join(piece.data for piece in pieces)
    assert read == whole[offset:] if has_disk else whole[offset:].endswith(read)
    assert not log.was_read


@given(WRITES, st.integers(1, 200_000))
def test_a_trimmed_log_keeps_its_end_for_both_kinds_of_reader(writes, kept_bytes):
    with tempfile.TemporaryDirectory() as directory:
        log, whole, _ = filled(writes, directory)
        log.close()
        log.trim(kept_bytes)
        kept = b"".join(piece.data for piece in log.pieces_from(0))
        with log.reading(0) as reader:
            events = list(iter(lambda: log.read_event(reader), None))
        assert sum(path.stat().st_size for path in Path(directory).iterdir()) < len(kept) + 1000
    assert whole.endswith(kept)
    assert min(kept_bytes, len(whole)) <= len(kept) < kept_bytes + MAX_CHUNK_BYTES
    if kept != whole:
        assert events.pop(0) == Gap(events[0].event_id - 1)
    assert b"".join(event.data for event in events) == kept
    assert log.outputs.used_bytes == log.kept_bytes


def test_the_background_log_follows_the_commands_own_output(tmp_path):
    log, whole, _ = filled([(FrameKind.STDERR, 5)])
    background = BackgroundLog(BackgroundLogs(Spools(tmp_path), tmp_path), "p", os.getuid())
    process = SimpleNamespace(log=log, background=background)
    background.append(b"late")
    assert paged(process, 3) == [(FrameKind.STDERR, 3, whole[3:]), (FrameKind.STDOUT, 5, b"late")]
    assert paged(process, -2) == [(FrameKind.STDOUT, 7, b"te")]
    (tmp_path / "p.log").unlink()
    os.mkfifo(tmp_path / "p.log")
    assert paged(process, 5) == []


def test_a_leftover_is_listed_with_its_command_and_killed_with_its_descendants():
    script = "sleep 601 & echo $!; (sleep 602 & echo $!; wait) & echo $!; wait"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True) as shell:
        try:
            pids = [shell.pid, *(int(shell.stdout.readline()) for _ in range(3))]
            leftovers, released = Leftovers(), []
            group = SimpleNamespace(members=lambda: pids, release=lambda: released.append(True))
            leftovers.adopt("proc_1", ["origin"], group)

            def listed():
                return {each["pid"]: each for each in leftovers.describe(0, 10)}

            def sleeper(seconds):
                return next((each for each in listed().values() if each["command"] == ["sleep", seconds]), 0)

            spared, inner = (eventually(lambda s=s: sleeper(s), "a sleep") for s in ("601", "602"))
            assert (inner["origin_id"], inner["origin_command"]) == ("proc_1", ["origin"])
            assert [each["pid"] for each in leftovers.describe(min(pids), 2)] == sorted(pids)[1:3]
            asyncio.run(leftovers.signal(inner["parent_pid"], signal.SIGKILL))
            assert listed().keys() == {shell.pid, spared["pid"]}
            with pytest.raises(CallError, match="no background process"):
                asyncio.run(leftovers.signal(os.getpid(), signal.SIGCONT))
            pids = []
            assert (listed(), released, leftovers.group_of("proc_1")) == ({}, [True], None)
        finally:
            os.killpg(shell.pid, signal.SIGKILL)
