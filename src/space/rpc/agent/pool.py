"""Idle connections to agents, which are kept for the next call."""

import asyncio
from collections.abc import Hashable
from functools import partial
from weakref import WeakKeyDictionary

from space.rpc.agent.calls import CallConnection

# From the end of a connection's first call, however many follow. The worker sees only new connections, and
# may throttle a guest that has had none for longer.
KEPT_S = 5
MAX_IDLE_PER_AGENT = 8
MAX_IDLE = 1024


class ConnectionPool:
    """Closes a connection when it expires, when its agent hangs up, and when that sends anything unasked."""

    def __init__(self) -> None:
        self._by_agent: dict[Hashable, list[CallConnection]] = {}
        self._expiries: dict[CallConnection, asyncio.TimerHandle] = {}
        self._kept_until: WeakKeyDictionary[CallConnection, float] = WeakKeyDictionary()

    def take(self, agent: Hashable) -> CallConnection | None:
        """Returns the connection that was used last."""
        if not (idle := self._by_agent.get(agent)):
            return None
        self._remove(agent, connection := idle[-1])
        connection.begin_next_call()
        return connection

    def release(self, agent: Hashable, connection: CallConnection) -> None:
        """Keeps the connection if it can take another call and there is room, and closes it otherwise."""
        is_full = len(self._expiries) >= MAX_IDLE or len(self._by_agent.get(agent, ())) >= MAX_IDLE_PER_AGENT
        if is_full or not connection.is_reusable:
            connection.close()
            return
        loop = asyncio.get_running_loop()
        until = self._kept_until.setdefault(connection, loop.time() + KEPT_S)
        self._by_agent.setdefault(agent, []).append(connection)
        connection.reader.on_input = close = partial(self._close, agent, connection)
        self._expiries[connection] = loop.call_at(until, close)

    def close(self, agent: Hashable) -> None:
        for connection in list(self._by_agent.get(agent, ())):
            self._close(agent, connection)

    def _close(self, agent: Hashable, connection: CallConnection) -> None:
        self._remove(agent, connection)
        connection.close()

    def _remove(self, agent: Hashable, connection: CallConnection) -> None:
        connection.reader.on_input = None
        self._expiries.pop(connection).cancel()
        self._by_agent[agent].remove(connection)
        if not self._by_agent[agent]:
            del self._by_agent[agent]
