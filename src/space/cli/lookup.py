"""Connects to the server, and finds what a name stands for, without loading all of the SDK."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from space.model.errors import InvalidRequest, NotFound

if TYPE_CHECKING:
    from space.client.address import ServerAddress
    from space.client.http import Http


@contextmanager
def open_http(address: "ServerAddress | None" = None) -> "Iterator[Http]":
    from space.client.address import find_address
    from space.client.blocking_transport import BlockingTransport
    from space.client.http import Http
    from space.client.transport import finish

    address = address or find_address()
    transport = BlockingTransport(address)
    try:
        yield Http(address, transport)
    finally:
        finish(transport.close())


def id_of(named: str) -> str:
    from space.model.sandbox_names import as_id

    if sandbox_id := as_id(named):
        return sandbox_id
    from space.client.sandboxes import find_id
    from space.client.transport import finish

    with open_http() as http:
        return finish(find_id(http, named))


def snapshot_id_of(named: str) -> str:
    from space.model.ids import IdKind

    try:
        return IdKind.SNAPSHOT.parse(named.strip(), "snapshot")
    except InvalidRequest:
        from space.client.sandboxes import all_pages
        from space.client.transport import finish

        with open_http() as http:
            listed = finish(all_pages(http, "/v1/snapshots"))
    ids: list[str] = [each["id"] for each in listed if each["label"] == named]
    if not ids:
        raise NotFound(f"no snapshot has the id or name {named!r}")
    if len(ids) > 1:
        raise InvalidRequest(f"{named!r} is the name of {len(ids)}; give an id from `space snapshot ls`")
    return ids[0]
