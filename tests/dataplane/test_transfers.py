import asyncio
import random
from contextlib import aclosing

import pytest

from space.dataplane.transfers import in_large_parts, whole_if_small
from space.guest.protocol import MAX_DATA_BYTES, MAX_INLINE_BYTES
from space.tasks import as_stream


@pytest.mark.parametrize(
    ("headers", "is_read"),
    [
        ({"content-length": str(MAX_INLINE_BYTES)}, True),
        ({"content-length": str(MAX_INLINE_BYTES + 1)}, False),
        ({"content-length": "9" * 5000}, False),
        ({"content-length": "4", "content-encoding": "gzip"}, False),
        ({"content-length": "4", "transfer-encoding": "chunked"}, False),
        ({}, False),
    ],
)
def test_only_an_upload_that_is_known_to_be_small_is_held_in_memory(headers, is_read):
    parts = as_stream(b"data")
    assert asyncio.run(whole_if_small(parts, headers)) == (b"data" if is_read else parts)


@pytest.mark.parametrize("seed", range(5))
def test_an_upload_is_joined_into_frames_and_its_failure_comes_after_its_data(seed):
    generator = random.Random(seed)
    sent = [generator.randbytes(generator.choice([0, 1, 70_000, 256 * 1024])) for _ in range(60)]
    received = []

    async def take_turns(most):
        for _ in range(generator.randint(0, most)):
            await asyncio.sleep(0)

    async def source():
        for part in sent:
            await take_turns(2)
            yield part
        raise ConnectionResetError

    async def receive():
        async for part in in_large_parts(source()):
            received.append(part)
            await take_turns(30)

    with pytest.raises(ConnectionResetError):
        asyncio.run(receive())
    assert b"".join(received) == b"".join(sent)
    assert 256 * 1024 < max(map(len, received)) <= MAX_DATA_BYTES


def test_a_stalled_upload_hands_over_what_it_has_and_leaves_no_task():
    async def stalling():
        yield b"a"
        await asyncio.Event().wait()

    async def main():
        async with aclosing(in_large_parts(stalling())) as parts:
            assert await anext(parts) == b"a"
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())
