"""Reads settings from their sources: flags, variables and the TOML file."""

import os
from typing import Any

from pydantic import model_validator
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource

from space.installation import Installation, is_rootless, read_config
from space.model import setting_names
from space.model.errors import HostError
from space.model.text import is_unicode


def _private_defaults() -> dict[str, Any]:
    """Each user's server needs its own directories and port."""
    if not is_rootless():
        return {}
    data_dir = Installation.configured().data_dir
    return {"data_dir": data_dir, "cache_dir": data_dir / "cache", "port": 0}


class SettingsSources(BaseSettings):
    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        setting_names.check_file(file := read_config(), cls.model_fields)
        setting_names.check_variables(os.environ, cls.model_fields)
        return init_settings, env_settings, InitSettingsSource(settings_cls, _private_defaults() | file)

    @model_validator(mode="before")
    @classmethod
    def _add_standard_proxy_variables(cls, given: dict[str, Any]) -> dict[str, Any]:
        names = ("https_proxy", "http_proxy", "no_proxy")
        standard = {name: os.environ.get(name) or os.environ.get(name.upper()) for name in names}
        values = {name: value for name, value in standard.items() if value} | given
        cls._require_unicode(values)
        # Debian's mirrors speak plain HTTP, and many hosts set only HTTPS_PROXY.
        return {"http_proxy": values.get("https_proxy")} | values

    @classmethod
    def _require_unicode(cls, values: dict[str, Any]) -> None:
        """A variable can hold any bytes, which only a path may."""
        for name, field in cls.model_fields.items():
            is_path = "pathlib" in str(field.annotation)
            if isinstance(value := values.get(name), str) and not is_path and not is_unicode(value):
                raise HostError(f"setting {name}: it is not UTF-8 text")
