"""A service's log, as text or JSON. Whatever a message holds, it cannot begin a line."""

import json
import logging
import math
import re
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from space.model.text import printable
from space.telemetry import tracing
from space.telemetry.redaction import redacted

MAX_MESSAGE_CHARS = 8192
MAX_EXCEPTION_CHARS = 32_768

_EXPORT_ERROR_INTERVAL_S = 60

logger = logging.getLogger(__name__)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        ids = " ".join(f"{name}={_quote_if_needed(value)}" for name, value in _ids(record).items())
        source = f"{record.name} [{ids}]" if ids else record.name
        message = printable(redacted(record.getMessage()), MAX_MESSAGE_CHARS)
        traceback = (
            f"    {printable(line, MAX_MESSAGE_CHARS)}" for line in _exception(self, record).splitlines()
        )
        return "\n".join([f"{self.formatTime(record)} {record.levelname} {source}: {message}", *traceback])


class JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "logger": record.name,
            "message": redacted(record.getMessage())[:MAX_MESSAGE_CHARS],
            **_ids(record),
        }
        if exception := _exception(self, record):
            fields["exception"] = exception
        return json.dumps(fields)


class _ExportErrorFilter(logging.Filter):
    """Rate-limits the exporter's errors, which it repeats for as long as a collector is unreachable."""

    _last = -math.inf

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("opentelemetry."):
            return True
        if is_due := time.monotonic() > self._last + _EXPORT_ERROR_INTERVAL_S:
            self._last = time.monotonic()
        return is_due


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """False for uvloop's report that TLS wrote to a connection that had just closed.

    uvloop is silent about a lost connection's OSError, but in that race it gets a RuntimeError.
    """
    error = record.exc_info[1] if record.exc_info else None
    return not (
        isinstance(error, RuntimeError)
        and str(error).endswith("the handler is closed")
        and record.getMessage().startswith("Fatal error on SSL protocol")
    )


def configure(service: str, *, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(service) if as_json else TextFormatter())
    handler.addFilter(_ExportErrorFilter())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # Below that it logs each call to Kubernetes.
    logging.getLogger("asyncio").addFilter(_is_worth_logging)
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: logger.critical("the %s failed", service, exc_info=error)
    threading.excepthook = lambda failure: logger.error("a thread failed", exc_info=failure.exc_value)


def last_line(log: Path) -> str:
    """Returns the last line of a log, in a form that is fit to show."""
    line = log.read_text(errors="replace").strip().rpartition("\n")[2]
    with suppress(ValueError, LookupError, TypeError):
        record = json.loads(line)
        line = record["exception"].strip().rpartition("\n")[2] if "exception" in record else record["message"]
    return printable(line.strip(), 2000)


def _ids(record: logging.LogRecord) -> dict[str, str]:
    ids = span.log_ids() if (span := tracing.current()) else {}
    if record.exc_info:
        ids |= getattr(record.exc_info[1], tracing.IDS_OF_ERROR, {})
    ids |= {name: value for name in tracing.IDS if (value := getattr(record, name, None))}
    if "request_id" in ids:  # Its caller may have chosen it.
        ids["request_id"] = redacted(ids["request_id"])
    return ids


def _exception(formatter: logging.Formatter, record: logging.LogRecord) -> str:
    text = redacted(formatter.formatException(record.exc_info)) if record.exc_info else ""
    half = MAX_EXCEPTION_CHARS // 2
    return text if len(text) <= MAX_EXCEPTION_CHARS else f"{text[:half]}...{text[-half:]}"


def _quote_if_needed(text: str) -> str:
    return text if re.fullmatch(r"[\w.-]+", text, re.ASCII) else json.dumps(text)
