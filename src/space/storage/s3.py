"""The client of one bucket, which asks the service what region the bucket is in."""

import logging
import os
import re
import ssl
import threading
import time
from datetime import timedelta

import httpx
from obstore.store import S3Store

from space.model.text import printable
from space.settings import Settings

_REGION_TIMEOUT_S = 5
_ASK_AGAIN_AFTER_S = 10
_REGION = re.compile(r"[A-Za-z0-9_-]{1,64}")

logger = logging.getLogger(__name__)


class S3Client:
    def __init__(self, settings: Settings, bucket: str, prefix: str) -> None:
        self._settings = settings
        self._bucket = bucket
        self._prefix = prefix
        self._region = settings.s3_region or _variable("AWS_REGION", "AWS_DEFAULT_REGION") or "us-east-1"
        # Another installation's bucket may be in any region.
        is_own = f"{settings.object_store}/".startswith(f"s3://{bucket}/")
        self._ask_at: float | None = None if settings.s3_region and is_own else 0.0
        self._store: S3Store | None = None
        self._lock = threading.Lock()

    def store(self) -> S3Store:
        """Returns the store, and may block. Until the service has named a region, it uses the settings'."""
        with self._lock:
            if self._ask_at is not None and time.monotonic() >= self._ask_at:
                if region := self._ask_region():
                    self._region, self._store, self._ask_at = region, None, None
                else:
                    self._ask_at = time.monotonic() + _ASK_AGAIN_AFTER_S
            self._store = self._store or self._open()
            return self._store

    def _ask_region(self) -> str | None:
        """Asks HeadBucket for the region. S3 names it even in a refusal, so this needs no credentials."""
        own = self._settings.s3_endpoint
        endpoint = _variable("AWS_ENDPOINT_URL_S3") or own or _variable("AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        url = f"{(endpoint or f'https://s3.{self._region}.amazonaws.com').rstrip('/')}/{self._bucket}"
        try:
            # The system's authorities, as obstore has.
            reply = httpx.head(url, timeout=_REGION_TIMEOUT_S, verify=ssl.create_default_context())
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            logger.warning("cannot ask for the bucket's region: %s", printable(str(error)))
            return None
        # It becomes part of a host name.
        if _REGION.fullmatch(named := reply.headers.get("x-amz-bucket-region", "")):
            return str(named)
        # A bucket may be made later. Otherwise, this service names no regions.
        return None if reply.is_server_error or reply.status_code in (404, 429) else self._region

    def _open(self) -> S3Store:
        settings = self._settings
        key_id, key = settings.s3_access_key_id, settings.s3_secret_access_key
        config = {
            "endpoint": settings.s3_endpoint,
            "region": self._region,
            "access_key_id": key_id and key_id.get_secret_value(),
            "secret_access_key": key and key.get_secret_value(),
            # Or even one key goes by DeleteObjects, which Google's and some other services lack.
            "disable_bulk_delete": True,
        }
        return S3Store(
            self._bucket,
            prefix=self._prefix or None,
            config={name: value for name, value in config.items() if value},  # type: ignore[arg-type]
            client_options={
                "allow_http": (settings.s3_endpoint or "").startswith("http:"),
                "timeout": timedelta(seconds=30),
            },
            # A sandbox stands still meanwhile, so an outage is reported soon.
            retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=20)},
        )


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
