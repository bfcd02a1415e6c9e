"""What `harbor run --ek NAME=VALUE` can set."""

from typing import Any, Self

from harbor.environments.options import EnvironmentOptions
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from space import InvalidRequest, credential
from space.model.durations import parse_duration


class Credential(BaseModel):
    """A secret that the gateway adds to HTTPS requests for one host, as in `space.credential`."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    secret: str
    host: str
    header: str = "Authorization"
    format: str | None = None
    basic_user: str | None = None
    query_parameter: str | None = None
    path_prefix: str | None = None
    methods: list[str] | None = None

    def rule(self) -> dict[str, Any]:
        return credential(**self.model_dump())

    @model_validator(mode="after")
    def _require_rule(self) -> Self:
        try:
            self.rule()
        except InvalidRequest as error:
            raise ValueError(error.message) from None
        return self


class SpaceOptions(EnvironmentOptions):
    runtime: str | None = Field(default=None, description="The runtime. By default the server's.")
    max_lifetime: str = Field(
        default="24h", description="A sandbox is deleted after this long, even if Harbor was killed."
    )
    build_allow: list[str] = Field(
        default=["*"], description="What a Dockerfile's steps may reach, beside the package mirrors."
    )
    credentials: list[Credential] = Field(
        default=[], description="Secrets for the gateway to add, wherever the task's network allows the host."
    )

    @field_validator("max_lifetime", mode="before")
    @classmethod
    def _require_duration(cls, value: object) -> str:
        parse_duration(text := f"{value}s" if isinstance(value, int | float) else str(value))
        return text
