"""One client for all the trials of an event loop."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from space import AsyncClient

_clients: dict[asyncio.AbstractEventLoop, AsyncClient] = {}
_users: Counter[asyncio.AbstractEventLoop] = Counter()


@asynccontextmanager
async def shared_client() -> AsyncIterator[AsyncClient]:
    """A build that trials share must keep its connection when the trial that began it gives up."""
    loop = asyncio.get_running_loop()
    if loop not in _clients:
        _clients[loop] = AsyncClient()
    _users[loop] += 1
    try:
        yield _clients[loop]
    finally:
        _users[loop] -= 1
        if not _users[loop]:
            del _users[loop]
            await _clients.pop(loop).close()
