"""Reads Compose files into one document: YAML, then variables, then Compose's rules for merging."""

import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from space.client.templates import read_text
from space.integrations.environments.interpolation import interpolate
from space.model.env_files import parse_env_file
from space.model.errors import InvalidRequest
from space.model.limits import MAX_COMPOSE_BYTES, MAX_COMPOSE_DEPTH, MAX_COMPOSE_VALUES
from space.model.text import printable

Document = dict[str, Any]
Source = str | PathLike[str] | Mapping[str, Any]

_REPLACED = ("command", "entrypoint", "test")
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads `no` as false, `22:22` as 1342 and `3.10` as 3.1. Here they all stay text."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        if len(node.value) > MAX_COMPOSE_VALUES:
            raise InvalidRequest(f"it has more than {MAX_COMPOSE_VALUES} values")
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Keeps one entry for a key, or each level of `<<: [*a, *a]` would double the entries."""
        super().flatten_mapping(node)
        node.value = list({str(key.value): (key, value) for key, value in node.value}.values())


for _kind, _pattern in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "0|-?[1-9][0-9]{0,17}",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(f"(?:{_pattern})$"), None)


def read_variables(path: Path, variables: Mapping[str, str]) -> dict[str, str | None]:
    """Reads an env file. As in Compose, a value can use variables unless it is in single quotes."""
    text = read_text(path)
    literal = set(re.findall(r"(?m)^[ \t]*(?:export[ \t]+)?([\w.-]+)[ \t]*=[ \t]*'", text))
    found: dict[str, str | None] = {}
    known = dict(variables)
    for name, value in parse_env_file(text, str(path)).items():
        try:
            found[name] = value if value is None or name in literal else interpolate(value, known)
        except InvalidRequest as error:
            raise InvalidRequest(f"{printable(str(path))}, {name}: {error.message}") from None
        known.setdefault(name, found[name] or "")
    return found


def read_document(sources: Sequence[Source], variables: Mapping[str, str]) -> Document:
    merged: Document = {}
    for source in sources:
        where = "" if isinstance(source, Mapping) else f"{printable(str(source))}: "
        text = None if isinstance(source, Mapping) else read_text(Path(source))
        try:
            document = _Expansion(variables).of(source if text is None else _parse(text), ())
            if not isinstance(document, dict) or not isinstance(document.get("services", {}), dict):
                raise InvalidRequest("it must be a mapping with the key services")
            for service in document.get("services", {}).values():
                _use_long_forms(service)
        except InvalidRequest as error:
            raise InvalidRequest(where + error.message) from None
        merged = _merged(merged, document, "")
    return merged


def _parse(text: str) -> object:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a password.
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InvalidRequest(line + printable(error.problem or "this is not YAML")) from None
    except (yaml.YAMLError, ValueError):
        raise InvalidRequest("this is not YAML") from None
    except RecursionError:
        raise InvalidRequest(f"it is nested more than {MAX_COMPOSE_DEPTH} deep") from None


class _Expansion:
    """Copies a document with its aliases and variables expanded, up to the limits."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables
        self._values = 0
        self._characters = 0

    def of(self, value: object, path: tuple[str, ...]) -> Any:
        self._values += 1
        if self._values > MAX_COMPOSE_VALUES:
            raise InvalidRequest(f"it has more than {MAX_COMPOSE_VALUES} values")
        if len(path) > MAX_COMPOSE_DEPTH:
            raise InvalidRequest(f"it is nested more than {MAX_COMPOSE_DEPTH} deep")
        if isinstance(value, Mapping):
            return {str(key): self.of(each, (*path, str(key))) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.of(each, (*path, str(at))) for at, each in enumerate(value)]
        if value is None or isinstance(value, bool | int | float):
            return value
        try:
            text = interpolate(str(value), self._variables)
        except InvalidRequest as error:
            raise InvalidRequest(f"{printable('.'.join(path))}: {error.message}") from None
        self._characters += len(text)
        if self._characters > 4 * MAX_COMPOSE_BYTES:
            raise InvalidRequest(f"it expands to more than {4 * MAX_COMPOSE_BYTES} characters")
        return text


def _use_long_forms(service: object) -> None:
    """Two files can spell one key in different forms, and only the long ones merge."""
    if not isinstance(service, dict):
        return
    if isinstance(service.get("build"), str):
        service["build"] = {"context": service["build"]}
    for owner, key in ((service, "environment"), (service, "labels"), (service.get("build"), "args")):
        if isinstance(owner, dict) and isinstance(owner.get(key), list):
            entries = (str(entry).partition("=") for entry in owner[key])
            owner[key] = {name: value if equals else None for name, equals, value in entries}
    for key, default in (("depends_on", {"condition": "service_started"}), ("networks", {})):
        if isinstance(service.get(key), list):
            service[key] = {str(name): dict(default) for name in service[key]}
    for key in ("env_file", "tmpfs"):
        if isinstance(service.get(key), str):
            service[key] = [service[key]]


def _merged(lower: Any, upper: Any, key: str) -> Any:
    if isinstance(lower, dict) and isinstance(upper, dict):
        return lower | {name: _merged(lower.get(name), value, name) for name, value in upper.items()}
    if isinstance(lower, list) and isinstance(upper, list) and key not in _REPLACED:
        return [*(each for each in lower if each not in upper), *upper]
    return lower if upper is None and isinstance(lower, dict) else upper
