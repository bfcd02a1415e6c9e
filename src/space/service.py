"""The start-up and shutdown that every service shares: settings, logs, telemetry and signals."""

import logging
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from space.model.errors import SpaceError
from space.settings import Settings, load_settings
from space.telemetry import logs, variables

# The rest only pass a trace on, so they need neither the SDK nor a collector's credentials.
_EXPORTERS = ("api", "worker")

logger = logging.getLogger(__name__)


@contextmanager
def as_service(name: str, *, exit_on_sigterm: bool = False) -> Iterator[Settings]:
    """With `exit_on_sigterm`, SIGTERM exits at once, even in a jail's process 1, which would ignore it."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    as_json = False
    try:
        settings = load_settings()
        logs.configure(name, as_json=(as_json := settings.log_format == "json"))
        flush = _export_spans(name) if name in _EXPORTERS else None
        if exit_on_sigterm or flush:
            signal.signal(signal.SIGTERM, lambda *_: _exit(flush))
        yield settings
    except SpaceError as error:
        # One line, since `space up` shows the log's last.
        why = " ".join([*error.message.split(), *error.details.get("hint", "").split()])
        if as_json:
            logger.critical("%s", why)
        sys.exit(1 if as_json else why)


def _export_spans(name: str) -> Callable[[], None] | None:
    export = variables.Export.of()
    variables.unset_all()
    os.environ.update(export.variables)  # The SDK reads the normalized values from there.
    if not export.has_traces:
        return None
    from space.telemetry.otlp import Spans

    return Spans(name).flush


def _exit(flush: Callable[[], None] | None) -> None:
    try:
        if flush:
            flush()
    finally:
        os._exit(0)
