"""Finds the changes between two OpenAPI documents that could break a client of the older.

One rule serves both directions: whatever the sender may send, the receiver must accept. The old client sends
requests to the new server, and the new server sends answers to the old client.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from space.model.tenancy import Role
from tools.openapi import Json, name_of, routes

_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_ANNOTATIONS = ("title", "description", "examples", "deprecated", "default", "writeOnly", "readOnly")
_STRUCTURE = ("type", "enum", "const", "properties", "required", "items", "additionalProperties")
_UNDERSTOOD = {*_ANNOTATIONS, *_STRUCTURE, "contentSchema", *_LOWER_BOUNDS, *_UPPER_BOUNDS}


def breaks(old: Json, new: Json) -> list[str]:
    requests, responses = _Schemas(old, new, is_request=True), _Schemas(new, old, is_request=False)
    found, now = [], routes(new)
    for name, before in routes(old).items():
        if (after := now.get(name)) is None:
            found.append(f"{name}: the route is gone")
            continue
        problems = [
            *_access(old, before, new, after),
            *_parameters(requests, before, after),
            *_body(requests, before.get("requestBody", {}), after.get("requestBody", {})),
            *_responses(responses, before["responses"], after["responses"]),
        ]
        if before.get("operationId") != after.get("operationId"):
            problems.append("its operationId, which generated clients call it by, has changed")
        found += [f"{name}: {problem}" for problem in problems]
    return found


def _access(old: Json, before: Json, new: Json, after: Json) -> Iterator[str]:
    was, now = (Role(route.get("x-role", Role.READ_ONLY)) for route in (before, after))
    if not was.covers(now):
        yield f"it now needs the role {now}"
    if after.get("x-operator") and not before.get("x-operator"):
        yield "it now needs an operator's key"
    accepted = _credentials(new, after)
    if [] not in accepted and any(way not in accepted for way in _credentials(old, before)):
        yield "it now needs other credentials"


def _credentials(document: Json, route: Json) -> list[list[Json]]:
    """Returns each accepted combination of security schemes."""
    schemes = document["components"]["securitySchemes"]
    ways = route.get("security", document.get("security")) or [{}]
    return [[schemes[name] | {"description": name} for name in sorted(way)] for way in ways]


def _parameters(schemas: "_Schemas", before: Json, after: Json) -> Iterator[str]:
    was, now = (
        {f"{each['in']} parameter {each['name']}": each for each in route.get("parameters", [])}
        for route in (before, after)
    )
    yield from (f"{name} is gone" for name in was if name not in now)
    for name, parameter in now.items():
        if parameter.get("required") and not was.get(name, {}).get("required"):
            yield f"{name} is now required"
        if name in was:
            yield from schemas.incompatibilities(was[name]["schema"], parameter["schema"], name)


def _body(schemas: "_Schemas", before: Json, after: Json) -> Iterator[str]:
    if after.get("required") and not before.get("required"):
        yield "a body is now required"
    for media_type, content in before.get("content", {}).items():
        if (now := after.get("content", {}).get(media_type)) is None:
            yield f"a body of {media_type} is no longer taken"
        else:
            yield from schemas.incompatibilities(content.get("schema", {}), now.get("schema", {}), "body")


def _responses(schemas: "_Schemas", before: Json, after: Json) -> Iterator[str]:
    for status, answer in before.items():
        if status not in after:
            yield f"answer {status} is gone"
            continue
        for media_type, content in answer.get("content", {}).items():
            if (now := after[status].get("content", {}).get(media_type)) is None:
                yield f"answer {status} is no longer {media_type}"
            else:
                yield from schemas.incompatibilities(
                    now.get("schema", {}), content.get("schema", {}), f"answer {status}"
                )


@dataclass
class _Schemas:
    sender: Json
    receiver: Json
    is_request: bool

    def __post_init__(self) -> None:
        self._visiting: set[tuple[int, int]] = set()

    def incompatibilities(self, sent: Json | bool, accepted: Json | bool, where: str) -> list[str]:
        if (pair := (id(sent), id(accepted))) in self._visiting:  # A schema may contain itself.
            return []
        self._visiting.add(pair)
        found = []
        if self.is_request and _default(sent) not in (None, _default(accepted)):
            found.append(f"{where} has another default")
        options = _alternatives(self.receiver, accepted)
        for one in _alternatives(self.sender, sent):
            tried = [list(self._compare(one, option, where)) for option in options if _type_fits(one, option)]
            change = "no longer takes" if self.is_request else "may now be"
            closest = min(tried, key=len) if tried else [f"{where} {change} {one.get('type', 'any type')}"]
            found += closest
        self._visiting.remove(pair)
        return found

    def _compare(self, sent: Json, accepted: Json, where: str) -> Iterator[str]:
        if (allowed := _values(accepted)) is not None:
            values = _values(sent)
            if extra := ["any value"] if values is None else [repr(v) for v in values if v not in allowed]:
                yield f"{where} {'no longer takes' if self.is_request else 'may now be'} {', '.join(extra)}"
        changed = [
            *(key for key in _LOWER_BOUNDS if sent.get(key, -math.inf) < accepted.get(key, -math.inf)),
            *(key for key in _UPPER_BOUNDS if sent.get(key, math.inf) > accepted.get(key, math.inf)),
            # Such as a pattern. What cannot be shown to be harmless counts as a break.
            *(key for key in accepted if key not in _UNDERSTOOD and sent.get(key) != accepted[key]),
        ]
        yield from (f"{where} has another {key}" for key in changed)
        yield from self._fields(sent, accepted, where)
        for key, suffix in (("items", "[]"), ("additionalProperties", ".*"), ("contentSchema", "")):
            if key in accepted:
                yield from self.incompatibilities(sent.get(key, True), accepted[key], where + suffix)

    def _fields(self, sent: Json, accepted: Json, where: str) -> Iterator[str]:
        offered, known = sent.get("properties", {}), accepted.get("properties", {})
        was, now = (offered, known) if self.is_request else (known, offered)
        for name in was:
            if name in now:
                yield from self.incompatibilities(offered[name], known[name], f"{where}.{name}")
            else:
                yield f"{where}.{name} is gone"
        for name in accepted.get("required", []):
            if name in now and name not in sent.get("required", []):
                yield f"{where}.{name} {'is now required' if self.is_request else 'may now be absent'}"


def _alternatives(document: Json, schema: Json | bool) -> list[Json]:
    """Flattens a schema into plain schemas, of which a value must match one."""
    if isinstance(schema, bool):
        return [{}] if schema else []
    rest = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf")}
    if "$ref" in schema:
        choices = [document["components"]["schemas"][name_of(schema["$ref"])]]
    elif "anyOf" in schema:
        choices = schema["anyOf"]
    elif isinstance(schema.get("type"), list):
        return [schema | {"type": name} for name in schema["type"]]
    else:
        return [schema]
    return [plain | rest for choice in choices for plain in _alternatives(document, choice)]


def _type_fits(sent: Json, accepted: Json) -> bool:
    pair = (sent.get("type"), accepted.get("type"))
    return pair[1] in (None, pair[0]) or pair == ("integer", "number")


def _default(schema: Json | bool) -> object:
    return schema.get("default") if isinstance(schema, dict) else None


def _values(schema: Json) -> list[object] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")
