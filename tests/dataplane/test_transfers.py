import asyncio

import pytest

from space.dataplane.transfers import whole_if_small
from space.guest.protocol import MAX_INLINE_BYTES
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
