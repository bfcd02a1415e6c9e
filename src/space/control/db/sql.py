"""Runs statements with named parameters, and maps their rows to records.

`$sandbox_id` is the keyword argument of that name. `$sandbox.id` is a field of the argument `sandbox`, or
NULL if that is None. tests/control/test_queries.py finds every call of these functions, has PostgreSQL
prepare its statement, and checks its parameters and their fields.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

from asyncpg import Record
from pydantic import BaseModel

from space.control.db.database import Connection

R = TypeVar("R")

_PARAMETER = re.compile(r"\$([a-z]\w*(?:\.[a-z]\w*)*)")


@cache
def to_positional(query: str) -> tuple[str, list[str]]:
    """Returns the statement as PostgreSQL takes it, and the names of `$1`, `$2` and so on."""
    names = list(dict.fromkeys(_PARAMETER.findall(query)))
    return _PARAMETER.sub(lambda match: f"${names.index(match[1]) + 1}", query), names


def _bind(query: str, parameters: Mapping[str, object]) -> list[Any]:
    text, names = to_positional(query)
    return [text, *[_look_up(name, parameters) for name in names]]


def _look_up(name: str, parameters: Mapping[str, object]) -> object:
    argument, *path = name.split(".")
    value = parameters[argument]
    for field in path:
        value = None if value is None else getattr(value, field)
    return value


async def execute(
    connection: Connection, query: str, /, *, timeout_s: float | None = None, **parameters: object
) -> str:
    """Returns PostgreSQL's command tag, such as `DELETE 3`."""
    return await connection.execute(*_bind(query, parameters), timeout=timeout_s)


async def execute_many(connection: Connection, query: str, rows: Iterable[Mapping[str, object]], /) -> None:
    text, names = to_positional(query)
    await connection.executemany(text, [[row[name] for name in names] for row in rows])


async def fetch_rows(connection: Connection, query: str, /, **parameters: object) -> list[Record]:
    return await connection.fetch(*_bind(query, parameters))


async def fetch_row(connection: Connection, query: str, /, **parameters: object) -> Record | None:
    return await connection.fetchrow(*_bind(query, parameters))


async def fetch_column(connection: Connection, query: str, /, **parameters: object) -> list[Any]:
    return [row[0] for row in await connection.fetch(*_bind(query, parameters))]


async def fetch_value(connection: Connection, query: str, /, **parameters: object) -> Any:
    """Returns None if there is no row."""
    return await connection.fetchval(*_bind(query, parameters))


async def fetch_bool(connection: Connection, query: str, /, **parameters: object) -> bool:
    """Returns False if there is no row, or the value is NULL."""
    return bool(await connection.fetchval(*_bind(query, parameters)))


async def fetch_int(connection: Connection, query: str, /, **parameters: object) -> int:
    return int(await connection.fetchval(*_bind(query, parameters)))


class RowMapper(Generic[R]):
    """Derives a select list, and the decoding of its rows, from a dataclass.

    Each field is the table's column of the same name, unless `expressions` gives its SQL. Rows are decoded by
    position, so a statement must select `columns`.
    """

    def __init__(self, record: type[R], table: str, /, **expressions: str) -> None:
        assert is_dataclass(record)
        self.names = [field.name for field in fields(record)]
        assert expressions.keys() <= set(self.names)
        self.columns = ", ".join(
            f"{expressions[name]} AS {name}" if name in expressions else f"{table}.{name}"
            for name in self.names
        )
        self._record: Callable[..., R] = record
        hints = get_type_hints(record)
        self._decoders = [
            (index, decoder) for index, name in enumerate(self.names) if (decoder := _decoder(hints[name]))
        ]

    def decode(self, row: Record, start: int = 0) -> R:
        """Decodes the columns from position `start` on, and ignores any that follow them."""
        values = list(row[start : start + len(self.names)])
        for index, decoder in self._decoders:
            if values[index] is not None:
                values[index] = decoder(values[index])
        return self._record(*values)

    async def fetch_all(self, connection: Connection, query: str, /, **parameters: object) -> list[R]:
        return [self.decode(row) for row in await connection.fetch(*_bind(query, parameters))]

    async def fetch_optional(self, connection: Connection, query: str, /, **parameters: object) -> R | None:
        row = await connection.fetchrow(*_bind(query, parameters))
        return self.decode(row) if row else None

    async def fetch_one(self, connection: Connection, query: str, /, **parameters: object) -> R:
        [row] = await connection.fetch(*_bind(query, parameters))
        return self.decode(row)


def _decoder(hint: Any) -> Callable[[Any], object] | None:
    """Returns what turns a column's value into this type, or None if asyncpg gives that type already."""
    origin, arguments = get_origin(hint), [each for each in get_args(hint) if each is not NoneType]
    if origin is UnionType and len(arguments) == 1:
        return _decoder(arguments[0])
    if origin is list and (decode_item := _decoder(arguments[0])):
        return lambda items: list(map(decode_item, items))
    if origin:
        return None
    build: Callable[..., object] = hint
    if issubclass(hint, Enum):
        return build
    if is_dataclass(hint) or issubclass(hint, BaseModel):
        return getattr(hint, "decode", lambda stored: build(**stored))
    return None
