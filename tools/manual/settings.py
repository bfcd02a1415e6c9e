"""The tables of settings."""

import json
from enum import Enum
from typing import Literal, get_args, get_origin

from pydantic import SecretStr
from pydantic.fields import FieldInfo

from space.settings import Settings
from tools.manual import source
from tools.manual.markdown import blocks, table


def render() -> str:
    parts = []
    for section in source.sections(Settings, set(Settings.model_fields)):
        rows = [
            (f"`{name}`", _default(field := Settings.model_fields[name]), _range(field), description)
            for name, description in section.descriptions.items()
        ]
        head = ("Setting", "Default", "Range", "Description")
        parts += [f"## {section.title}", section.introduction, table(head, rows)]
    return blocks(*parts)


def _default(field: FieldInfo) -> str:
    value = field.get_default(call_default_factory=True)
    if value in (None, [], {}):
        return ""
    if isinstance(value, SecretStr):
        value = value.get_secret_value()
    return f"`{json.dumps(value) if isinstance(value, bool | list | dict) else value}`"


def _range(field: FieldInfo) -> str:
    kind = field.annotation
    if get_origin(kind) is Literal:
        return ", ".join(f"`{word}`" for word in get_args(kind))
    if isinstance(kind, type) and issubclass(kind, Enum):
        return ", ".join(f"`{member.value}`" for member in kind)
    words = {"ge": "from", "gt": "above", "le": "to", "lt": "below"}
    return " ".join(
        f"{word} {getattr(bound, name):,}"
        for name, word in words.items()
        for bound in field.metadata
        if hasattr(bound, name)
    )
