"""Rate limits for connections, lookups and uses of secrets."""

import asyncio
import time
from collections.abc import Callable

_MAX_BUCKETS = 100_000


class TokenBucket:
    def __init__(self, per_s: float, burst: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.per_s = per_s
        self._burst = self._tokens = burst
        self._clock = clock
        self._updated_at = clock()

    def take(self) -> float:
        """Takes a token and returns 0, or returns the seconds until there is one."""
        now = self._clock()
        self._tokens = min(self._tokens + (now - self._updated_at) * self.per_s, self._burst)
        self._updated_at = now
        if self._tokens < 1:
            return (1 - self._tokens) / self.per_s
        self._tokens -= 1
        return 0

    async def wait_token(self) -> None:
        while wait_s := self.take():  # noqa: ASYNC110
            await asyncio.sleep(wait_s)


class SecretRateLimiter:
    """Limits the uses of each secret. The burst is a minute's worth."""

    def __init__(self) -> None:
        self._buckets: dict[tuple[str, int], TokenBucket] = {}

    def take(self, secret_id: str, per_minute: int) -> float:
        key = (secret_id, per_minute)
        self._buckets[key] = self._buckets.pop(key, TokenBucket(per_minute / 60, per_minute))
        if len(self._buckets) > _MAX_BUCKETS:
            del self._buckets[next(iter(self._buckets))]
        return self._buckets[key].take()
