"""The base of E2B's request bodies."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from space.model import limits
from space.model.errors import InvalidRequest
from space.model.text import printable

Seconds = Annotated[int, Field(ge=0, le=limits.MAX_DURATION_S)]


def _alias(name: str) -> str:
    return to_camel(name).replace("Id", "ID").replace("Mb", "MB")


class E2bBody(BaseModel):
    """Rejects unknown options by name, since ignoring one would look like supporting it."""

    model_config = ConfigDict(strict=True, alias_generator=_alias)

    prefix: ClassVar[str] = ""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        known = {field.alias for field in cls.model_fields.values()}
        for name, value in body.items():
            if name not in known and value not in (None, {}):
                raise unsupported(cls.prefix + printable(name, 64))
        return {name: value for name, value in body.items() if value is not None}


def unsupported(what: str) -> InvalidRequest:
    return InvalidRequest(f"{what} is not supported by Space")
