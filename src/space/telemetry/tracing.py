"""Tracks the current request or operation: its ids for log records and, if export is on, its spans.

Tasks inherit the current span, and some that a request starts never end. So a span that has ended is nobody's
parent, and work that outlives its cause takes a `carrier` along, as a call to another process does.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, Protocol

from space.model.errors import SpaceError

IDS = ("request_id", "operation_id", "sandbox_id")
IDS_OF_ERROR = "space_ids"
"""An attribute of an unexpected exception, which is often logged only once its span has ended."""

_MAX_ID_CHARS = 256
# W3C Trace Context. A later version may add fields.
_TRACEPARENT = re.compile(
    r"(?!ff)([0-9a-f]{2})-((?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-.*)?"
)

Kind = Literal["server", "client", "consumer"]
Attributes = dict[str, str | int]


class Recording(Protocol):
    traceparent: str

    def end(self, span: "Span") -> None: ...


Recorder = Callable[[str, Kind, str | None], Recording]
"""Starts a recording, given the span's name, its kind and its parent's traceparent."""


@dataclass(slots=True)
class Span:
    name: str
    ids: dict[str, str]
    traceparent: str | None
    attributes: Attributes
    """Never text from a request or a guest."""
    failure: str | None = None
    has_ended: bool = False

    def carrier(self) -> dict[str, str]:
        return self.ids | {"traceparent": self.traceparent} if self.traceparent else dict(self.ids)

    def log_ids(self) -> dict[str, str]:
        if not self.traceparent:
            return dict(self.ids)
        return self.ids | {"trace_id": self.traceparent[3:35], "span_id": self.traceparent[36:52]}


_current: ContextVar[Span | None] = ContextVar("span", default=None)
_recorder: Recorder | None = None


def record_with(recorder: Recorder) -> None:
    global _recorder
    _recorder = recorder


def current() -> Span | None:
    span = _current.get()
    return None if not span or span.has_ended else span


def carrier() -> dict[str, str]:
    """Returns the context to pass to `entered` or `resumed` in another task or process."""
    return span.carrier() if (span := current()) else {}


def add_ids(**ids: str) -> None:
    """Adds ids to the current span. An id that is already set keeps its value."""
    if span := current():
        span.ids = ids | span.ids


@contextmanager
def entered(name: str, kind: Kind, carried: object, *, may_be_root: bool = False) -> Iterator[Span]:
    """Runs the block in a new span, a child of the one that the carrier names."""
    with resumed(carried) as span:
        span.name = name
        with _recorded(span, kind, may_be_root):
            yield span


@contextmanager
def resumed(carried: object) -> Iterator[Span]:
    """Runs the block in the span that the carrier names. Invalid parts of a carrier are ignored."""
    given = carried if isinstance(carried, dict) else {}
    ids = {name: value[:_MAX_ID_CHARS] for name in IDS if isinstance(value := given.get(name), str)}
    span = Span("", ids, _parse_traceparent(given.get("traceparent")), {})
    token = _current.set(span)
    try:
        yield span
    except Exception as error:
        if not isinstance(error, SpaceError):  # One of those may be raised in many tasks.
            vars(error).setdefault(IDS_OF_ERROR, span.log_ids())
        raise
    finally:
        span.has_ended = True
        _current.reset(token)


@contextmanager
def calling(name: str) -> Iterator[Span]:
    """Opens a span for an outgoing call. It does not become the current one, so a generator may hold it."""
    parent = current()
    span = Span(name, parent.ids if parent else {}, parent.traceparent if parent else None, {})
    with _recorded(span, "client", False):
        yield span


@contextmanager
def _recorded(span: Span, kind: Kind, may_be_root: bool) -> Iterator[None]:
    if not _recorder or not (span.traceparent or may_be_root):
        yield
        return
    recording = _recorder(span.name, kind, span.traceparent)
    span.traceparent = recording.traceparent
    try:
        yield
    except Exception as error:
        # Not its message, which may quote a guest.
        span.failure = error.code if isinstance(error, SpaceError) else type(error).__name__
        raise
    finally:
        recording.end(span)


def _parse_traceparent(traceparent: object) -> str | None:
    if not isinstance(traceparent, str) or not (match := _TRACEPARENT.fullmatch(traceparent.strip().lower())):
        return None
    return None if match[1] == "00" and match[3] else f"00-{match[2]}"
