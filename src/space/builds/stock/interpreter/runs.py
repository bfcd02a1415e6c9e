"""One cell's events, on their way from its kernel to its client."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .limits import MIB

Event = dict[str, Any]

_MAX_HELD_BYTES = MIB
# So that a burst of small writes, such as a line and its end, makes one event.
_GATHER_S = 0.05


def error(name: str, value: str, traceback: str = "") -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": traceback or f"{name}: {value}"}


class Run:
    def __init__(self, on_taken: Callable[[], None]) -> None:
        self.has_started = False
        self.is_interrupted = False
        self.error: Event | None = None
        self.ended = asyncio.Event()
        self._on_taken = on_taken
        self._held: list[Event] = []
        self._held_bytes = 0
        self._has_news = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return self._held_bytes >= _MAX_HELD_BYTES

    def add(self, event: Event, size: int = 0) -> None:
        if self.is_full and self.is_interrupted:  # It must be free to end, though nobody may be reading.
            return
        self._held.append(event)
        self._held_bytes += size
        self._has_news.set()

    def write(self, stream: str, text: str) -> None:
        if self._held and self._held[-1]["type"] == stream and not self.is_full:
            self._held[-1]["text"] += text
            self._held_bytes += len(text)
        elif text:
            self.add({"type": stream, "text": text, "timestamp": time.time_ns()}, len(text))

    def end(self) -> None:
        self.ended.set()
        self._has_news.set()

    async def wait_news(self) -> None:
        await self._has_news.wait()
        if not self.is_full:
            with suppress(TimeoutError):
                async with asyncio.timeout(_GATHER_S):
                    await self.ended.wait()

    def take(self) -> list[Event]:
        taken, self._held, self._held_bytes = self._held, [], 0
        if not self.ended.is_set():
            self._has_news.clear()
            self._on_taken()
        return taken
