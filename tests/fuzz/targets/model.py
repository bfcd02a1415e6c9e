"""What a user writes: files, names, rules and JSON."""

import json
import posixpath
import re
import unicodedata
from contextlib import suppress
from unittest.mock import patch
from urllib.parse import unquote

from pydantic import ValidationError

from space.model import documents
from space.model.dockerfile.ignore import Ignore
from space.model.dockerfile.stages import parse
from space.model.dockerfile.steps import ImageConfig
from space.model.durations import parse_duration
from space.model.egress.credentials import Endpoint
from space.model.egress.names import normal_name, split_authority
from space.model.egress.policy import Policy
from space.model.env_files import parse_env_file
from space.model.errors import InvalidRequest
from space.model.images import ImageName
from space.model.template import Reference
from tests.fuzz.targets.table import as_text, target


@target(
    b"# escape=\\\nARG V=1\nFROM base:${V:-2} AS a\nARG V\nENV A=\"x ${V:?}\" B='y'\nWORKDIR /a/$B\n"
    b'USER 1:2\nRUN <<-EOF cat\n\tx\n\tEOF\nRUN ["a", "b"] \\\n c\n'
    b"FROM a\nCOPY --from=a --chown=1 --chmod=755 a* /b/\n"
    b'ADD ["a", "b"]\nSHELL ["sh"]\nLABEL a=b\nEXPOSE 1\nENTRYPOINT a\nCMD []\nARG C=${A-x}${V:+1}'
)
def dockerfile(data):
    with suppress(InvalidRequest):
        return [stage.plan(ImageConfig()) for stage in parse(as_text(data), {"V": "1"}, "amd64").stages]


@target(b"# a\n**/*.py[co]\n!a/b?\n/c/**\n[^a-z]\\*")
def dockerignore(data):
    with suppress(InvalidRequest):
        ignore = Ignore(as_text(data))
        return [(ignore.excludes(path), ignore.may_except_within(path)) for path in ("a/b.pyc", "a" * 200)]


@target(b"A=1\r\nexport B=\"x\\n y\" # c\nC='z'\nD\n")
def env_file(data):
    with suppress(InvalidRequest):
        return parse_env_file(as_text(data), ".env")


@target(b"example.com:443", "Bücher.example.".encode(), b"1.5m", b"example.com/a/b:c@sha256:" + b"0" * 64)
def names(data):
    text, found = as_text(data), []
    for parser, refusal in (
        *((each, ValueError) for each in (normal_name, split_authority, parse_duration)),
        (Reference.parse, InvalidRequest),
        (lambda text: ImageName.parse(text, "example.com"), InvalidRequest),
    ):
        with suppress(refusal):
            found.append(parser(text))
            assert parser is not normal_name or normal_name(found[-1]) == found[-1]
    return found


@target(b"*.example.com:443", b"10.0.0.0/8", b"Example.com.")
def policy(data):
    with suppress(ValidationError, InvalidRequest):
        parsed = Policy.model_validate({"egress": {"allow": [as_text(data)]}})
        assert Policy.model_validate(json.loads(parsed.model_dump_json())) == parsed
        return parsed


def _readings(path):
    """What servers, and proxies in front of them, are known to make of a path in up to three steps."""
    steps = (
        unquote,
        lambda path: re.split("[?#\0]", path)[0],
        lambda path: unicodedata.normalize("NFKC", path),
        lambda path: path.replace("\\", "/"),
        lambda path: re.sub(";[^/]*", "", path),
        lambda path: re.sub(" +(?=/|$)", "", path),
    )
    readings = {path}
    for _ in range(3):
        readings |= {step(each) for each in readings for step in steps}
    return readings


@target(b"/v1/a/b.c?d=/../e", b"/v1/a/group%2Fproject/a%20b/%C3%A9", b"/v1/a/..a/.../%2e%2eb", b"/v1/a/..b#")
def path_prefix(data):
    """No server reads a path that gets the secret as one outside the prefix."""
    asked = data.decode("latin-1")
    if is_matched := Endpoint(exact_host="a.test", path_prefix="/v1/a").has_path(asked):
        for reading in _readings(asked.partition("?")[0]):
            assert f"{posixpath.normpath(reading)}/".startswith("/v1/a/"), reading
    return is_matched


def _values(value):
    yield value
    for each in value if isinstance(value, list) else ():
        yield from _values(each)


@target(b'\x04{"a": [1, "[,\\"{", {}], "a": "\\\\"}', b"\x02" + '["Ⱜ", [], 2]'.encode("utf-16"))
def value_count(data):
    """It counts the values within the outermost, and may count an empty array or object twice."""
    limit, document = int.from_bytes(data[:1]) % 16, data[1:]
    with patch.object(documents, "MAX_BODY_VALUES", limit):
        is_refused = documents.has_too_many_values(bytearray(document))
    try:
        # As lists, since a key that is repeated costs as much as a new one.
        _, *values = _values(json.loads(document, object_pairs_hook=lambda pairs: [v for _, v in pairs]))
    except (ValueError, RecursionError):
        return None
    if not is_refused:
        assert len(values) <= limit
    elif values and b"\0" not in document:  # In UTF-16 and UTF-32, punctuation in strings counts too.
        assert len(values) + values.count([]) > limit
    return values
