"""Request fields and their limits. A message names the rule and never the value, which may be a secret."""

import difflib
import re
from collections.abc import Collection, Iterable
from typing import Annotated, Any, ClassVar

from fastapi import Query, Request
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    WithJsonSchema,
    model_validator,
)

from space.guest.protocol import SHELL_NAME_PATTERN
from space.model import limits
from space.model.durations import DURATION_PATTERN, parse_duration
from space.model.errors import InvalidRequest
from space.model.text import printable

_SNAPSHOT_NAME = "[A-Za-z0-9._-]{1,128}"


def size_of(text: str, what: str, max_bytes: int) -> int:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise ValueError(f"{what} must be valid Unicode") from None
    if "\0" in text:
        raise ValueError(f"{what} must not contain NUL")
    if size > max_bytes:
        raise ValueError(f"{what} must be at most {max_bytes} bytes")
    return size


def text_up_to(max_bytes: int) -> AfterValidator:
    def check(text: str) -> str:
        size_of(text, "the text", max_bytes)
        return text

    return AfterValidator(check)


def guest_path(text: str) -> str:
    """Validates a path. A lone surrogate from U+DC80 to U+DCFF stands for a byte that is not UTF-8."""
    try:
        raw = text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise ValueError("must be valid Unicode") from None
    if not 0 < len(raw) < limits.MAX_PATH_BYTES or b"\0" in raw:
        raise ValueError(f"must be 1 to {limits.MAX_PATH_BYTES - 1} bytes, with no NUL")
    return text


def _env(env: dict[str, str]) -> dict[str, str]:
    total = 0
    for name, value in env.items():
        name_bytes = size_of(name, "a name", limits.MAX_VARIABLE_BYTES - 1)
        if not name or "=" in name:
            raise ValueError("a name must not be empty or contain =")
        max_bytes = limits.MAX_VARIABLE_BYTES - 1 - name_bytes
        total += name_bytes + size_of(value, f"the value of {printable(name, 60)}", max_bytes)
    if total > limits.MAX_ENV_BYTES:
        raise ValueError(f"must be at most {limits.MAX_ENV_BYTES} bytes in all")
    return env


def _metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    total = 0
    for key, value in metadata.items():
        total += size_of(key, "a key", limits.MAX_KEY_BYTES)
        if not key:
            raise ValueError("a key must not be empty")
        if not (isinstance(value, str) or (isinstance(value, int) and -(2**63) <= value < 2**63)):
            raise ValueError(f"the value of {printable(key)} must be a string, a 64-bit integer or a boolean")
        total += size_of(str(value), f"the value of {printable(key)}", limits.MAX_METADATA_VALUE_BYTES)
    if total > limits.MAX_METADATA_BYTES:
        raise ValueError(f"must be at most {limits.MAX_METADATA_BYTES} bytes in all")
    return metadata


def _argv(argv: list[str]) -> list[str]:
    if (
        sum(size_of(argument, "an argument", limits.MAX_ARGUMENT_BYTES) for argument in argv)
        > limits.MAX_COMMAND_BYTES
    ):
        raise ValueError(f"must be at most {limits.MAX_COMMAND_BYTES} bytes in all")
    if not argv[0]:
        raise ValueError("the program's name must not be empty")
    return argv


def _string_or_argv(command: object) -> str | list[str]:
    """A union would report each fault twice, and under its members' names."""
    if isinstance(command, str):
        size_of(command, "a string", limits.MAX_ARGUMENT_BYTES)
        return command
    return _ARGV.validate_python(command, strict=True)


def _shell_name(text: str) -> str:
    if not re.fullmatch(SHELL_NAME_PATTERN, text):
        raise ValueError(
            "must be 1 to 64 letters, digits, dots, dashes or underscores, and begin with a letter or digit"
        )
    return text


def secret_value(text: str) -> str:
    # Files and shells add a line ending, and editors a byte order mark.
    text = text.removeprefix("\ufeff").strip()
    if not re.fullmatch(r"[ -~]*", text):
        raise ValueError("must be one line of printable ASCII, since it goes in a header")
    if not limits.MIN_SECRET_CHARS <= len(text) <= limits.MAX_SECRET_CHARS:
        raise ValueError(f"must be {limits.MIN_SECRET_CHARS} to {limits.MAX_SECRET_CHARS} characters")
    return text


def _snapshot_name(text: str) -> str:
    if not re.fullmatch(_SNAPSHOT_NAME, text) or text.lower().startswith("snap_"):
        raise ValueError(
            "must be 1 to 128 letters, digits, dots, dashes or underscores, and not begin with snap_"
        )
    return text


def parse_pairs(filters: list[str]) -> list[tuple[str, str]]:
    try:
        for pair in filters:
            size_of(pair, "a filter", limits.MAX_METADATA_BYTES)
        return [(key, value) for key, value in (pair.split("=", 1) for pair in filters)]
    except ValueError:
        raise InvalidRequest("write each metadata filter as KEY=VALUE", field="metadata") from None


