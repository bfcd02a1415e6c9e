"""The API's reference: its routes, and the objects that they take and give."""

import json
from collections import defaultdict

from tools import openapi
from tools.manual.markdown import blocks, table
from tools.openapi import Json

_SHORT = {"/v1/sandboxes/{sandbox_id}": "S"}
_BOUNDS = {
    "minimum": "from {:,}",
    "exclusiveMinimum": "above {:,}",
    "maximum": "to {:,}",
    "exclusiveMaximum": "below {:,}",
    "maxLength": "of up to {:,} characters",
    "maxItems": "(up to {:,})",
    "maxProperties": "(up to {:,})",
}


def routes(document: Json) -> str:
    by_tag = defaultdict(list)
    for name, route in openapi.routes(document).items():
        for long, short in _SHORT.items():
            name = name.replace(long, short)
        does = route.get("description") or f"{route['summary'].capitalize()}."
        stable = "" if route.get("x-incubating") else " **stable**"
        row = (f"`{name}`{stable}", _needs(route), _takes(route), _answers(route), does)
        by_tag[route.get("tags", ["other"])[0]].append(row)
    head = ("Route", "Needs", "Takes", "Answers", "Does")
    return blocks(*(blocks(f"## {tag.capitalize()}", table(head, rows)) for tag, rows in by_tag.items()))


def schemas(document: Json) -> str:
    parts = []
    for name, schema in document["components"]["schemas"].items():
        if _is_inline(name):
            continue
        rows = [
            (f"`{field}{'' if field in schema.get('required', []) else '?'}`", _type(each), _meaning(each))
            for field, each in schema.get("properties", {}).items()
        ]
        content = table(("Field", "Type", "Means"), rows) if rows else _type(schema)
        parts += [f"## {name}", schema.get("description", ""), content]
    return blocks(*parts)


def _needs(route: Json) -> str:
    if "security" in route:
        return " or ".join(name.replace("_", " ") for way in route["security"] for name in way) or "nothing"
    return str(route["x-role"]) + (", operator" if route.get("x-operator") else "")


def _takes(route: Json) -> str:
    named = [
        f"`{each['name']}=`" if each["in"] == "query" else f"`{each['name'].title()}:`"
        for each in route.get("parameters", [])
        if each["in"] != "path"
    ]
    return ", ".join([*_contents(route.get("requestBody", {})), *named])


def _answers(route: Json) -> str:
    return "; ".join(
        f"{status} {' or '.join(_contents(answer))}"
        for status, answer in sorted(route["responses"].items())
        if status.startswith("2")
    )


def _contents(message: Json) -> list[str]:
    return [
        _type(content.get("schema", {}), "schemas.md") if kind == "application/json" else f"`{kind}`"
        for kind, content in message.get("content", {}).items()
    ]


def _is_inline(name: str) -> bool:
    return name.startswith("Page_")


def _type(schema: Json, page: str = "") -> str:
    if "$ref" in schema:
        name = openapi.name_of(schema["$ref"])
        if _is_inline(name):
            return f"a page of {_type({'$ref': name.removeprefix('Page_').removesuffix('_')}, page)}"
        return f"[{name}]({page}#{name.lower()})"
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(_type(choice, page) for choice in choices)
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        return " or ".join(f"`{json.dumps(value)}`" for value in values)
    if isinstance(schema.get("type"), list):
        return " or ".join(schema["type"])
    kind = schema.get("format") or schema.get("type", "any JSON")
    if "items" in schema:
        kind = f"list of {_member(schema['items'], page)}"
    elif isinstance(schema.get("additionalProperties"), dict):
        kind = f"map of {_member(schema['additionalProperties'], page)}"
    bounds = [words.format(_plain(schema[key])) for key, words in _BOUNDS.items() if key in schema]
    return " ".join([kind, *bounds])


def _member(schema: Json, page: str) -> str:
    text = _type(schema, page)
    return f"({text})" if " " in text else text


def _plain(number: float) -> float:
    return int(number) if number == int(number) else number


def _meaning(schema: Json) -> str:
    default = schema.get("default")
    said = "" if default in (None, [], {}) else f"By default `{json.dumps(default)}`."
    return f"{schema.get('description', '')} {said}"
