"""The definition of a tool, and helpers for its arguments and results."""

from base64 import b64encode
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from mcp import types
from pydantic import BaseModel, ConfigDict, Field

from space.mcp.workspace import MAIN, Workspace

MAX_TIMEOUT_S = 3600


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    sandbox: str = Field(MAIN, description="Leave it out, or give a name that `fork` returned.")


class TimedArguments(Arguments):
    timeout_seconds: float | None = Field(
        None, gt=0, le=MAX_TIMEOUT_S, description="Stop it after this long."
    )


A = TypeVar("A", bound=Arguments)


@dataclass(frozen=True)
class Tool(Generic[A]):
    name: str
    title: str
    description: str
    arguments: type[A]
    call: Callable[[Workspace, A], Awaitable[types.CallToolResult]]
    read_only: bool = False
    destructive: bool = False
    open_world: bool = False
    interruptible: bool = True
    """False if a call that was given up half way would leave something that nobody knows of."""

    def listing(self) -> types.Tool:
        schema = self.arguments.model_json_schema()
        # The common ones come first by inheritance, and matter least.
        fields = sorted(schema["properties"].items(), key=lambda item: item[0] in TimedArguments.model_fields)
        return types.Tool(
            name=self.name,
            title=self.title,
            description=self.description,
            input_schema={
                "type": "object",
                "properties": {name: _without_null(field) for name, field in fields},
                "required": schema.get("required", []),
                "additionalProperties": False,
            },
            annotations=types.ToolAnnotations(
                title=self.title,
                read_only_hint=self.read_only,
                destructive_hint=self.destructive,
                idempotent_hint=self.read_only,
                open_world_hint=self.open_world,
            ),
        )


def _without_null(field: dict[str, Any]) -> dict[str, Any]:
    """Removes the union with null from an optional field, since some models' APIs refuse it."""
    merged = field.get("anyOf", [{}])[0] | field
    return {
        key: value for key, value in merged.items() if key not in ("anyOf", "title") and value is not None
    }


def reply(*parts: str | types.ImageContent, is_error: bool = False) -> types.CallToolResult:
    # A file's name may hold lone surrogates, which JSON in UTF-8 cannot.
    content: list[types.ContentBlock] = [
        types.TextContent(text=part.encode(errors="backslashreplace").decode())
        if isinstance(part, str)
        else part
        for part in parts
    ]
    return types.CallToolResult(content=content, is_error=is_error)


def image(data: bytes, media_type: str) -> types.ImageContent:
    return types.ImageContent(data=b64encode(data).decode(), mime_type=media_type)
