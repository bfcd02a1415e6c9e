"""The api's TLS certificate, which is reloaded when its files change."""

import asyncio
import logging
import ssl
from pathlib import Path

from space.model.errors import HostError

_POLL_INTERVAL_S = 2

logger = logging.getLogger(__name__)


class ServerCertificate:
    def __init__(self, certificate_file: Path, key_file: Path) -> None:
        self._files = (certificate_file, key_file)
        self._versions = file_versions(self._files)
        self.context = _load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), *self._files)
        self.context.num_tickets = 0  # As in `space.gateway.certificates`, which says why.

    async def watch_files(self) -> None:
        """Polls the files, so that new connections get a renewed certificate."""
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            if self._versions != (versions := file_versions(self._files)):
                self._versions = versions
                try:
                    ServerCertificate(
                        *self._files
                    )  # A load that fails half way would spoil the context in use.
                    _load(self.context, *self._files)
                except HostError as error:
                    logger.warning("keeping the certificate in use: %s", error)


def file_versions(paths: tuple[Path, ...]) -> list[tuple[int, int]] | None:
    """Returns a value that changes when one of the files does."""
    try:
        return [(found.st_ino, found.st_mtime_ns) for found in map(Path.stat, paths)]
    except OSError:
        return None


def _load(context: ssl.SSLContext, certificate_file: Path, key_file: Path) -> ssl.SSLContext:
    try:
        context.load_cert_chain(certificate_file, key_file, password=b"")
    except ssl.SSLError as error:
        is_mismatch = error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
        why = "the key is not the certificate's" if is_mismatch else "they must be PEM, with no passphrase"
        raise HostError(f"settings tls_certificate_file and tls_key_file: {why}") from None
    except OSError as error:
        raise HostError(f"cannot read {certificate_file} and {key_file}: {error.strerror}") from None
    return context
