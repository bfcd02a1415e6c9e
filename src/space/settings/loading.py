"""Loads the settings, and turns a validation failure into an error that is safe to print."""

from typing import Any

from pydantic import ValidationError
from pydantic_settings import SettingsError

from space.model.errors import HostError
from space.settings.schema import Settings


def load_settings(**flags: Any) -> Settings:
    """Returns the effective settings. A flag whose value is None is ignored."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except SettingsError as error:
        raise HostError(f"{error}: it must be JSON") from None
    except ValidationError as invalid:
        # Only the name and the rule: the value may be a password.
        problem = invalid.errors()[0]
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] != "extra_forbidden":
            raise HostError(f"setting {name}: {problem['msg'].removeprefix('Value error, ')}") from None
        raise HostError(f"unknown setting {name}") from None
