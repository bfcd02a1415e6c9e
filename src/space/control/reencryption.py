"""Brings stored data under the current key: an earlier release's plaintext, and an earlier key's data."""

import asyncio
import logging
import time

from space.control import encryption, idempotency
from space.control.database import Database
from space.model.errors import ServiceUnavailable

_LOOK_EVERY_S = 5
# For rows that a request wrote with the key that it had read just before a rotation.
_ROWS_EVERY_S = 3600

logger = logging.getLogger(__name__)


class Reencryption:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._rows_key_id: str | None = None
        self._rows_due_at = 0.0

    async def run(self) -> None:
        while True:
            try:
                await self._rows()
            except ServiceUnavailable:
                pass
            except Exception:
                logger.exception("cannot re-encrypt stored data")
            await asyncio.sleep(_LOOK_EVERY_S)

    async def _rows(self) -> None:
        key_id = self._database.keyring().current
        if key_id != self._rows_key_id or time.monotonic() > self._rows_due_at:
            if unopened := await encryption.reencrypt_rows(self._database):
                logger.error("%d values in the database open with no key of the keyring", unopened)
            async with self._database.connection() as connection:
                await idempotency.sign_plain_digests(connection)
            self._rows_key_id, self._rows_due_at = key_id, time.monotonic() + _ROWS_EVERY_S
