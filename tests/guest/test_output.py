import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from space.guest.process import spool
from space.guest.process.output import MAX_UNREAD_BYTES, Gap, OutputLog, Outputs
from space.guest.process.spool import SpooledEvent, Spools
from space.guest.protocol import FrameKind

BUDGET = 64 * 1024


def rest(log, reader):
    return list(iter(lambda: log.read_event(reader), None))


@given(st.lists(st.integers(1, 65_536) | st.just("read"), max_size=200))
def test_an_attached_reader_loses_nothing_and_memory_stays_bounded(steps):
    outputs = Outputs(BUDGET)
    log = OutputLog(outputs)
    written, read = [], []
    with log.reading(0) as reader:
        for number, step in enumerate(steps):
            if step == "read":
                read += filter(None, [log.read_event(reader)])
            elif log.has_room:
                written.append(bytes([number]) * step)
                log.append(FrameKind.STDOUT, written[-1])
                assert outputs.used_bytes < MAX_UNREAD_BYTES + 2 * 65_536
        read += rest(log, reader)
    assert [chunk.data for chunk in read] == written


def test_with_no_disk_the_newest_output_is_kept_and_the_gap_announced():
    log = OutputLog(Outputs(BUDGET))
    for number in range(200):
        assert log.has_room
        log.append(FrameKind.STDOUT, bytes([number]) * 1000)
    with log.reading(0) as reader:
        gap, *chunks = rest(log, reader)
    assert gap == Gap(chunks[0].event_id - 1)
    assert [chunk.data[0] for chunk in chunks] == list(range(200 - len(chunks), 200))


def test_a_stalled_reader_holds_up_no_other():
    log = OutputLog(Outputs(BUDGET))
    with log.reading(0) as stalled, log.reading(0) as quick:
        for _ in range(1000):
            assert log.has_room
            log.append(FrameKind.STDOUT, bytes(1000))
            assert isinstance(log.read_event(quick), SpooledEvent)
        assert isinstance(log.read_event(stalled), Gap)


def test_one_flood_leaves_other_processes_their_output():
    outputs = Outputs(BUDGET)
    quiet, loud = OutputLog(outputs), OutputLog(outputs)
    quiet.append(FrameKind.STDERR, b"keep me")
    for _ in range(1000):
        loud.append(FrameKind.STDOUT, bytes(1000))
    with quiet.reading(0) as reader:
        assert quiet.read_event(reader).data == b"keep me"


def test_bursts_need_a_large_budget_that_is_not_overdrawn():
    assert not Outputs(BUDGET).allows_bursts
    outputs = Outputs(16 * 2**20)
    with (log := OutputLog(outputs)).reading(0):
        log.append(FrameKind.STDOUT, bytes(15 * 2**20))
        assert outputs.allows_bursts
        log.append(FrameKind.STDOUT, bytes(2**20))
        assert not outputs.allows_bursts


def test_a_reader_resumes_across_epochs():
    outputs = Outputs(BUDGET)
    log = OutputLog(outputs)
    for epoch, data in ((0, b"a"), (0, b"b"), (1, b"c")):
        outputs.epoch = epoch
        log.append(FrameKind.STDOUT, data)
    with log.reading(1) as reader:
        second, third = rest(log, reader)
    assert (second.data, third.data) == (b"b", b"c")
    assert third.event_id > 2**40


@given(
    st.lists(st.tuples(st.integers(1, 65_536), st.booleans()), min_size=1, max_size=60),
    st.sampled_from([1, BUDGET, 10 * BUDGET]),
    st.data(),
)
def test_a_reader_gets_each_event_after_its_own_or_a_gap_for_just_those_that_had_no_room(steps, budget, data):
    with tempfile.TemporaryDirectory() as directory:
        outputs, written = Outputs(budget, spools := Spools(Path(directory))), []
        log, was_full = OutputLog(outputs), False
        for number, (size, is_full) in enumerate(steps, 1):
            was_full |= (is_full := is_full and number % 3 == 0)
            written.append(SpooledEvent(number, FrameKind(2 + number % 2), bytes([number]) * size))
            with mock.patch.object(spool, "MAX_SANDBOX_BYTES", 0 if is_full else 2**30):
                log.append(*written[-1][1:])
            assert outputs.used_bytes <= budget
        with log.reading(seen := data.draw(st.integers(0, len(steps)))) as reader:
            for event in rest(log, reader):
                assert (was_full and event.event_id > seen) if type(event) is Gap else event == written[seen]
                seen = event.event_id
        assert seen == len(steps)
        log.discard()
        assert (outputs.used_bytes, spools.used_bytes, list(Path(directory).iterdir())) == (0, 0, [])


def test_a_stalled_reader_gets_all_that_a_quick_one_has_passed(tmp_path):
    log = OutputLog(Outputs(BUDGET, Spools(tmp_path)))
    with log.reading(0) as stalled, log.reading(0) as quick:
        for _ in range(1000):
            log.append(FrameKind.STDOUT, bytes(65_536))
            log.read_event(quick)
        assert [type(event) for event in rest(log, stalled)] == [SpooledEvent] * 1000


def test_output_that_was_read_to_its_end_makes_room_for_output_that_was_not(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MAX_SANDBOX_BYTES", 3500)
    outputs = Outputs(1, Spools(tmp_path))

    def ended(*, is_read):
        (log := OutputLog(outputs)).append(FrameKind.STDOUT, bytes(1000))
        log.close()
        if is_read:
            assert is_kept(log)
        return log

    def is_kept(log):
        with log.reading(0) as reader:
            return [type(event) for event in rest(log, reader)] == [SpooledEvent]

    logs = [ended(is_read=is_read) for is_read in (False, True, True, False)]
    assert [is_kept(log) for log in logs] == [True, False, True, True]
    assert outputs.spools.used_bytes == sum(path.stat().st_size for path in tmp_path.iterdir())


def test_past_its_limit_or_with_its_file_gone_a_command_has_a_gap(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MAX_COMMAND_BYTES", 2500)
    log = OutputLog(Outputs(1, Spools(tmp_path)))
    for _ in range(4):
        log.append(FrameKind.STDOUT, bytes(1000))
    with log.reading(0) as early, log.reading(0) as late:
        assert [type(event) for event in rest(log, early)] == [SpooledEvent, SpooledEvent, Gap]
        next(tmp_path.iterdir()).unlink()
        assert rest(log, late) == [Gap(2), Gap(4)]
