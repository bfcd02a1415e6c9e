"""What the jailed services need of `database_url`: the api its files, and the gateway its addresses."""

import pwd
import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from space.control.db.url import DatabaseUrl, reading
from space.host.accounts import write_for
from space.installation import Installation
from space.settings import Settings


def for_jail(installation: Installation, user: pwd.struct_passwd, url: str) -> tuple[str, list[Path]]:
    """Copies the URL's files, which the user may not be able to read. Returns the new URL and its paths."""
    parsed, contents = DatabaseUrl.parse(url), {}
    for name, original in parsed.files.items():
        with reading(name):
            contents[name] = original.read_bytes()
    copies = write_for(user, installation.runtime_dir / "database-files", contents)
    sockets = [Path(server.host) for server in parsed.servers if server.is_socket]
    return parsed.with_files(copies), [*copies.values(), *sockets]


def endpoints(settings: Settings) -> list[str]:
    """Returns the addresses of an external database, which no sandbox may reach."""
    if not settings.database_url:
        return []
    found = set()
    for server in DatabaseUrl.parse(settings.database_url.get_secret_value()).servers:
        if server.is_socket:
            continue
        with suppress(OSError, UnicodeError):  # The api reports a host that cannot be found.
            for info in socket.getaddrinfo(server.host, server.port, socket.AF_INET, socket.SOCK_STREAM):
                address = ip_address(info[4][0])
                found.add(f":{server.port}" if address.is_loopback else f"{address}:{server.port}")
    return sorted(found)
