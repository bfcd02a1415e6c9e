"""Finds settings that would be ignored: those in the wrong table of the file, and misspelt ones."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from space.model.errors import HostError

_PREFIX = "space_"
# Space's variables that are no settings.
_OTHER_VARIABLES = ("api_key", "api_token", "api_uid", "api_url", "config", "context", "data_plane_url")
# Other programs also have variables that begin with SPACE_, but none that goes on like these.
_OUR_PREFIXES = ("egress_", "config_")
_SIMILAR = 0.8


def normalized(name: str) -> str:
    return name.lower().replace("-", "_")


def check_file(file: Mapping[str, Any], settings: Collection[str]) -> None:
    """Rejects unknown and misplaced settings. In TOML, every line below a `[table]` belongs to it."""
    for name, value in file.items():
        for table, key in _nested_keys(name, value):
            if (table, key) != ("pools", "runtime") and (
                setting := _intended_setting(normalized(key), settings)
            ):
                hint = f"Write {setting} above the first [table] of the file."
                if isinstance(value, dict) and name in settings:
                    hint += f" If the key does belong to the table, rename it or use SPACE_{name.upper()}."
                raise HostError(f"setting {key} is in the table {table}, where it has no effect", hint=hint)
        if name not in settings:
            raise HostError(f"unknown setting {name}", hint=_suggestion(_closest(name, settings, 0.6)))


def check_variables(variables: Mapping[str, str], settings: Collection[str]) -> None:
    known = {*settings, *_OTHER_VARIABLES}
    for variable, value in variables.items():
        name = variable.lower().removeprefix(_PREFIX)
        if not value or name == variable.lower() or name in known:
            continue
        is_ours = name.startswith(_OUR_PREFIXES)
        close = _closest(name, {*settings, "config"}, 0.6 if is_ours else _SIMILAR)
        if close or is_ours:
            raise HostError(
                f"unknown setting {variable}", hint=_suggestion(close and f"{_PREFIX}{close}".upper())
            )


def _nested_keys(table: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, list):
        for item in value:
            yield from _nested_keys(table, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield table, key
            yield from _nested_keys(f"{table}.{key}", item)


def _intended_setting(key: str, settings: Collection[str]) -> str | None:
    """Finds the setting that a key resembles. One-word settings must match exactly: `ports` is not `port`."""
    if key in settings:
        return key
    return _closest(key, [name for name in settings if "_" in name], 0.85)


def _closest(name: str, names: Collection[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(name, names, n=1, cutoff=cutoff)), None)


def _suggestion(name: str | None) -> str:
    return f"Did you mean {name}?" if name else ""
