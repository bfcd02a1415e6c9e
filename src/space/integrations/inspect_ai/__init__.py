"""Space as the sandbox `space` of Inspect AI, which imports this through an entry point."""

from space.integrations.inspect_ai.config import SpaceSandboxConfig
from space.integrations.inspect_ai.provider import SpaceSandboxEnvironment

__all__ = ["SpaceSandboxConfig", "SpaceSandboxEnvironment"]
