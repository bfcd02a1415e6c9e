"""The default client. A backend is never closed, so backends share connections instead of owning any."""

import asyncio

from space import AsyncClient

_clients: dict[asyncio.AbstractEventLoop, AsyncClient] = {}


def default_client() -> AsyncClient:
    """Returns the running event loop's client, since connections belong to one loop."""
    for closed in [loop for loop in list(_clients) if loop.is_closed()]:
        _clients.pop(closed, None)
    if (loop := asyncio.get_running_loop()) not in _clients:
        _clients[loop] = AsyncClient()
    return _clients[loop]
