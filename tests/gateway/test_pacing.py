import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import dns.message

from space.gateway import dns_server
from space.gateway.rate_limits import TokenBucket


def test_a_bucket_refills_at_its_rate_up_to_its_burst():
    times = iter([0, 0, 0, 0, 1, 100, 100, 100])
    bucket = TokenBucket(0.5, 2, lambda: next(times))
    assert [bucket.take() for _ in range(7)] == [0, 0, 2, 1, 0, 0, 2]


def test_lookups_over_tcp_keep_to_the_sandboxs_pace():
    query = dns.message.make_query("example.com", "A", "CH").to_wire()  # Answered without the policy.
    sandbox = SimpleNamespace(lookup_rate_limit=TokenBucket(0.001, 2), lookups=asyncio.Semaphore())
    guest = SimpleNamespace(read=AsyncMock(return_value=len(query).to_bytes(2) + query), write=AsyncMock())

    async def serve_for_a_hundred_turns():
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(dns_server.serve_stream(sandbox, guest))
            for _ in range(100):
                await asyncio.sleep(0)
            serving.cancel()

    asyncio.run(serve_for_a_hundred_turns())
    assert guest.write.await_count == 2
