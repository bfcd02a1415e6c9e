"""Space as an environment of Harbor's: `harbor run --env space.integrations.harbor:SpaceEnvironment`."""

from space.integrations.harbor.environment import SpaceEnvironment
from space.integrations.harbor.options import SpaceOptions

__all__ = ["SpaceEnvironment", "SpaceOptions"]
