from hypothesis import given
from hypothesis import strategies as st

from space.guest.output import MAX_UNREAD_BYTES, Chunk, Gap, Log, Outputs
from space.guest.protocol import Kind

BUDGET = 64 * 1024


def rest(log, reader):
    return list(iter(lambda: log.take(reader), None))


@given(st.lists(st.integers(1, 65_536) | st.just("read"), max_size=200))
def test_an_attached_reader_loses_nothing_and_memory_stays_bounded(steps):
    outputs = Outputs(BUDGET)
    log = Log(outputs)
    written, read = [], []
    with log.reading(0) as reader:
        for number, step in enumerate(steps):
            if step == "read":
                read += filter(None, [log.take(reader)])
            elif log.has_room:
                written.append(bytes([number]) * step)
                log.append(Kind.STDOUT, written[-1])
                assert outputs.used_bytes < MAX_UNREAD_BYTES + 2 * 65_536
        read += rest(log, reader)
    assert [chunk.data for chunk in read] == written


def test_with_no_reader_the_newest_output_is_kept_and_the_gap_announced():
    log = Log(Outputs(BUDGET))
    for number in range(200):
        assert log.has_room
        log.append(Kind.STDOUT, bytes([number]) * 1000)
    with log.reading(0) as reader:
        gap, *chunks = rest(log, reader)
    assert gap == Gap(chunks[0].event_id - 1)
    assert [chunk.data[0] for chunk in chunks] == list(range(200 - len(chunks), 200))


def test_a_stalled_reader_holds_up_no_other():
    log = Log(Outputs(BUDGET))
    with log.reading(0) as stalled, log.reading(0) as quick:
        for _ in range(1000):
            assert log.has_room
            log.append(Kind.STDOUT, bytes(1000))
            assert isinstance(log.take(quick), Chunk)
        assert isinstance(log.take(stalled), Gap)


def test_one_flood_leaves_other_processes_their_output():
    outputs = Outputs(BUDGET)
    quiet, loud = Log(outputs), Log(outputs)
    quiet.append(Kind.STDERR, b"keep me")
    for _ in range(1000):
        loud.append(Kind.STDOUT, bytes(1000))
    with quiet.reading(0) as reader:
        assert quiet.take(reader).data == b"keep me"


def test_bursts_need_a_large_budget_that_is_not_overdrawn():
    assert not Outputs(BUDGET).allows_bursts
    outputs = Outputs(16 * 2**20)
    with (log := Log(outputs)).reading(0):
        log.append(Kind.STDOUT, bytes(15 * 2**20))
        assert outputs.allows_bursts
        log.append(Kind.STDOUT, bytes(2**20))
        assert not outputs.allows_bursts


def test_a_reader_resumes_across_epochs():
    outputs = Outputs(BUDGET)
    log = Log(outputs)
    for epoch, data in ((0, b"a"), (0, b"b"), (1, b"c")):
        outputs.epoch = epoch
        log.append(Kind.STDOUT, data)
    with log.reading(1) as reader:
        second, third = rest(log, reader)
    assert (second.data, third.data) == (b"b", b"c")
    assert third.event_id > 2**40
