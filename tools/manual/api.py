"""The API reference: the routes, and the JSON objects that they use."""

import json
from collections import defaultdict

from tools import openapi
from tools.manual.markdown import blocks, table
from tools.openapi import Json

_BOUNDS = {
    "minimum": "from {:,}",
    "exclusiveMinimum": "above {:,}",
    "maximum": "to {:,}",
    "exclusiveMaximum": "below {:,}",
    "maxLength": "of up to {:,} characters",
    "maxItems": "(up to {:,})",
    "maxProperties": "(up to {:,})",
}


def render(document: Json) -> str:
    return blocks(_routes(document), "## Objects", _schemas(document))


def _routes(document: Json) -> str:
    by_tag = defaultdict(list)
    for name, route in openapi.routes(document).items():
        description = route.get("description") or f"{route['summary'].capitalize()}."
        stable = "" if route.get("x-incubating") else " **stable**"
        row = (f"`{name}`{stable}", _access(route), _request(route), _responses(route), description)
        by_tag[route.get("tags", ["other"])[0]].append(row)
    head = ("Route", "Access", "Request", "Response", "Description")
    # The prefix keeps a tag's anchor apart from an object's of the same name, such as Usage.
    sections = (blocks(f"## Routes: {tag}", table(head, rows)) for tag, rows in by_tag.items())
    return blocks(*sections)


def _schemas(document: Json) -> str:
    parts = []
    for name, schema in document["components"]["schemas"].items():
        if _is_inline(name):
            continue
        rows = [
            (
                f"`{field}{'' if field in schema.get('required', []) else '?'}`",
                _type(each),
                _description(each),
            )
            for field, each in schema.get("properties", {}).items()
        ]
        content = table(("Field", "Type", "Description"), rows) if rows else _type(schema)
        parts += [f"### {name}", schema.get("description", ""), content]
    return blocks(*parts)


def _access(route: Json) -> str:
    if "security" in route:
        return " or ".join(name.replace("_", " ") for way in route["security"] for name in way) or "none"
    return str(route["x-role"]) + (", operator" if route.get("x-operator") else "")


def _request(route: Json) -> str:
    named = [
        f"`{each['name']}=`" if each["in"] == "query" else f"`{each['name'].title()}:`"
        for each in route.get("parameters", [])
        if each["in"] != "path"
    ]
    return ", ".join([*_contents(route.get("requestBody", {})), *named])


def _responses(route: Json) -> str:
    return "; ".join(
        f"{status} {' or '.join(_contents(response))}"
        for status, response in sorted(route["responses"].items())
        if status.startswith("2")
    )


def _contents(message: Json) -> list[str]:
    return [
        _type(content.get("schema", {})) if kind == "application/json" else f"`{kind}`"
        for kind, content in message.get("content", {}).items()
    ]


def _is_inline(name: str) -> bool:
    return name.startswith("Page_")


def _type(schema: Json) -> str:
    if "$ref" in schema:
        name = openapi.name_of(schema["$ref"])
        if _is_inline(name):
            return f"a page of {_type({'$ref': name.removeprefix('Page_').removesuffix('_')})}"
        return f"[{name}](#{name.lower()})"
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(_type(choice) for choice in choices)
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        return " or ".join(f"`{json.dumps(value)}`" for value in values)
    if isinstance(schema.get("type"), list):
        return " or ".join(schema["type"])
    kind = schema.get("format") or schema.get("type", "any JSON")
    if "items" in schema:
        kind = f"list of {_member(schema['items'])}"
    elif isinstance(schema.get("additionalProperties"), dict):
        kind = f"map of {_member(schema['additionalProperties'])}"
    bounds = [words.format(_without_fraction(schema[key])) for key, words in _BOUNDS.items() if key in schema]
    return " ".join([kind, *bounds])


def _member(schema: Json) -> str:
    text = _type(schema)
    return f"({text})" if " " in text else text


def _without_fraction(number: float) -> float:
    return int(number) if number == int(number) else number


def _description(schema: Json) -> str:
    default = schema.get("default")
    note = "" if default in (None, [], {}) else f"Default: `{json.dumps(default)}`."
    return f"{schema.get('description', '')} {note}"
