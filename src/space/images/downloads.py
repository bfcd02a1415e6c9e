"""Release archives from their makers."""

import hashlib
import shutil
import ssl
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from space.model.errors import HostError
from space.model.limits import MIB
from space.model.proxies import describe_proxy_error

_MAX_BYTES = 1024 * MIB
_TIMEOUT_S = 1800


def read_text(url: str) -> str:
    with tempfile.TemporaryFile() as file:
        _download(url, file, max_bytes=65_536)
        return file.read().decode(errors="replace")


def unpack_programs(url: str, digest: str, name_for: Callable[[str], str | None], target: Path) -> None:
    """Checks an archive against `ALGORITHM:HEX`, and extracts the files that `name_for` gives a name."""
    algorithm, _, expected = digest.partition(":")
    with tempfile.TemporaryFile(dir=target.parent) as file:
        _download(url, file, _MAX_BYTES)
        if hashlib.file_digest(file, algorithm).hexdigest() != expected:
            raise HostError(f"{_redact(url)} does not match its {algorithm} sum")
        file.seek(0)
        target.mkdir()
        try:
            with tarfile.open(fileobj=file) as archive:
                for member in archive:
                    name = member.isfile() and name_for(member.name.removeprefix("./"))
                    if name and (content := archive.extractfile(member)):
                        (target / name).parent.mkdir(exist_ok=True)
                        with (target / name).open("wb") as program:
                            shutil.copyfileobj(content, program)
                        (target / name).chmod(0o755)
        except (tarfile.TarError, EOFError):
            raise HostError(f"{_redact(url)} is not a tar archive") from None


def _download(url: str, file: IO[bytes], max_bytes: int) -> None:
    import httpx  # Here, since the worker and most starts download nothing.

    deadline = time.monotonic() + _TIMEOUT_S
    try:
        # The host's own certificates, since many companies put a proxy in between.
        with httpx.stream(
            "GET",
            url,
            follow_redirects=True,
            verify=ssl.create_default_context(),
            timeout=httpx.Timeout(60, connect=10),
        ) as response:
            if not response.is_success:
                raise HostError(f"cannot download {_redact(url)}: status {response.status_code}")
            for part in response.iter_bytes():
                if file.write(part) and (file.tell() > max_bytes or time.monotonic() > deadline):
                    raise HostError(f"{_redact(url)} exceeds {max_bytes} bytes or {_TIMEOUT_S} s")
    except httpx.ProxyError as error:  # Its text starts with the status.
        raise HostError(
            f"cannot download {_redact(url)}: {describe_proxy_error(int(str(error)[:3]))}"
        ) from None
    except httpx.HTTPError as error:
        raise HostError(f"cannot download {_redact(url)}: {str(error) or type(error).__name__}") from None
    file.seek(0)


def _redact(url: str) -> str:
    """Removes the login and the query, since a mirror's address may hold a password."""
    import httpx

    return str(httpx.URL(url).copy_with(username=None, password=None, query=None))
