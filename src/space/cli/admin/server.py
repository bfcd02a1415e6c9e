"""How an operator's commands call the API, and show what it answers."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

import typer

from space.cli.lookup import open_http
from space.cli.output import print_json, print_table

Json = dict[str, Any]
Columns = Mapping[str, str | Callable[[Json], object]]
"""For each heading, a field's name or a function that makes the cell."""

Organization = Annotated[
    str | None, typer.Option("--org", "--organization", help="By default your own. Others are for operators.")
]


def call(method: str, *path: str, body: object = None, query: Json | None = None) -> Any:
    """Calls the API. The first part of `path` is a route, and the rest are names to quote."""
    from space.client.http import segment
    from space.client.transport import finish
    from space.client.urls import query_of

    target = "/".join(["/v1", path[0], *map(segment, path[1:])])
    if given := _given(query):
        target += f"?{query_of(given)}"
    with open_http() as http:
        if method == "DELETE":
            return finish(http.delete(target))
        # A POST that is repeated after it took effect would report a conflict, and lose a new key.
        return finish(http.call(method, target, body, retry=method != "POST"))


def list_all(path: str, limit: int | None = None, **query: object) -> list[Json]:
    from space.client.sandboxes import all_pages
    from space.client.transport import finish

    with open_http() as http:
        return finish(all_pages(http, f"/v1/{path}", _given(query), limit))


def show(value: Json | list[Json], columns: Columns, as_json: bool) -> None:
    if as_json:
        print_json(value)
        return
    rows = [
        [_cell(each[column] if isinstance(column, str) else column(each)) for column in columns.values()]
        for each in (value if isinstance(value, list) else [value])
    ]
    print_table([list(columns), *rows])


def _cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, str) and re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+Z", value):
        with suppress(ValueError, OverflowError):
            return f"{datetime.fromisoformat(value).astimezone():%Y-%m-%d %H:%M:%S}"
    return str(value)


def _given(query: Json | None) -> list[tuple[str, str]]:
    return [(name, str(value)) for name, value in (query or {}).items() if value is not None]
