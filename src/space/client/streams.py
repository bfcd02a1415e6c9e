"""Iterators over server-sent events, which reconnect by themselves."""

from abc import ABC, abstractmethod
from typing import Generic, Self, TypeVar

from space.client.blocking import Blocking
from space.client.sse import Events
from space.client.transport import finish

T = TypeVar("T")


class AsyncStream(ABC, Generic[T]):
    _events: Events | None = None

    @abstractmethod
    async def next(self) -> T | None:
        """Returns the next event, or None at the end."""

    async def close(self) -> None:
        events, self._events = self._events, None
        if events:
            await events.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if event := await self.next():
            return event
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Stream(Blocking[AsyncStream[T]]):
    def close(self) -> None:
        finish(self._twin.close())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if event := finish(self._twin.next()):
            return event
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