def _duration(text: str, *, may_be_zero: bool = False) -> str:
    parse_duration(text, may_be_zero=may_be_zero)
    return text


Env = Annotated[dict[str, str], Field(max_length=limits.MAX_ENV_ENTRIES), AfterValidator(_env)]
Metadata = Annotated[
    dict[str, Annotated[Any, WithJsonSchema({"type": ["string", "integer", "boolean"]})]],
    Field(max_length=limits.MAX_METADATA_ENTRIES),
    AfterValidator(_metadata),
]
Argv = Annotated[list[str], Field(min_length=1, max_length=limits.MAX_ARGUMENTS), AfterValidator(_argv)]
_ARGV: TypeAdapter[list[str]] = TypeAdapter(Argv)
StringOrArgv = Annotated[str | list[str], PlainValidator(_string_or_argv, json_schema_input_type=Argv | str)]
ShellName = Annotated[
    str, AfterValidator(_shell_name), WithJsonSchema({"type": "string", "pattern": f"^{SHELL_NAME_PATTERN}$"})
]
Duration = Annotated[
    str, AfterValidator(_duration), WithJsonSchema({"type": "string", "pattern": DURATION_PATTERN})
]
DurationOrZero = Annotated[
    str,
    AfterValidator(lambda text: _duration(text, may_be_zero=True)),
    WithJsonSchema({"type": "string", "pattern": DURATION_PATTERN}),
]
Count = Annotated[int, Field(ge=1, le=limits.MAX_BATCH, examples=[2])]
SnapshotName = Annotated[
    str, AfterValidator(_snapshot_name), WithJsonSchema({"type": "string", "pattern": f"^{_SNAPSHOT_NAME}$"})
]
MetadataFilter = Annotated[
    list[str] | None,
    Query(max_length=limits.MAX_METADATA_ENTRIES, description="`KEY=VALUE`; all must match."),
]
GuestPath = Annotated[str, AfterValidator(guest_path), Field(examples=["notes.txt"])]
SandboxName = Annotated[str, text_up_to(limits.MAX_NAME_BYTES)]
UserName = Annotated[str, text_up_to(limits.MAX_NAME_BYTES)]
Port = Annotated[int, Field(ge=1, le=65_535)]
Vcpu = Annotated[int, Field(ge=1, le=limits.MAX_VCPU)]
MemoryMib = Annotated[int, Field(ge=limits.MIN_MEMORY_MIB, le=limits.MAX_MEMORY_MIB)]
DiskMib = Annotated[int, Field(ge=1, le=limits.MAX_DISK_MIB)]


PASSIVE = "Do not wake the sandbox or count as activity. If it is not running, the call fails with 409."


class Body(BaseModel):
    """Ignores unknown fields, as the contract asks, but rejects misspelt and unsupported ones."""

    model_config = ConfigDict(strict=True)

    prefix: ClassVar[str] = ""
    synonyms: ClassVar[dict[str, str]] = {}
    """What to write instead, for names that do not look like the right one."""
    unsupported: ClassVar[tuple[str, ...]] = ()
    """Fields of the contract that this release cannot honour."""

    @model_validator(mode="before")
    @classmethod
    def _reject_unsupported(cls, body: Any) -> Any:
        if isinstance(body, dict):
            for name in cls.unsupported:
                if body.get(name) is not None:
                    raise InvalidRequest(f"{name} is not supported by this server", field=name)
            reject_misspelt_fields(body, [*cls.model_fields, *cls.unsupported], cls.synonyms, cls.prefix)
        return body


_MAX_UNKNOWN = 64


def reject_misspelt_fields(
    given: Iterable[str], known: Collection[str], synonyms: dict[str, str], prefix: str = ""
) -> None:
    unknown = [name for name in given if name not in known]
    if not unknown:
        return
    if len(unknown) > _MAX_UNKNOWN:
        raise InvalidRequest(
            f"more than {_MAX_UNKNOWN} unknown fields", field=prefix + printable(unknown[0], 64)
        )
    spellings = {_normalize(name): name for name in known} | {
        _normalize(name): intended for name, intended in synonyms.items()
    }
    for name in unknown:
        if close := difflib.get_close_matches(
            _normalize(name[:64].partition(".")[0]), spellings, n=1, cutoff=0.75
        ):
            field = prefix + printable(name, 64)
            raise InvalidRequest(
                f"unknown field {field}; did you mean {prefix}{spellings[close[0]]}?", field=field
            )


def reject_misspelt_query(request: Request, *known: str, **synonyms: str) -> None:
    """A misspelt filter would match everything, and the caller may be about to delete what it gets."""
    reject_misspelt_fields(request.query_params, known, synonyms)


def _normalize(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
