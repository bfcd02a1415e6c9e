"""Routes for probes and scrapers, which are no part of the API."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest

from space.api.dependencies import MetricGauges
from space.api.middleware.auth import Access, AuthenticatedRoute
from space.model.errors import SpaceError
from space.model.tenancy import Role

PATHS = ("/healthz", "/readyz", "/metrics")

_ANSWER_WITHIN_S = 2
_RECHECK_AFTER_S = 1


class _OperatorRoute(AuthenticatedRoute):
    read_access = Access(Role.READ_ONLY, needs_operator=True, is_audited=False)


router = APIRouter(route_class=_OperatorRoute, include_in_schema=False)


class _Collected(list[Metric]):
    def collect(self) -> list[Metric]:
        return self


@router.get("/metrics")
async def get_metrics(gauges: MetricGauges) -> Response:
    text = generate_latest(_Collected(await gauges.read()))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Check:
    """Anyone can call /readyz, so callers share one attempt, and its result is cached briefly."""

    def __init__(self, attempt: Callable[[], Awaitable[object]]) -> None:
        self._attempt = attempt
        self._latest: asyncio.Future[bool] | None = None
        self._began_at = 0.0

    async def passes(self) -> bool:
        if not self._latest or (self._latest.done() and time.monotonic() > self._began_at + _RECHECK_AFTER_S):
            self._latest, self._began_at = asyncio.ensure_future(self._succeeds()), time.monotonic()
        # Not cancelled when it is late: asyncpg would then wait for a silent server to confirm that.
        done, _ = await asyncio.wait([self._latest], timeout=_ANSWER_WITHIN_S)
        return any(attempt.result() for attempt in done)

    async def _succeeds(self) -> bool:
        with suppress(SpaceError):
            await self._attempt()
            return True
        return False


class Readiness:
    def __init__(self, checks: dict[str, Callable[[], Awaitable[object]]]) -> None:
        self._checks = {name: _Check(attempt) for name, attempt in checks.items()}

    async def respond(self, request: Request) -> JSONResponse:
        passed = await asyncio.gather(*(check.passes() for check in self._checks.values()))
        body = {"ok": all(passed), "checks": dict(zip(self._checks, passed, strict=True))}
        return JSONResponse(body, 200 if all(passed) else 503)
