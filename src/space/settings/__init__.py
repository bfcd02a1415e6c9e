"""The server's settings. Flags override `SPACE_*` variables, which override the TOML file."""

from space.settings.loading import load_settings
from space.settings.schema import PoolSetting, Settings

__all__ = ["PoolSetting", "Settings", "load_settings"]
